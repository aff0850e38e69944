"""Layers that behave differently on the stand-in device. Only subprocesses import this."""

import torch
from torch import nn

from tests import stand_in
from tests.zoo.base import Manual, Plain, spread
from tests.zoo.wild import NoModule


def away(x):
    return x.device.type != "cpu"


class WrongOutputThere(Plain):
    def mean(self, x):
        return super().mean(x) * (1.01 if away(x) else 1)


class WrongGradientThere(Manual):
    def through_statistics(self, dy, h, dweight, dbias):
        return super().through_statistics(dy, h, dweight * (not away(h)), dbias)


class HalfOnlyThereAndWrong(Plain):
    def widen(self, x):
        if x.element_size() == 2 and not away(x):
            raise TypeError("no half types on the CPU")
        return super().widen(x) if x.element_size() > 2 else x.float().relu()


class TracksBiasedThere(Plain):
    def tracked_var(self, var, x):
        return var if away(x) else super().tracked_var(var, x)


class RefusesTheCpu(Plain):
    def check(self, x):
        assert away(x), "this kernel needs the accelerator"
        super().check(x)


class MakesCpuTensors(Plain):
    def inverse_std(self, var):
        return super().inverse_std(var + torch.zeros(var.shape))


class RankTwoFailsThere(Plain):
    def widen(self, x):
        return super().widen(x) + torch.zeros(1) if x.dim() == 2 else super().widen(x)


def born_there_and_wrong(channels):
    class Wrong(Plain):
        def normalise(self, x, mean, var):
            return super().normalise(x, mean, var) * (1.01 if x.dtype == torch.float32 else 1)

    with torch.device("fake"):
        return Wrong(channels)


class IllegalAccess(Plain):
    def check(self, x):
        if away(x) and x.shape[1] == 1:
            stand_in.STICKY_ERROR.append("the device was lost earlier")
            raise RuntimeError("an illegal memory access was encountered")
        super().check(x)


class FollowsDefaultDevice(NoModule):
    pass


class StaysOnTheCpu(NoModule):
    def __init__(self, dim):
        with torch.device("cpu"):
            super().__init__(dim)


class LeavesAutocastOnThere(Plain):
    def narrow(self, y, input):
        if away(y):
            torch.set_autocast_enabled("fake", True)
        return super().narrow(y, input)


class Wrapper(nn.BatchNorm2d):
    pass


class WrapperWithOwnEval(nn.BatchNorm2d):
    """By hand, it makes the very mistake of a kernel that `spoil_kernel` has changed."""

    def forward(self, x):
        if self.training or self.running_mean is None:
            return super().forward(x)
        h = (x - spread(self.running_mean, x)) / (spread(self.running_var, x) + self.eps).sqrt()
        return (h * spread(self.weight, x) + spread(self.bias, x)) * (1.5 if away(x) else 1)


def spoil_kernel(when):
    """Make torch's own forward kernel wrong on the device."""
    op = torch.ops.aten.native_batch_norm.default

    def kernel(x, weight, bias, mean, var, training, momentum, eps):
        y, *saved = op(x, weight, bias, mean, var, training, momentum, eps)
        return y * (1.5 if when(x, training) else 1), *saved

    stand_in.KERNELS[op] = kernel
