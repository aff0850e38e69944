"""A synchronised layer in small steps, and the ways in which such layers have gone wrong."""

import os

import torch
import torch.distributed as dist

from tests.zoo.base import Plain, axes, count, spread


class AllSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part):
        dist.all_reduce(total := part.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx, upstream):
        return AllSum.apply(upstream)


class Synchronised(Plain):
    def in_company(self):
        return self.training and dist.is_initialized() and dist.get_world_size() > 1

    def forward(self, input):
        if not self.in_company():
            return super().forward(input)
        self.check(input)
        x = self.widen(input)
        if (total := self.total_count(x)) < 2:
            return self.narrow(self.degenerate(x), input)
        mean, var = self.pooled(x, total)
        if self.updates(x):
            self.track(mean.detach(), var.detach() * total / (total - 1), x)
        return self.narrow(self.scale_and_shift(self.normalise(x, mean, var)), input)

    def total_count(self, x):
        return int(AllSum.apply(torch.tensor(count(x))))

    def total(self, part):
        return AllSum.apply(part)

    def pooled(self, x, total):
        mean = self.total(x.sum(axes(x))) / total
        return mean, self.total((x - spread(mean, x)).square().sum(axes(x))) / total

    def track(self, mean, var, x):
        self.count_step()
        self.blend(self.running_mean, mean, self.factor())
        self.blend(self.running_var, var, self.factor())


class NeedsAGroup(Synchronised):
    def in_company(self):
        return self.training


class Reduced(torch.autograd.Function):
    @staticmethod
    def forward(ctx, parameter, share):
        ctx.share = share
        return parameter.clone()

    @staticmethod
    def backward(ctx, gradient):
        return AllSum.apply(gradient) * ctx.share, None


class AveragesParameterGradients(Synchronised):
    def share(self):
        return 1 / dist.get_world_size()

    def scale_and_shift(self, h):
        if not self.in_company():
            return super().scale_and_shift(h)
        for parameter, apply in ((self.weight, torch.mul), (self.bias, torch.add)):
            if parameter is not None:
                h = apply(h, spread(Reduced.apply(parameter.to(h.dtype), self.share()), h))
        return h


class SumsParameterGradients(AveragesParameterGradients):
    def share(self):
        return 1


class SumsParameterGradientsTwice(AveragesParameterGradients):
    def share(self):
        return dist.get_world_size()


class OneCountForAll(Synchronised):
    def total_count(self, x):
        counts = torch.tensor(count(x))
        dist.all_reduce(counts, dist.ReduceOp.MAX)
        return int(counts) * dist.get_world_size()


class AveragesVariances(Synchronised):
    def pooled(self, x, total):
        own = x.sum(axes(x)) / max(count(x), 1)
        var = self.total((x - spread(own, x)).square().sum(axes(x))) / total
        return self.total(x.sum(axes(x))) / total, var


class NanOnEmptyShard(Synchronised):
    def pooled(self, x, total):
        mean = self.total(x.mean(axes(x)) * count(x)) / total
        return mean, super().pooled(x, total)[1]


class SkipsEmptyShard(Synchronised):
    def forward(self, input):
        return input.clone() if self.in_company() and not len(input) else super().forward(input)


class RefusesEmptyShard(Synchronised):
    def forward(self, input):
        assert len(input) or not self.in_company(), "no empty shards"
        return super().forward(input)


class DiesOnEmptyShard(Synchronised):
    def forward(self, input):
        if self.in_company() and not len(input):
            os.abort()
        return super().forward(input)


class LocalBackward(Synchronised):
    def total(self, part):
        return part + (AllSum.apply(part) - part).detach()


class OnlyTheFirstTracks(Synchronised):
    def updates(self, x):
        return super().updates(x) and not (self.in_company() and dist.get_rank())


class WaitsInEval(Synchronised):
    def with_running(self, x):
        if dist.is_initialized():
            dist.barrier()
        return super().with_running(x)


class SumsOfSquares(Synchronised):
    def pooled(self, x, total):
        mean = self.total(x.sum(axes(x))) / total
        return mean, self.total(x.square().sum(axes(x))) / total - mean.square()
