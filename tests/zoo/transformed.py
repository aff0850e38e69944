"""Layers that are right in a plain call, and wrong under one of torch's tools."""

import torch
from torch import Tensor, nn

from tests.zoo.base import Plain, axes


@torch.library.custom_op("zoo::undeclared_blend", mutates_args=())
def undeclared_blend(running: Tensor, batch: Tensor, factor: float) -> Tensor:
    running.copy_((1 - factor) * running.to(batch.dtype) + factor * batch)
    return running.clone()


@torch.library.custom_op("zoo::declared_blend", mutates_args=("running",))
def declared_blend(running: Tensor, batch: Tensor, factor: float) -> None:
    running.copy_((1 - factor) * running.to(batch.dtype) + factor * batch)


undeclared_blend.register_fake(lambda running, batch, factor: torch.empty_like(running))


class UndeclaredUpdate(Plain):
    """Nothing uses the operator's result, so a compiler drops it."""

    def blend(self, running, batch, factor):
        undeclared_blend(running, batch, factor)


class DeclaredUpdate(Plain):
    def blend(self, running, batch, factor):
        declared_blend(running, batch, factor)


@torch.library.custom_op("zoo::channels_first_copy", mutates_args=())
def channels_first_copy(x: Tensor) -> Tensor:
    return x.transpose(0, 1).clone(memory_format=torch.contiguous_format).transpose(0, 1)


channels_first_copy.register_fake(lambda x: x.new_empty(x.shape))
channels_first_copy.register_autograd(lambda ctx, upstream: upstream)


class WrongFakeKernel(Plain):
    """The fake kernel promises contiguous memory."""

    def normalise(self, x, mean, var):
        return channels_first_copy(super().normalise(x, mean, var))


class BranchesOnCompiling(Plain):
    def tracked_var(self, var, x):
        return var if torch.compiler.is_compiling() else super().tracked_var(var, x)


class BranchesOnOnnx(Plain):
    def inverse_std(self, var):
        return torch.rsqrt(var + (1e-3 if torch.onnx.is_in_onnx_export() else self.eps))


class CountsInPython(Plain):
    """An exported program keeps the count that it saw."""

    steps = 0

    def count_step(self):
        super().count_step()
        self.steps += 1

    def factor(self):
        return 1 / self.steps if self.momentum is None else self.momentum


class BranchesOnScripting(nn.BatchNorm2d):
    def forward(self, x):
        self._check_input_dim(x)
        eps = 1e-3 if torch.jit.is_scripting() and not self.training else self.eps
        if self.training:
            self.num_batches_tracked.add_(1)
        state = self.running_mean, self.running_var, self.weight, self.bias
        return nn.functional.batch_norm(x, *state, self.training, self.momentum, eps)


def branches_on_scripting(channels):
    return BranchesOnScripting(channels)


class Standardise(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, eps):
        centred = x - x.mean(axes(x), keepdim=True)
        return centred * torch.rsqrt(centred.square().mean(axes(x), keepdim=True) + eps)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.eps = inputs[1]
        ctx.save_for_backward(inputs[0])
        ctx.save_for_forward(inputs[0])

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        centred = x - x.mean(axes(x), keepdim=True)
        inverse = torch.rsqrt(centred.square().mean(axes(x), keepdim=True) + ctx.eps)
        h = centred * inverse
        projection = (dy * h).mean(axes(x), keepdim=True)
        return inverse * (dy - dy.mean(axes(x), keepdim=True) - h * projection), None

    @staticmethod
    def jvp(ctx, tangent, _):
        return Standardise.backward(ctx, tangent)[0]


class WithoutTheMean(Standardise):
    @staticmethod
    def jvp(ctx, tangent, _):
        (x,) = ctx.saved_tensors
        return tangent * torch.rsqrt(x.var(axes(x), correction=0, keepdim=True) + ctx.eps)


class RightForwardMode(Plain):
    function = Standardise

    def with_batch(self, x):
        return self.scale_and_shift(self.function.apply(x, self.eps)), *self.statistics(x)


class WrongForwardMode(RightForwardMode):
    function = WithoutTheMean


class SkipsUpdateInBackward(Plain):
    """Right under checkpointing, where torch's layer is not."""

    def updates(self, x):
        return super().updates(x) and torch._C._current_graph_task_id() == -1


class ReusesStatisticsInBackward(SkipsUpdateInBackward):
    """When it is recomputed it takes the statistics of the first call, as constants."""

    def statistics(self, x):
        if torch._C._current_graph_task_id() == -1:
            found = super().statistics(x)
            self.last = [value.detach() for value in found]
            return found
        return self.last


class StoresEpsSquared(Plain):
    """torch's fusion helpers take its `eps` at its word."""

    def finish(self):
        self.eps = self.eps**0.5

    def inverse_std(self, var):
        return torch.rsqrt(var + self.eps**2)


def wrong_backend(graph, _):
    return lambda *inputs: [2 * output + 1 for output in graph(*inputs)]


def miscompiled(channels, eps=1e-5, momentum=0.1):
    return torch.compile(nn.BatchNorm2d(channels, eps, momentum), backend=wrong_backend)


def well_compiled(channels, eps=1e-5, momentum=0.1):
    return torch.compile(nn.BatchNorm2d(channels, eps, momentum), backend="aot_eager")
