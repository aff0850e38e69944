"""torch silently fails to differentiate an autograd.Function's jvp rule in forward mode."""

from collections.abc import Callable
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction


def is_lost_by_torch(run: Callable[[], object]) -> bool:
    """Whether `run` meets such a rule, on a torch that has that fault."""
    if not _second_derivative_is_lost():
        return False
    rule = BackwardCFunction.apply_jvp
    with patch.object(BackwardCFunction, "apply_jvp", autospec=True, side_effect=rule) as spy:
        run()
    return bool(spy.called)


class _Square(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x * x

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_forward(*inputs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        return 2 * ctx.saved_tensors[0] * tangents[0]


@cache
def _second_derivative_is_lost() -> bool:
    def slope(x: Tensor) -> Any:
        return torch.func.jvp(_Square.apply, (x,), (one,))[1]

    one = torch.ones(())
    return bool(torch.func.jvp(slope, (one,), (one,))[1] != 2)
