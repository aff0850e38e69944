"""What the custom layer promises beyond the claims."""

import inspect

import pytest
import torch
from torch import nn

from verification import layers


@pytest.mark.parametrize("name", ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"])
def test_constructor_and_attributes_are_torchs(name):
    ours, theirs = getattr(layers, name), getattr(nn, name)

    def defaults(layer):
        return [(p.name, p.default) for p in inspect.signature(layer).parameters.values()][:7]

    assert defaults(ours) == defaults(theirs)
    for attribute in ("num_features", "eps", "momentum", "affine", "track_running_stats"):
        assert getattr(ours(3, 0.2, 0.3), attribute) == getattr(theirs(3, 0.2, 0.3), attribute)


def test_it_loads_a_checkpoint_from_before_the_batch_counter():
    layer, old = layers.BatchNorm2d(2), dict(nn.BatchNorm2d(2).state_dict())
    del old["num_batches_tracked"]
    layer.load_state_dict(old | {"running_mean": torch.tensor([3.0, 4])})
    assert layer.running_mean.tolist() == [3, 4]


def test_it_calls_no_batch_norm_kernel():
    with torch.profiler.profile() as profile:
        layers.BatchNorm2d(2)(torch.randn(3, 2, 4, 4, requires_grad=True)).square().sum().backward()
    assert not [event.name for event in profile.events() if "batch_norm" in event.name]


@pytest.mark.parametrize("training", [True, False])
def test_it_keeps_channels_last_and_allows_an_in_place_activation(training):
    x = torch.randn(3, 2, 4, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    gradients = []
    for kind in (layers.BatchNorm2d, nn.BatchNorm2d):
        y = kind(2).train(training)(x).relu_()
        assert y.is_contiguous(memory_format=torch.channels_last)
        gradients += torch.autograd.grad(y.square().sum(), x)
    torch.testing.assert_close(*gradients)
