"""The comparisons of one check, and those that failed."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from verification.reference.cases import Case
from verification.reference.oracle import Expected
from verification.reference.precision import Array
from verification.subjects.drive.layer import Layer, Reading
from verification.subjects.drive.torch_layer import TorchLayer


@dataclass(frozen=True)
class Failure:
    case: Case
    id: str  # the case and the quantity, as known-deviations files list it
    kind: str  # value, not_finite or raised
    stage: str
    message: str
    ratio: float = np.inf
    expected: Any = None
    actual: Any = None
    bound: float | None = None
    # For a comparison with stock torch, and for a reproduction script:
    index: tuple[int, ...] = ()
    reading: Reading | None = None
    bounds: Array | None = None
    lines: list[Any] = field(default_factory=list)


class Score:
    case: Case  # the one that is running

    def __init__(self, names_cases: bool) -> None:
        self.names_cases = names_cases
        self.failures: dict[str, Failure] = {}
        self.worst_ratio, self.comparisons = 0.0, 0

    def expect(self, reading: Reading, expected: Expected, layer: Layer | None = None) -> None:
        """Every element lies within its bound. With `layer`, a failure gets a script."""
        self.comparisons += 1
        name, actual = reading.name, reading.values
        if actual is None or actual.shape != expected.value.shape:
            found = "is None" if actual is None else f"has shape {actual.shape}"
            self.fail(name, "value", reading.stage, f"{name} {found}")
            return
        ratios = expected.ratios(actual)
        worst = float(ratios.max(initial=0))
        self.worst_ratio = max(self.worst_ratio, worst)
        if worst <= 1:
            return
        index = tuple(map(int, np.unravel_index(ratios.argmax(), ratios.shape)))
        got, right, bound = (float(a[index]) for a in (actual, expected.value, expected.bound))
        self.fail(
            name,
            "value" if np.isfinite(got) else "not_finite",
            reading.stage,
            f"{name}{list(index) or ''} is {got:.8g}, expected {right:.8g} ± {bound:.2g}",
            ratio=worst,
            expected=right,
            actual=got,
            bound=bound,
            index=index,
            reading=reading,
            bounds=expected.bound,
            lines=list(layer.lines or ()) if isinstance(layer, TorchLayer) else [],
        )

    def require(
        self, holds: object, quantity: str, message: str, stage: str = "", **values: Any
    ) -> None:
        """A yes-or-no comparison; `message` says what is wrong if the answer is no."""
        self.comparisons += 1
        if not holds:
            self.fail(quantity, "value", stage, message, **values)

    def fail(self, quantity: str, kind: str, stage: str, message: str, **details: Any) -> None:
        name = f"{self.case.name}: {quantity}" if self.names_cases else quantity
        failure = Failure(self.case, name, kind, stage, message, **details)
        self.failures.setdefault(name, failure)
        self.worst_ratio = max(self.worst_ratio, failure.ratio)
