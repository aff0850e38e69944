"""What BatchNorm should give, in higher precision, with an error bound for every element."""

from verification.reference.oracle.arithmetic import Arithmetic, Expected, exactly
from verification.reference.oracle.evaluation import EvalStep
from verification.reference.oracle.step import Formula, State, Step
from verification.reference.oracle.training import TrainingStep
from verification.reference.precision import Array

__all__ = [
    "Arithmetic",
    "EvalStep",
    "Expected",
    "Formula",
    "State",
    "Step",
    "TrainingStep",
    "call",
    "exactly",
]


def call(
    x: Array, dy: Array, state: State, formula: Formula, arithmetic: Arithmetic, training: bool
) -> Step:
    return (TrainingStep if training else EvalStep)(x, dy, state, formula, arithmetic)
