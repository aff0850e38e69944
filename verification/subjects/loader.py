"""Turn a target, as typed, into a Subject."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from verification.common.errors import UsageError, did_you_mean
from verification.subjects import frameworks
from verification.subjects.function import has_functional_signature, holder_for
from verification.subjects.importer import imported
from verification.subjects.source import source_of
from verification.subjects.subject import Subject

SHORT_NAMES = {
    "torch": "verification.subjects.bundled:TORCH",
    "tutorial": "verification.subjects.bundled:TUTORIAL",
    "custom": "verification.subjects.bundled:CUSTOM",
    "keras": "keras.layers:BatchNormalization",
    "flax": "flax.nnx:BatchNorm",
    "onnx": "verification.subjects.frameworks.onnx_adapter:OnnxRuntime",
}


def load(target: str, args: Mapping[str, Any]) -> Subject:
    where, _, name = SHORT_NAMES.get(target, target).rpartition(":")
    if not where or not name:
        raise UsageError(
            f"a target is path/file.py:Name, pkg.module:Name or one of {', '.join(SHORT_NAMES)}"
        )
    module, brought_in = imported(where)
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            raise UsageError(f"{where} has no {name}{did_you_mean(part, dir(found))}")
        found = getattr(found, part)
    subject = as_subject(found)
    source = source_of(getattr(found, "layer", found), module, brought_in, args)
    name, args = subject.name or target, {**subject.args, **args}
    return replace(subject, name=name, args=args, source=source)


def as_subject(target: Any) -> Subject:
    if not isinstance(target, Subject):
        if not callable(target) or hasattr(type(target), "forward"):
            kind = type(target).__name__
            raise UsageError(f"it is a {kind}; give a class, a factory or a Subject")
        target = Subject(target)
    wrap = holder_for if has_functional_signature(target.layer) else frameworks.adapted
    return replace(target, layer=wrap(target.layer))
