"""A right kernel to put in the place of torch's, to see whether that cures a layer."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class SoundKernel(torch.overrides.TorchFunctionMode):
    """Inside it, `F.batch_norm` is the plain formula in float64. It refuses what torch refuses."""

    given: tuple[tuple[int, ...], tuple[int, ...]] | None = (
        None  # the last input's shape and strides
    )

    def __enter__(self) -> "SoundKernel":
        super().__enter__()
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replacement: dict[Any, Any] = {
            functional.batch_norm: self.functional,
            torch.batch_norm: self.aten,
        }
        return replacement.get(func, func)(*args, **(kwargs or {}))

    def aten(
        self, input: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any
    ) -> Tensor:
        return self.functional(input, mean, var, weight, bias, *rest[:3])

    def functional(
        self,
        input: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        self.given = tuple(input.shape), input.stride()
        copies = [None if t is None else t.clone() for t in (running_mean, running_var)]
        stock = functional.batch_norm(
            input, copies[0], copies[1], weight, bias, training, momentum, eps
        )
        if not input.numel():
            return stock
        x = _wide(input).movedim(1, -1)
        if training:
            var, mean = torch.var_mean(x.flatten(0, -2), 0, correction=0)
            count = x.numel() // len(mean)
            for running, batch in ((running_mean, mean), (running_var, var * count / (count - 1))):
                if running is not None:
                    running.copy_(_wide(running).lerp(batch.detach(), momentum).to(running.dtype))
        else:
            mean, var = _wide(running_mean), _wide(running_var)
        y = (x - mean) / torch.sqrt(var + eps) * (1 if weight is None else _wide(weight))
        y = y + (0 if bias is None else _wide(bias))
        return torch.empty_like(stock).copy_(y.movedim(-1, 1).to(stock.dtype))


def _wide(tensor: Tensor) -> Tensor:
    """On the CPU, since not every device has float64."""
    return tensor.cpu().to(torch.float64, copy=True)
