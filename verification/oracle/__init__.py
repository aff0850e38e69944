"""What BatchNorm should give, in higher precision, with an error bound for every element."""

from verification.oracle.arithmetic import Arithmetic, Expected, exactly
from verification.oracle.step import EvalStep, Formula, State, Step, TrainingStep, step

__all__ = [
    "Arithmetic",
    "EvalStep",
    "Expected",
    "Formula",
    "State",
    "Step",
    "TrainingStep",
    "exactly",
    "step",
]
