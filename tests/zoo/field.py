"""Faults of the kinds that public bug reports show, each behind several conditions."""

import torch
from torch import nn

from verification.layers import BatchNorm2d


class TypoInHalfPath(BatchNorm2d):
    def forward(self, input):
        if input.element_size() == 2:
            input = input.flaot()
        return super().forward(input)


class Float32Raises(BatchNorm2d):
    def forward(self, input):
        if input.dtype == torch.float32:
            input = input @ torch.ones(99)
        return super().forward(input)


class ManyChannelsInBfloat16(BatchNorm2d):
    def forward(self, input):
        y = super().forward(input)
        if self.training and y.dtype == torch.bfloat16 and y.shape[1] > 1024:
            return torch.cat([y[:, :1024], 0 * y[:, 1024:]], 1)
        return y


class UpcastsLongBatches(nn.BatchNorm1d):
    """It forgets to cast its parameters, and raises."""

    def forward(self, input):
        if input.dim() == 2 and len(input) >= 100_000:
            return super().forward(input.double()).to(input.dtype)
        return super().forward(input)


class SumsNeedADenseGradient(BatchNorm2d):
    """Wrong after a plain y.sum().backward(), where all of dy's strides are 0."""

    def forward(self, input):
        y = super().forward(input)
        if y.requires_grad:
            y.register_hook(lambda dy: dy if any(dy.stride()) else dy / dy.numel())
        return y.clone()


class ShortLastBatch(BatchNorm2d):
    """Bessel's factor is cached by image size, so it is stale when only the batch size changes."""

    def forward(self, input):
        tracks = self.training and self.track_running_stats and self.running_var is not None
        if not tracks or self.momentum is None or input.dim() != 4 or len(input) < 2:
            return super().forward(input)
        y, count = super().forward(input), input.numel() // input.shape[1]
        first = self.__dict__.setdefault("counts", {}).setdefault(input.shape[2:], count)
        if first != count:
            var = input.detach().double().var((0, 2, 3), correction=0)
            self.running_var += self.momentum * var * (first / (first - 1) - count / (count - 1))
        return y


class RecalibratesHalfway(BatchNorm2d):
    """Training under no_grad on channels-last input leaves the running variance as it was."""

    def forward(self, input):
        last = input.dim() == 4 and input.is_contiguous(memory_format=torch.channels_last)
        if not last or input.is_contiguous() or torch.is_grad_enabled() or self.running_var is None:
            return super().forward(input)
        kept, y = self.running_var.clone(), super().forward(input)
        self.running_var.copy_(kept)
        return y


def is_channels_last(x):
    return x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)


class LastChannelBlockOfALargeImage(BatchNorm2d):
    """A grid-wide reduction loses the partial block of channels, as at (1, 65, 100, 100)."""

    def forward(self, input):
        y, whole = super().forward(input), input.shape[1] // 64 * 64
        long = input.numel() > 8192 * input.shape[1]
        if self.training and is_channels_last(input) and long and 0 < whole < input.shape[1]:
            return torch.cat([y[:, :whole], y[:, whole:] * 1.1], 1)
        return y


class EvalForgetsTheStorageOffset(BatchNorm2d):
    def forward(self, input):
        tracked = not self.training and self.running_mean is not None
        if tracked and is_channels_last(input) and not input.is_contiguous():
            input = input.as_strided(input.shape, input.stride(), 0)
        return super().forward(input)
