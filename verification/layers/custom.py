"""BatchNorm from plain tensor operations: a drop-in for torch's layers.

Each channel is mapped by `y = (x - mean) / sqrt(var + eps) * weight + bias`. In training the
mean and variance are the batch's own; in eval they are running averages of earlier batches.
"""

from typing import Any

import torch
from torch import Tensor, nn


def widened(tensor: Tensor) -> Tensor:
    """Half types are too narrow for sums and squares, so work in float32 at least."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def channel_sum(x: Tensor) -> Tensor:
    return x.sum([0, *range(2, x.dim())], keepdim=True)


def per_channel(vector: Tensor | None, x: Tensor, otherwise: float = 0) -> Tensor:
    """One value a channel, shaped to broadcast over x."""
    shape = (1, x.shape[1]) + (1,) * (x.dim() - 2)
    return x.new_full(shape, otherwise) if vector is None else vector.to(x.dtype).reshape(shape)


class NormaliseBatch(torch.autograd.Function):
    """The training formula with its backward by hand.

    On large tensors the cost lies in allocating and walking memory, so each direction
    allocates one tensor of the input's size and reuses it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
        count = x.numel() // x.shape[1]
        mean = channel_sum(x) / count
        # Centre first: E[x^2] - E[x]^2 cancels when the mean is large.
        y = x - mean
        var = channel_sum(y.square_()) / count
        inverse_std = torch.rsqrt(var + eps)
        scale = inverse_std * weight
        torch.mul(x, scale, out=y).add_(bias - mean * scale)
        ctx.save_for_backward(x, weight, mean, inverse_std)
        ctx.eps = eps
        ctx.mark_non_differentiable(mean, var)
        return y, mean, var

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *_: Tensor) -> Any:
        """With h the normalised input: dx = weight / std * (dy - mean(dy) - h * mean(dy * h))."""
        x, weight, mean, inverse_std = ctx.saved_tensors
        count = x.numel() // x.shape[1]
        dbias = channel_sum(dy)
        if torch.is_grad_enabled():
            # A second derivative is wanted, so autograd must see how the statistics follow x.
            centred = x - channel_sum(x) / count
            inverse_std = torch.rsqrt(channel_sum(centred.square()) / count + ctx.eps)
            normalised = centred * inverse_std
            dweight = channel_sum(dy * normalised)
            dx = (dy - (dbias + normalised * dweight) / count) * (inverse_std * weight)
        else:
            dx = x - mean
            dweight = channel_sum(dx.mul_(dy)) * inverse_std
            # The same formula, gathered into dx = slope * x + offset + scale * dy.
            scale = inverse_std * weight
            slope = -scale * inverse_std * dweight / count
            offset = -scale * dbias / count - slope * mean
            torch.mul(x, slope, out=dx).add_(offset).addcmul_(dy, scale)
        return dx, dweight, dbias, None


class BatchNorm(nn.Module):
    """What the three layers share. They differ only in the ranks that they take."""

    ranks: tuple[int, ...]
    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None
    _version = 2  # torch's checkpoint version: the one that has a batch counter

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.affine = affine
        self.track_running_stats = track_running_stats

        def vector() -> Tensor:
            return torch.empty(num_features, device=device, dtype=dtype)

        counter = torch.empty((), device=device, dtype=torch.long)
        self.register_parameter("weight", nn.Parameter(vector()) if affine else None)
        self.register_parameter("bias", nn.Parameter(vector()) if affine and bias else None)
        self.register_buffer("running_mean", vector() if track_running_stats else None)
        self.register_buffer("running_var", vector() if track_running_stats else None)
        self.register_buffer("num_batches_tracked", counter if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        self._fill(running_mean=0, running_var=1, num_batches_tracked=0)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        self._fill(weight=1, bias=0)

    def forward(self, input: Tensor) -> Tensor:
        self._check(input)
        x = widened(input)
        weight, bias = per_channel(self.weight, x, otherwise=1), per_channel(self.bias, x)
        count = x.numel() // self.num_features

        if not self.training and self.running_mean is not None and self.running_var is not None:
            # Backward keeps only tensors made here, so a later training step cannot change it.
            scale = weight * torch.rsqrt(per_channel(self.running_var, x) + self.eps)
            y = (x - per_channel(self.running_mean, x)).mul_(scale).add_(bias)
        elif count == 0:
            y = x * weight + bias
        elif count == 1:
            raise ValueError(f"Expected more than 1 value per channel, got size {input.shape}")
        else:
            y, mean, var = NormaliseBatch.apply(x, weight, bias, self.eps)
            if self.training and self.track_running_stats:
                self._track(mean.flatten(), var.flatten() * (count / (count - 1)))
        return y.to(input.dtype)

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"bias={self.bias is not None}, track_running_stats={self.track_running_stats}"
        )

    def _check(self, x: Tensor) -> None:
        if x.dim() not in self.ranks:
            wanted = " or ".join(f"{rank}D" for rank in self.ranks)
            raise ValueError(f"expected {wanted} input (got {x.dim()}D input)")
        if x.shape[1] != self.num_features:
            raise ValueError(f"expected {self.num_features} channels (got {x.shape[1]})")
        if not x.is_floating_point():
            raise TypeError(f"expected floating-point input (got {x.dtype})")

    def _track(self, mean: Tensor, unbiased_var: Tensor) -> None:
        if self.running_mean is None or self.running_var is None:
            return
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        # Without a momentum, all batches so far count equally.
        momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, batch in ((self.running_mean, mean), (self.running_var, unbiased_var)):
            running.copy_((1 - momentum) * widened(running) + momentum * batch)

    def _fill(self, **values: float) -> None:
        for name, value in values.items():
            if (tensor := getattr(self, name)) is not None:
                tensor.detach().fill_(value)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        # Like torch's layers, take a checkpoint that has no batch counter.
        if metadata.get("version", 1) < self._version and self.num_batches_tracked is not None:
            state.setdefault(prefix + "num_batches_tracked", self.num_batches_tracked)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class BatchNorm1d(BatchNorm):
    """For input of shape (N, C) or (N, C, L)."""

    ranks = (2, 3)


class BatchNorm2d(BatchNorm):
    """For input of shape (N, C, H, W)."""

    ranks = (4,)


class BatchNorm3d(BatchNorm):
    """For input of shape (N, C, D, H, W)."""

    ranks = (5,)
