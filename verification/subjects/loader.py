"""Turn a target, as typed, into a Subject."""

import importlib
import importlib.util
import os
import sys
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from verification.common.errors import UsageError, describe, did_you_mean
from verification.subjects import frameworks
from verification.subjects.drive import global_state
from verification.subjects.function import has_functional_signature, holder_for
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
    found: Any = _import(where)
    for part in name.split("."):
        if not hasattr(found, part):
            raise UsageError(f"{where} has no {name}{did_you_mean(part, dir(found))}")
        found = getattr(found, part)
    subject = as_subject(found)
    return replace(subject, name=subject.name or target, args={**subject.args, **args})


def as_subject(target: Any) -> Subject:
    if not isinstance(target, Subject):
        if not callable(target) or hasattr(type(target), "forward"):
            kind = type(target).__name__
            raise UsageError(f"it is a {kind}; give a class, a factory or a Subject")
        target = Subject(target)
    wrap = holder_for if has_functional_signature(target.layer) else frameworks.adapted
    return replace(target, layer=wrap(target.layer))


def _import(where: str) -> ModuleType:
    os.environ.setdefault("KERAS_BACKEND", "torch")
    is_file = where.lower().endswith(".py") or "/" in where or os.sep in where
    if is_file and not Path(where).is_file():
        raise UsageError(f"there is no file {where}")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    arguments, sys.argv = sys.argv, [where]  # a demo in the file may parse them
    try:
        with global_state.kept(set()):
            return (
                _import_file(Path(where).resolve()) if is_file else importlib.import_module(where)
            )
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        hint = frameworks.install_hint(error)
        raise UsageError(f"importing {where} raised {describe(error)}{hint}") from error
    finally:
        sys.argv = arguments


def _import_file(path: Path) -> ModuleType:
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").exists():  # inside a package, relative imports must work
        root, parts = root.parent, [root.name, *parts]
    sys.path[:0] = [str(folder) for folder in {path.parent, root} if str(folder) not in sys.path]
    name = ".".join(parts)
    if path.suffix == ".py" and all(part.isidentifier() for part in parts):
        spec = importlib.util.find_spec(parts[0])
        if spec and spec.origin and Path(spec.origin).is_relative_to(root):
            module = importlib.import_module(name)
            if module.__file__ and Path(module.__file__).resolve() == path:
                return module
    # Its own name is taken, or is no module name.
    name = f"target_{zlib.crc32(bytes(path)):x}"
    if name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(name, str(path))
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader))
        module.__file__ = str(path)
        sys.modules[name] = module
        loader.exec_module(module)
    return sys.modules[name]
