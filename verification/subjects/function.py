"""Check a bare function with `F.batch_norm`'s signature by keeping its state for it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch


class Holder(torch.nn.Module):
    """Owns the tensors that a batch_norm function is handed."""

    def __init__(
        self,
        function: Callable[..., Any],
        channels: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        bias: bool = True,
        track_running_stats: bool = True,
        **extra: Any,
    ) -> None:
        super().__init__()
        self.function, self.eps, self.momentum, self.extra = function, eps, momentum, extra
        self.weight = torch.nn.Parameter(torch.ones(channels)) if affine else None
        self.bias = torch.nn.Parameter(torch.zeros(channels)) if affine and bias else None
        self.register_buffer("mean", torch.zeros(channels) if track_running_stats else None)
        self.register_buffer("var", torch.ones(channels) if track_running_stats else None)

    def forward(self, x: torch.Tensor) -> Any:
        state = self.mean, self.var, self.weight, self.bias
        training = self.training or self.mean is None
        return self.function(x, *state, training, self.momentum, self.eps, **self.extra)


def holder_for(function: Callable[..., Any]) -> "partial[Holder]":
    """A factory of holders, with the function's own default momentum and eps."""
    parameters = _parameters(function)[6:8]
    defaults: dict[str, Any] = {
        name: parameter.default
        for name, parameter in zip(("momentum", "eps"), parameters, strict=False)
        if isinstance(parameter.default, float)
    }
    return partial(Holder, function, **defaults)


def is_holder(factory: Any) -> bool:
    return isinstance(factory, partial) and factory.func is Holder


def has_functional_signature(target: Any) -> bool:
    """A factory needs few arguments; `batch_norm` has eight, and needs the first three."""
    if inspect.isclass(target):
        return False
    parameters = _parameters(target)
    return len(parameters) >= 8 and all(p.default is p.empty for p in parameters[:3])


def _parameters(function: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # a compiled extension
        return []
