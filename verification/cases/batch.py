"""The numbers of a case: input, upstream gradient and starting state, rounded to the dtype."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from verification.cases import generators
from verification.cases.case import Case
from verification.cases.layouts import constant_axis
from verification.conventions import INITIAL_STATE
from verification.precision import Array, Precision


@dataclass(frozen=True, eq=False)
class Batch:
    x: Array
    dy: Array
    state: dict[str, Array]
    recipe: tuple[Callable[..., Any], tuple[Any, ...]] | None  # the call that gives x and dy


@cached(LRUCache(8_000_000, getsizeof=lambda batch: batch.x.size + 200))
def batch_for(case: Case, precision: Precision, seed: int, draw: int = 0) -> Batch:
    """The same arguments give the same numbers; another `draw` is another batch of the case."""
    data, channels = case.data, case.shape[1]
    seed = zlib.crc32(f"{seed} {draw} {case.shape} {data.name}".encode())
    rng = np.random.default_rng([seed, 1])
    means, stds = np.resize(data.means, channels), np.resize(data.stds, channels)
    recipe: Any
    if data.kind == "summable":
        unit = summable_unit(precision)
        recipe = generators.summable, (case.shape, seed, unit)
    else:
        recipe = (
            generators.gaussian,
            (case.shape, seed, data.means, data.stds, data.outlier, data.dy_scale),
        )
    x, dy = recipe[0](*recipe[1])

    weight = rng.uniform(0.5, 2, channels) * np.resize([1, -1, 1], channels)
    if channels > 3:
        weight[2] = 0
    state = {
        "weight": weight,
        "bias": rng.uniform(0.5, 1.5, channels) * rng.choice([-1, 1], channels),
        "running_mean": means
        + stds * rng.uniform(0.3, 1, channels) * rng.choice([-1, 1], channels),
        "running_var": stds**2 * rng.uniform(0.4, 1.6, channels),
    }
    if data.kind == "summable":  # eval's sums are exact too
        state["running_mean"] = rng.integers(-3, 4, channels) * unit
        state["running_var"] = rng.choice([1, 13], channels) * unit**2
    if data.kind == "skewed":
        x, recipe = rng.exponential(3.0, case.shape), None
    if data.kind == "aligned":
        dy = x
    if data.kind == "example":
        x, recipe = np.arange(1.0, 5.0).reshape(case.shape), None
        state = {role: np.full(channels, value) for role, value in INITIAL_STATE.items()}
    return Batch(
        _frozen(precision.data.round(_fit_layout(x, case.x_layout))),
        _frozen(precision.data.round(_fit_layout(dy, case.dy_layout))),
        {role: _frozen(precision.state.round(values)) for role, values in state.items()},
        recipe,
    )


def summable_unit(precision: Precision) -> float:
    """Small enough for eps to matter, unless its square would leave float16's range."""
    return 2.0**-2 if precision.is_half else 2.0**-8


def _fit_layout(values: Array, layout: str) -> Array:
    axis = constant_axis(layout, values.ndim)
    if axis is None:
        return values
    return np.broadcast_to(values.take([0], axis), values.shape).copy()


def _frozen(values: Array) -> Array:
    values.flags.writeable = False  # subjects share it
    return values
