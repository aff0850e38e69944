"""The tutorial's worked example, and the outcomes that a statement can have."""

from typing import Any

import numpy as np

from verification.reference.cases import EXAMPLE
from verification.reference.conventions import INITIAL_STATE
from verification.reference.precision import Array
from verification.results.records import Outcome
from verification.subjects.discover.discovery import Discovery
from verification.subjects.discover.probe import output
from verification.subjects.drive.layer import Layer

CONFIRMED: Outcome = "confirmed"
REFUTED: Outcome = "refuted"
CONDITIONAL: Outcome = "conditional"
NOT_MEASURED: Outcome = "not_measured"
Measurement = tuple[Outcome, Any, Any, str]  # outcome, predicted, measured, note
VALUES = np.arange(1.0, 5.0)


def shown(value: Any) -> str:
    return value if isinstance(value, str) else ", ".join(f"{v:.6g}" for v in np.ravel(value))


def gap(first: Any, second: Any) -> float:
    """The largest difference, to five decimals."""
    return round(float(np.abs(first - second).max()), 5)


class Example:
    """One-channel layers, by default with scale 1, shift 0 and a momentum of 0.1."""

    def __init__(self, discovery: Discovery) -> None:
        self.discovery, self.probe = discovery, discovery.probe
        self.tolerance = max(1e-4, 8 * self.probe.precision.data.roundoff)
        self.rng = np.random.default_rng(0)

    def layer(self, state: dict[str, float] | None = None, **options: Any) -> Layer:
        if "momentum" in self.probe.driver.options:
            options.setdefault("momentum", 0.1)
        layer = self.probe.driver.build(
            1, self.probe.rank, self.probe.precision, self.probe.device, **options
        )
        layer.write(
            {role: np.full(1, value) for role, value in (INITIAL_STATE | (state or {})).items()}
        )
        return layer

    def run(self, layer: Layer, values: Array = VALUES, training: bool = True, **how: Any) -> Array:
        shape = (
            EXAMPLE.at_rank(self.probe.rank).shape
            if len(values) == 4
            else (-1, *[1] * (self.probe.rank - 1))
        )
        return output(
            layer, self.probe.precision.data.round(values).reshape(shape), training, **how
        ).ravel()

    def as_typed(self, momentum: float) -> dict[str, float]:
        """The option that hands the constructor this very number, whatever it means to it."""
        driver = self.probe.driver
        takes_it = "momentum" in driver.options
        return {"momentum": driver.argument("momentum", momentum)} if takes_it else {}

    def trained(self, **options: Any) -> Layer:
        self.run(layer := self.layer(**options))
        return layer

    def read(self, layer: Layer, role: str) -> float:
        return float(layer.values(role)[0])

    def normalised(self, mean: float = 2.5, var: float = 1.25) -> Array:
        return (VALUES - mean) / np.sqrt(var + self.discovery.formula.eps)

    def near(self, first: Any, second: Any) -> bool:
        return bool(np.allclose(first, second, rtol=self.tolerance, atol=self.tolerance))

    def compare(
        self, predicted: Any, measured: Any, note: str = "", otherwise: str = ""
    ) -> Measurement:
        holds = self.near(predicted, measured)
        return (CONFIRMED if holds else REFUTED), predicted, measured, note if holds else otherwise


def graded(in_general: bool, under_the_condition: bool) -> Outcome:
    return REFUTED if not under_the_condition else CONFIRMED if in_general else CONDITIONAL
