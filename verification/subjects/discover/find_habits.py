"""Whether a layer compiles itself, or calls on other processes. Both need further checks."""

import sys
from typing import Any

import torch.distributed as dist

from verification.subjects.discover.probe import Probe
from verification.subjects.drive import compilation
from verification.subjects.drive.layer import LayerError
from verification.subjects.drive.torch_layer import TorchLayer
from verification.subjects.processes.collectives import hollow_group


def compiles_itself(probe: Probe) -> bool:
    graphs = []

    def backend(graph: Any, _: Any) -> Any:
        graphs.append(graph)
        return graph.forward

    if "torch._dynamo" in sys.modules:
        _errors(probe, {"force_backend": backend})
    return bool(graphs)


def calls_collectives(probe: Probe) -> bool:
    if not dist.is_available():
        return False
    with hollow_group():
        in_company = _errors(probe)
    return bool(in_company) and in_company != _errors(probe)


def _errors(probe: Probe, stance: compilation.Stance = compilation.OFF) -> list[str]:
    """Of a step in each mode."""
    errors = []
    for training in (True, False):
        try:
            if isinstance(layer := probe.build(), TorchLayer):
                layer.stance = stance
                layer.backward(layer.run(probe.x, training, requires_grad=True), probe.x)
        except LayerError as error:
            errors.append(str(error))
    return errors
