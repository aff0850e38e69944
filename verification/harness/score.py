"""The comparisons of one case, and those that failed."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from verification.reference.cases import Case
from verification.reference.oracle import Expected
from verification.reference.precision import Array
from verification.reference.stages import NUMBERS, SAVED
from verification.subjects.drive.layer import Layer, LayerError, Reading
from verification.subjects.drive.torch_layer import TorchLayer


@dataclass(frozen=True)
class Failure:
    quantity: str
    kind: str  # value, not_finite or raised
    stage: str
    message: str
    ratio: float = np.inf  # of the error to its bound
    size: float | None = None  # of the error, relative to the values
    expected: Any = None
    actual: Any = None
    bound: float | None = None
    exception: str = ""  # its type
    origin: str = ""  # the line of the user's code that it came from
    calls: int = 0  # how many the case had made by then
    # For a comparison with stock torch, and for a reproduction script:
    index: tuple[int, ...] = ()
    reading: Reading | None = None
    bounds: Array | None = None
    lines: list[Any] = field(default_factory=list)

    @property
    def wrong(self) -> str:
        """What went wrong, as findings and known-deviations files name it."""
        return f"{self.quantity} raises {self.exception}" if self.exception else self.quantity


class Score:
    def __init__(self) -> None:
        self.failures: dict[str, Failure] = {}  # the first of each quantity
        self.compared: set[str] = set()
        self.worst_ratio = 0.0
        self.refusal = ""  # why a transformation would not take the layer
        self.remark = ""  # what a claim has found out, beyond whether it holds
        self.calls: list[Case] = []  # each forward call, as a case of its own

    def expect(self, reading: Reading, expected: Expected, layer: Layer | None = None) -> None:
        """Every element lies within its bound. With `layer`, a failure gets a script."""
        name, actual = reading.name, reading.values
        self.compared.add(name)
        if actual is None or actual.shape != expected.value.shape:
            found = "is None" if actual is None else f"has shape {actual.shape}"
            self.fail(name, "value", reading.stage, f"{name} {found}", size=1.0)
            return
        ratios = expected.ratios(actual)
        worst = float(ratios.max(initial=0))
        self.worst_ratio = max(self.worst_ratio, worst)
        if worst <= 1 or name in self.failures:
            return
        index = tuple(map(int, np.unravel_index(ratios.argmax(), ratios.shape)))
        got, right, bound = (float(a[index]) for a in (actual, expected.value, expected.bound))
        self.fail(
            name,
            "value" if np.isfinite(got) else "not_finite",
            reading.stage,
            "{}{} is {}, expected {} ± {:.2g}".format(
                name, list(index) or "", *_apart(got, right), bound
            ),
            ratio=worst,
            size=expected.relative_error(actual, ratios > 1) if name in NUMBERS + SAVED else None,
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
        self.compared.add(quantity)
        if not holds:
            self.fail(quantity, "value", stage, message, **values)

    def raised(self, error: LayerError) -> None:
        self.compared.add(error.doing)
        details = {"exception": error.exception, "origin": error.origin}
        self.fail(error.doing, "raised", error.stage, str(error), **details)

    def fail(self, quantity: str, kind: str, stage: str, message: str, **details: Any) -> None:
        failure = Failure(quantity, kind, stage, message, calls=len(self.calls), **details)
        self.failures.setdefault(quantity, failure)
        self.worst_ratio = max(self.worst_ratio, failure.ratio)


def _apart(first: float, second: float) -> tuple[str, str]:
    """With enough digits that they look different."""
    digits = next((n for n in range(6, 17) if f"{first:.{n - 2}g}" != f"{second:.{n - 2}g}"), 17)
    return f"{first:.{digits}g}", f"{second:.{digits}g}"
