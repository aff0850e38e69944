"""A batch that is normalised in parts."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, reduce

import numpy as np

from verification.reference.oracle.arithmetic import Arithmetic, Expected
from verification.reference.oracle.step import State, Step
from verification.reference.precision import Array
from verification.reference.variants import Ghosts


class GhostStep(Step):
    def __init__(
        self, step_on: Callable[[Array], Step], batch: int, ghosts: Ghosts, arithmetic: Arithmetic
    ):
        """`step_on` gives the step for some of the samples."""
        self.step_on, self.batch, self.update = step_on, batch, ghosts.update
        self.parts, self.arithmetic = ghosts.parts(batch), arithmetic
        self.steps = [step_on(part) for part in self.parts]
        self.state = self.steps[0].state

    def _joined(self, pieces: list[Expected]) -> Expected:
        arrays = (
            [getattr(piece, name) for piece in pieces] for name in ("value", "bound", "terms")
        )
        if pieces[0].value.ndim > 1:
            order = np.argsort(np.concatenate(self.parts))
            value, bound, terms = (np.concatenate(array)[order] for array in arrays)
        else:  # a parameter's gradient, which is added up part by part
            value, bound, terms = (np.sum(array, axis=0) for array in arrays)
            bound += self._adding * np.sum([abs(piece.value) for piece in pieces], axis=0)
        return replace(pieces[0], value=value, bound=bound, terms=terms)

    @property
    def _adding(self) -> float:
        return (len(self.parts) - 1) * self.arithmetic.precision.state.roundoff

    def _each_joined(self, found: list[dict[str, Expected]]) -> dict[str, Expected]:
        return {name: self._joined([part[name] for part in found]) for name in found[0]}

    @cached_property
    def output(self) -> Expected:
        return self._joined([step.output for step in self.steps])

    @cached_property
    def gradients(self) -> dict[str, Expected]:
        return self._each_joined([step.gradients for step in self.steps])

    def second_order(self, direction: Array) -> dict[str, Expected]:
        steps = zip(self.steps, self.parts, strict=True)
        return self._each_joined([step.second_order(direction[part]) for step, part in steps])

    def updated(self, state: State) -> State:
        if self.update == "whole":
            return self.step_on(np.arange(self.batch)).updated(state)
        if self.update == "each":
            return reduce(lambda old, step: step.updated(old), self.steps, state)
        states, changes = [step.updated(state) for step in self.steps], {}
        for role, error in (("running_mean", "mean_error"), ("running_var", "var_error")):
            values, errors = (np.array([getattr(s, n) for s in states]) for n in (role, error))
            changes[role] = values.mean(0)
            changes[error] = (errors + self._adding * abs(values)).mean(0)
        return replace(state, **changes)
