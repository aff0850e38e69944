"""Derivatives of any order and of any variant, from differences of the oracle's own output."""

from dataclasses import replace
from math import comb, factorial

import numpy as np

from verification.reference import oracle
from verification.reference.oracle import Arithmetic, Expected, Formula, State
from verification.reference.precision import Array

STEP = 2.0**-9


def directional_derivative(
    order: int,
    x: Array,
    dy: Array,
    direction: dict[str, Array],
    state: State,
    formula: Formula,
    arithmetic: Arithmetic,
    training: bool,
) -> Expected:
    """Of each channel's sum(dy * y). The input's direction must be about one std long."""
    axes, wide = (0, *range(2, x.ndim)), arithmetic.oracle_dtype

    def output(distance: float) -> Expected:
        moved = {
            role: getattr(state, role) + wide(distance) * along.astype(wide)
            for role, along in direction.items()
            if role != "input"
        }
        shifted = x + wide(distance) * direction["input"].astype(wide)
        return oracle.call(
            shifted, dy, replace(state, **moved), formula, arithmetic, training
        ).output

    def difference(step: float) -> Array:
        terms = (
            (-1) ** k * comb(order, k) * output((order / 2 - k) * step).value
            for k in range(order + 1)
        )
        return np.sum(dy * sum(terms), axes) / step**order

    fine, coarse, here = difference(STEP), difference(2 * STEP), output(0)
    # Each derivative multiplies the terms, and so their rounding, by at most four times its order.
    rounding = factorial(order) * 4**order * np.sum(abs(dy) * here.bound, axes)
    own = np.finfo(wide).eps * 16 * (2 / STEP) ** order * np.sum(abs(dy * here.value), axes)
    # The two differences part where a kink lies between their points, or a step is too long.
    return Expected(fine + (fine - coarse) / 3, rounding + own + 4 * abs(fine - coarse))
