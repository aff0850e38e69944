"""Work out what switches a layer between training and eval."""

import inspect
from collections.abc import Iterator
from contextlib import suppress

from verification.subjects import paths
from verification.subjects.layer import LayerError
from verification.subjects.rig import Rig, differ, output
from verification.subjects.subject import Switch
from verification.subjects.torch_layer import TorchLayer

EVAL_WORDS = ("eval", "test", "inference", "predict")


def candidate_switches(rig: Rig) -> Iterator[Switch]:
    if given := rig.driver.subject.mode_switch:
        yield given
        return
    layer = rig.build()
    if not isinstance(layer, TorchLayer):
        yield Switch("keyword", "training")
        return
    yield Switch("train_method")
    with suppress(TypeError, ValueError):  # not callable, or compiled
        call = getattr(layer.module, "forward", layer.module)
        for p in list(inspect.signature(call).parameters.values())[1:]:
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
                for value in (True, "train") if p.default in (p.empty, None) else (p.default,):
                    yield from _both_ways("keyword", p.name, value)
    for path, value in paths.walk(layer.module):
        yield from _both_ways("attribute", path, value)
    yield Switch("grad_mode")


def _both_ways(kind: str, name: str, value: object) -> list[Switch]:
    if isinstance(value, bool):
        return [Switch(kind, name, True, False), Switch(kind, name, False, True)]
    if isinstance(value, str) and value in ("train", "training", *EVAL_WORDS):
        training = value if value.startswith("train") else "train"
        return [Switch(kind, name, training, word) for word in EVAL_WORDS]
    return []


def find_mode(rig: Rig) -> tuple[Rig, bool]:
    """The rig with its switch, and whether that switch does anything."""
    working = []
    for switch in candidate_switches(rig):
        candidate = rig.driven(switch=switch)
        with suppress(LayerError):
            output(candidate.build(), rig.x, True)
            working.append(candidate)
            if _switches(candidate.driven(warm_up="training")):  # eval may need a step first
                return candidate, True
    return (working or [rig])[0], False


def _switches(rig: Rig) -> bool:
    kind = rig.driver.switch.kind
    # Hold grad mode still, or a layer that follows it would answer to every switch.
    for grad_mode in [None] if kind == "grad_mode" else ["enable_grad", "no_grad"]:
        if kind == "train_method" or rig.driver.subject.mode_switch:
            trained = output(rig.levelled(), rig.x + 3, True, grad_mode=grad_mode)
            try:
                if differ(trained, output(rig.levelled(), rig.x + 3, False, grad_mode=grad_mode)):
                    return True
            except LayerError:  # it does switch, into a mode that is broken
                return True
        else:
            training, evaluating = (
                rig.batch_dependence(m, grad_mode=grad_mode) for m in (True, False)
            )
            if training > 0.1 and evaluating < training / 4:
                return True
    return False
