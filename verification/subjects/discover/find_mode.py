"""Work out what switches a layer between training and eval."""

import inspect
from collections.abc import Iterator
from contextlib import suppress

from verification.subjects.discover.probe import Probe, differ, output
from verification.subjects.drive import paths
from verification.subjects.drive.layer import LayerError
from verification.subjects.drive.torch_layer import TorchLayer
from verification.subjects.subject import Switch

EVAL_WORDS = ("eval", "test", "inference", "predict")


def candidate_switches(probe: Probe) -> Iterator[Switch]:
    if given := probe.driver.subject.mode_switch:
        yield given
        return
    layer = probe.build()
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


def find_mode(probe: Probe) -> tuple[Probe, bool]:
    """The probe with its switch, and whether that switch does anything."""
    working = []
    for switch in candidate_switches(probe):
        candidate = probe.driven(switch=switch)
        with suppress(LayerError):
            output(candidate.build(), probe.x, True)
            working.append(candidate)
            if _switches(candidate.driven(warm_up="training")):  # eval may need a step first
                return candidate, True
    return (working or [probe])[0], False


def _switches(probe: Probe) -> bool:
    kind = probe.driver.switch.kind
    # Hold grad mode still, or a layer that follows it would answer to every switch.
    for grad_mode in [None] if kind == "grad_mode" else ["enable_grad", "no_grad"]:
        if kind == "train_method" or probe.driver.subject.mode_switch:
            trained = output(probe.levelled(), probe.x + 3, True, grad_mode=grad_mode)
            try:
                if differ(
                    trained, output(probe.levelled(), probe.x + 3, False, grad_mode=grad_mode)
                ):
                    return True
            except LayerError:  # it does switch, into a mode that is broken
                return True
        else:
            training, evaluating = (
                probe.batch_dependence(m, grad_mode=grad_mode) for m in (True, False)
            )
            if training > 0.1 and evaluating < training / 4:
                return True
    return False
