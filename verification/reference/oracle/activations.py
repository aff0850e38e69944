"""The activations that a BatchNorm is fused with, each with its first two derivatives."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from verification.reference.precision import Array
from verification.reference.variants import Variant

Function = Callable[[Array], Array]


@dataclass(frozen=True)
class Activation:
    value: Function
    slope: Function
    bend: Function | None = None  # None if it is made of straight lines

    def undone(self, y: Array) -> Array:
        """The positive input that gives this output, by Newton's method."""
        z = np.full_like(y, 1e-30)
        for _ in range(12):
            z = z - (self.value(z) - y) / self.slope(z)
        return z


def _sigmoid(z: Array) -> Array:
    return np.exp(-np.logaddexp(0, -z))


def _bell(z: Array) -> Array:
    return _sigmoid(z) * _sigmoid(-z)


def _normal_share(z: Array) -> Array:
    return np.vectorize(math.erfc, [float])(-z / math.sqrt(2)) / 2


def _normal_density(z: Array) -> Array:
    return np.exp(-z * z / 2) / math.sqrt(2 * math.pi)


def _gate(z: Array) -> Array:
    return np.tanh(np.logaddexp(0, z))


def _gate_slope(z: Array) -> Array:
    return _sigmoid(z) * (1 - _gate(z) ** 2)


def _leaky(slope: float) -> Activation:
    return Activation(lambda z: np.where(z > 0, z, z * slope), lambda z: np.where(z > 0, 1, slope))


ACTIVATIONS = {
    "": _leaky(1.0),
    "relu": Activation(lambda z: np.maximum(z, 0), lambda z: (z > 0) * 1.0),
    "relu6": Activation(lambda z: np.clip(z, 0, 6), lambda z: ((z > 0) & (z < 6)) * 1.0),
    "elu": Activation(
        lambda z: np.maximum(z, 0) + np.expm1(np.minimum(z, 0)),
        lambda z: np.exp(np.minimum(z, 0)),
        lambda z: np.exp(np.minimum(z, 0)) * (z <= 0),
    ),
    "silu": Activation(
        lambda z: z * _sigmoid(z),
        lambda z: _sigmoid(z) + z * _bell(z),
        lambda z: _bell(z) * (2 - z * np.tanh(z / 2)),
    ),
    "gelu": Activation(
        lambda z: z * _normal_share(z),
        lambda z: _normal_share(z) + z * _normal_density(z),
        lambda z: _normal_density(z) * (2 - z * z),
    ),
    "mish": Activation(
        lambda z: z * _gate(z),
        lambda z: _gate(z) + z * _gate_slope(z),
        lambda z: _gate_slope(z) * (2 + z * (1 - _sigmoid(z) * (1 + 2 * _gate(z)))),
    ),
    "hardswish": Activation(
        lambda z: z * np.clip(z + 3, 0, 6) / 6,
        lambda z: np.where(abs(z) < 3, z / 3 + 0.5, z > 0),
        lambda z: (abs(z) < 3) / 3,
    ),
    "tanh": Activation(
        np.tanh, lambda z: 4 * _bell(2 * z), lambda z: -8 * _bell(2 * z) * np.tanh(z)
    ),
    "sigmoid": Activation(_sigmoid, _bell, lambda z: -_bell(z) * np.tanh(z / 2)),
}


def activation_of(variant: Variant) -> Activation:
    return _leaky(variant.slope) if variant.slope else ACTIVATIONS[variant.activation]
