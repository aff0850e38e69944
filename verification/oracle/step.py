"""One call of BatchNorm: its output, gradients and next state. Channels are on axis 1.

Inside, data is laid out as (channels, values) and per-channel quantities as (channels, 1).
Each `*_error` is an absolute error that the allowed arithmetic can cause.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from verification.oracle.arithmetic import Arithmetic, Expected
from verification.precision import Array


@dataclass(frozen=True)
class Formula:
    eps: float = 1e-5
    momentum: float = 0.1  # the weight of the new batch
    eps_placement: str = "inside_root"
    output_variance: str = "biased"
    running_variance: str = "unbiased"


@dataclass(frozen=True)
class State:
    """A layer's four vectors, and the error that its statistics may have gathered."""

    weight: Array
    bias: Array
    running_mean: Array
    running_var: Array
    mean_error: Array | float = 0.0
    var_error: Array | float = 0.0

    def expected(self, role: str, arithmetic: Arithmetic) -> Expected:
        value = getattr(self, role)
        error = {"running_mean": self.mean_error, "running_var": self.var_error}.get(role, 0.0)
        return Expected(value, 2 * (error + np.zeros_like(value, arithmetic.oracle_dtype)))


def average(rows: Array) -> Array:
    return np.add.reduce(rows, axis=1, keepdims=True) / rows.shape[1]


class Step:
    """What training and eval share."""

    output: Expected
    gradients: dict[str, Expected]
    next_state: State

    def __init__(self, x: Array, dy: Array, state: State, formula: Formula, arithmetic: Arithmetic):
        self.shape, self.state, self.formula, self.arithmetic = x.shape, state, formula, arithmetic
        self.x, self._dy = self.rows(x), dy
        self.count = self.x.shape[1]
        self.sum_error = arithmetic.sum_of(self.count)
        self.weight, self.bias = self.column(state.weight), self.column(state.bias)

    @cached_property
    def dy(self) -> Array:
        return self.rows(self._dy)

    def rows(self, data: Array) -> Array:
        rows = np.ascontiguousarray(data.swapaxes(0, 1), self.arithmetic.oracle_dtype)
        return rows.reshape(self.shape[1], -1)

    def column(self, vector: Array | float) -> Array:
        return np.asarray(vector, self.arithmetic.oracle_dtype).reshape(-1, 1)

    def per_element(self, value: Array, error: Array) -> Expected:
        rows = self.arithmetic.stored(value, error, self.arithmetic.precision.data)
        shape = (self.shape[1], self.shape[0], *self.shape[2:])
        return Expected(*(part.reshape(shape).swapaxes(0, 1) for part in (rows.value, rows.bound)))

    def per_channel(self, value: Array, error: Array) -> Expected:
        return self.arithmetic.stored(value[:, 0], error[:, 0], self.arithmetic.precision.state)

    def inverse_std(self, var: Array) -> Array:
        if self.formula.eps_placement == "inside_root":
            return 1 / np.sqrt(var + self.formula.eps)
        return 1 / (np.sqrt(var) + self.formula.eps)

    def inverse_std_drift(self, var: Array, var_error: Array) -> Array:
        """The relative error of `inverse_std` that an error in the variance causes."""
        inverse = self.inverse_std(var)
        if self.formula.eps_placement == "inside_root":
            return var_error * inverse**2 / 2
        return (np.sqrt(var + var_error) - np.sqrt(var)) * inverse

    def updated(self, state: State) -> State:
        return state

    def second_order(self, direction: Array) -> dict[str, Expected]:
        raise NotImplementedError

    @property
    def bias_gradient(self) -> Expected:
        error = self.count * self.sum_error * average(np.abs(self.dy))
        return self.per_channel(self.count * average(self.dy), error)


class EvalStep(Step):
    def __init__(self, x: Array, dy: Array, state: State, formula: Formula, arithmetic: Arithmetic):
        super().__init__(x, dy, state, formula, arithmetic)
        self.next_state = state
        mean, var = self.column(state.running_mean), self.column(state.running_var)
        self.inverse = self.inverse_std(var)
        self.drift = self.inverse_std_drift(var, self.column(state.var_error))
        self.normalised = (self.x - mean) * self.inverse
        # A layer may fold the mean into the shift, so rounding goes by |x| + |mean|.
        self.size = (np.abs(self.x) + np.abs(mean)) * self.inverse
        self.normalised_error = self.size * (4 * arithmetic.operation + self.drift)
        self.normalised_error += self.column(state.mean_error) * self.inverse

    @cached_property
    def output(self) -> Expected:  # type: ignore[override]
        error = np.abs(self.weight) * self.normalised_error
        error += 4 * self.arithmetic.operation * np.abs(self.bias)
        return self.per_element(self.weight * self.normalised + self.bias, error)

    @cached_property
    def gradients(self) -> dict[str, Expected]:  # type: ignore[override]
        dx = self.dy * (self.weight * self.inverse)
        term_error = np.abs(self.dy) * (self.sum_error * self.size + self.normalised_error)
        return {
            "input": self.per_element(
                dx, np.abs(dx) * (4 * self.arithmetic.operation + self.drift)
            ),
            "weight": self.per_channel(
                self.count * average(self.dy * self.normalised), self.count * average(term_error)
            ),
            "bias": self.bias_gradient,
        }

    def second_order(self, direction: Array) -> dict[str, Expected]:
        """The gradients of sum(direction * dx) in the weight and dy; the input has none."""
        v, error = self.rows(direction), self.sum_error + 4 * self.arithmetic.operation + self.drift
        total, upstream = self.count * self.inverse, v * (self.weight * self.inverse)
        size = total * average(np.abs(v * self.dy))
        return {
            "weight": self.per_channel(total * average(v * self.dy), error * size),
            "upstream": self.per_element(upstream, error * np.abs(upstream)),
        }


class TrainingStep(Step):
    def __init__(self, x: Array, dy: Array, state: State, formula: Formula, arithmetic: Arithmetic):
        super().__init__(x, dy, state, formula, arithmetic)
        self.mean = average(self.x)
        centred = self.x - self.mean
        self.var = average(centred * centred)
        self.mean_error = self.sum_error * average(np.abs(self.x))
        self.var_error = (
            self.sum_error * self.var + 2 * np.sqrt(self.var) * self.mean_error + self.mean_error**2
        )
        if not arithmetic.strict:  # admits E[x^2] - E[x]^2
            self.var_error += self.sum_error * (self.var + self.mean**2)
        self.correction = self.bessel(formula.output_variance)
        self.inverse = self.inverse_std(self.correction * self.var)
        self.inverse_error = self.sum_error + self.inverse_std_drift(
            self.correction * self.var, self.correction * self.var_error
        )  # relative
        centred *= self.inverse
        self.normalised = centred
        self.normalised_error = np.abs(self.normalised) * self.inverse_error
        self.normalised_error += self.inverse * self.mean_error

    def bessel(self, variance: str) -> float:
        """The factor that turns the biased variance into the named one."""
        if variance == "biased" or self.count == 1:
            return 1.0
        return self.arithmetic.oracle_dtype(self.count) / (self.count - 1)

    @cached_property
    def output(self) -> Expected:  # type: ignore[override]
        error = np.abs(self.weight) * self.normalised_error
        error += 4 * self.arithmetic.operation * np.abs(self.bias)
        return self.per_element(self.weight * self.normalised + self.bias, error)

    @cached_property
    def next_state(self) -> State:  # type: ignore[override]
        return self.updated(self.state)

    def updated(self, state: State) -> State:
        """Any state after this batch."""
        bessel = self.bessel(self.formula.running_variance)
        mean, mean_error = self._blend(
            state.running_mean, state.mean_error, self.mean[:, 0], self.mean_error[:, 0]
        )
        var, var_error = self._blend(
            state.running_var,
            state.var_error,
            bessel * self.var[:, 0],
            bessel * self.var_error[:, 0],
        )
        return replace(
            state, running_mean=mean, running_var=var, mean_error=mean_error, var_error=var_error
        )

    def _blend(
        self, old: Array, old_error: Array | float, new: Array, new_error: Array
    ) -> tuple[Array, Array]:
        arithmetic, stored = self.arithmetic, self.arithmetic.precision.state
        momentum = arithmetic.oracle_dtype(self.formula.momentum)
        value = (1 - momentum) * old + momentum * new
        error = (1 - momentum) * old_error + momentum * new_error
        error += (4 * arithmetic.operation + stored.roundoff) * np.abs(old)
        error += arithmetic.accumulator * np.abs(new)  # a momentum held as 1 - m is rounded
        error += stored.roundoff * (np.abs(value) + 4 * stored.smallest_normal)
        return value, error

    @cached_property
    def _curve(self) -> tuple[Array, Array]:
        """With r the inverse std and v the variance: -2 r'(v) / r^3 and 4 r''(v) / r^5."""
        if self.formula.eps_placement == "inside_root":
            first = np.full_like(self.var, self.correction)
            return first, 3 * first**2
        spread = np.sqrt(self.correction * self.var) * self.inverse
        spread[spread == 0] = np.inf  # a constant channel has no term through its variance
        return self.correction / spread, self.correction**2 * (2 / spread**2 + 1 / spread**3)

    def _through_statistics(self, upstream: Array) -> Expected:
        """The input gradient for an upstream gradient."""
        slope, size = self._curve[0], np.abs(upstream)
        reach = np.abs(self.normalised) + self.normalised_error
        value = upstream - average(upstream)
        value -= self.normalised * (slope * average(upstream * self.normalised))
        value *= self.weight * self.inverse
        error = (size + average(size)) * self.inverse_error
        error += self.normalised_error * (slope * average(size * reach))
        error += reach * (slope * average(size * self.normalised_error))
        error *= np.abs(self.weight) * self.inverse
        return self.per_element(value, error)

    @cached_property
    def gradients(self) -> dict[str, Expected]:  # type: ignore[override]
        return {
            "input": self._through_statistics(self.dy),
            "weight": self.per_channel(
                self.count * average(self.dy * self.normalised),
                self.count * average(np.abs(self.dy) * self.normalised_error),
            ),
            "bias": self.bias_gradient,
        }

    def second_order(self, direction: Array) -> dict[str, Expected]:
        """The gradients of sum(direction * dx) in the input, the weight and dy."""
        (slope, bend), h, dy, v = self._curve, self.normalised, self.dy, self.rows(direction)
        covariance = average(v * dy) - average(v) * average(dy)
        p, q = average(v * h), average(dy * h)
        dx = h * (bend * p * q - slope * covariance)
        dx -= slope * (q * (v - average(v)) + p * (dy - average(dy)))
        # The same terms by size. None has more than five factors that carry an error.
        error = 5 * (self.inverse_error + self.inverse * self.mean_error)
        h_size, dy_size, v_size = np.abs(h) + 1, np.abs(dy), np.abs(v)
        covariance_size = average(v_size * dy_size) + average(v_size) * average(dy_size)
        p_size, q_size = average(v_size * h_size), average(dy_size * h_size)
        dx_size = h_size * (bend * p_size * q_size + slope * covariance_size)
        dx_size += slope * (
            q_size * (v_size + average(v_size)) + p_size * (dy_size + average(dy_size))
        )
        scale, total = self.weight * self.inverse**2, self.count * self.inverse
        return {
            "input": self.per_element(scale * dx, error * np.abs(scale) * dx_size),
            "weight": self.per_channel(
                total * (covariance - slope * p * q),
                error * total * (covariance_size + slope * p_size * q_size),
            ),
            "upstream": self._through_statistics(v),
        }


def step(
    x: Array, dy: Array, state: State, formula: Formula, arithmetic: Arithmetic, training: bool
) -> Step:
    return (TrainingStep if training else EvalStep)(x, dy, state, formula, arithmetic)
