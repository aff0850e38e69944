"""The numbers of a case: input, upstream gradient and starting state, rounded to the dtype."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from verification.reference.cases import generators
from verification.reference.cases.case import Case, Data
from verification.reference.cases.layouts import constant_axis
from verification.reference.conventions import INITIAL_STATE
from verification.reference.precision import Array, Precision


@dataclass(frozen=True, eq=False)
class Batch:
    x: Array
    dy: Array
    state: dict[str, Array]
    recipe: tuple[Callable[..., Any], tuple[Any, ...]] | None  # the call that gives x and dy


@cached(LRUCache(8_000_000, getsizeof=lambda batch: batch.x.size + 200))
def batch_for(case: Case, precision: Precision, seed: int, draw: int = 0) -> Batch:
    """The same arguments give the same numbers; another `draw` is another batch of the case."""
    seed = zlib.crc32(f"{seed} {draw} {case.shape} {case.data.name}".encode())
    if case.data.kind == "summable":
        # Small enough for eps to matter, unless its square would leave float16's range.
        drawn = _summable(case.shape, seed, unit=2.0**-2 if precision.is_half else 2.0**-8)
    else:
        drawn = _random(case.shape, case.data, seed)
    return Batch(
        _frozen(precision.data.round(_fit_layout(drawn.x, case.x_layout))),
        _frozen(precision.data.round(_fit_layout(drawn.dy, case.dy_layout))),
        {role: _frozen(precision.state.round(values)) for role, values in drawn.state.items()},
        drawn.recipe,
    )


def _parameters(rng: np.random.Generator, channels: int) -> dict[str, Array]:
    """Distinct in every channel, with negative scales and a zero among them."""
    weight, bias = rng.uniform(0.5, 2, (2, channels))
    weight[1::3] *= -1
    if channels > 3:
        weight[2] = 0
    return {"weight": weight, "bias": bias * _signs(rng, channels)}


def _signs(rng: np.random.Generator, channels: int) -> Array:
    return np.copysign(1, rng.random(channels) - 0.5)


def _summable(shape: tuple[int, ...], seed: int, unit: float) -> Batch:
    rng, channels = np.random.default_rng(seed + 1), shape[1]
    state = _parameters(rng, channels) | {  # such that eval's sums are exact too
        "running_mean": rng.integers(-3, 4, channels) * unit,
        "running_var": (7 + 6 * _signs(rng, channels)) * unit**2,
    }
    arguments = shape, seed, unit
    return Batch(*generators.summable(*arguments), state, (generators.summable, arguments))


@cached(LRUCache(2_000_000, getsizeof=lambda batch: batch.x.size + 200))
def _random(shape: tuple[int, ...], data: Data, seed: int) -> Batch:
    rng, channels = np.random.default_rng(seed + 1), shape[1]
    arguments = shape, seed, data.means, data.stds, data.outlier, data.dy_scale
    x, dy = generators.gaussian(*arguments)
    if data.kind == "example":
        start = {role: np.full(channels, value) for role, value in INITIAL_STATE.items()}
        return Batch(np.arange(1.0, 5.0).reshape(shape), dy, start, None)
    means, stds = np.resize(data.means, channels), np.resize(data.stds, channels)
    state = _parameters(rng, channels) | {
        "running_mean": means + stds * rng.uniform(0.3, 1, channels) * _signs(rng, channels),
        "running_var": stds**2 * rng.uniform(0.4, 1.6, channels),
    }
    if data.kind == "skewed":
        return Batch(rng.exponential(3.0, shape), dy, state, None)
    return Batch(x, x if data.kind == "aligned" else dy, state, (generators.gaussian, arguments))


def _fit_layout(values: Array, layout: str) -> Array:
    axis = constant_axis(layout, values.ndim)
    if axis is None:
        return values
    return np.broadcast_to(values.take([0], axis), values.shape).copy()


def _frozen(values: Array) -> Array:
    values.flags.writeable = False  # subjects share it
    return values
