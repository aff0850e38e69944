"""BatchNorm over a batch that is split between processes, in any way and on any device."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from verification.layers.custom import BatchNorm


class SumOverProcesses(torch.autograd.Function):
    """Each process uses the sum, so each part's gradient is a sum over processes too."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return SumOverProcesses.apply(upstream, ctx.group), None


class SyncBatchNorm(BatchNorm):
    """In training it takes its statistics from the shards of all processes in the group.

    The processes exchange sums and counts, so shards may be uneven or empty. The gradients of
    the scale and shift are left for DistributedDataParallel to reduce, as torch's are.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        options = eps, momentum, affine, track_running_stats
        super().__init__(num_features, *options, device, dtype, bias=bias)
        self.process_group = process_group

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """The module, with this layer in place of each BatchNorm. They share their state."""
        if not isinstance(module, _BatchNorm):
            for name, child in module.named_children():
                module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
            return module
        options = module.eps, module.momentum, module.affine, module.track_running_stats
        layer = cls(module.num_features, *options, process_group)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(layer, name, getattr(module, name))
        return layer.train(module.training)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    def _is_shared(self, training: bool) -> bool:
        """Eval needs no other process."""
        is_grouped = training and dist.is_available() and dist.is_initialized()
        return is_grouped and dist.get_world_size(self.process_group) > 1

    def _count(self, x: Tensor) -> int:
        own = super()._count(x)
        if not self._is_shared(self.training):
            return own
        return int(self._total(torch.tensor(own, device=x.device), self.training))

    def _total(self, part: Tensor, training: bool) -> Tensor:
        return (
            SumOverProcesses.apply(part, self.process_group) if self._is_shared(training) else part
        )
