"""What one of the tutorial's statements is made of."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

from verification.harness.example import CONFIRMED, Example, Measurement
from verification.results.records import Outcome


@dataclass(frozen=True, eq=False)
class Statement:
    measure: Callable[[Example], Measurement]
    number: int
    truth: Outcome = CONFIRMED  # for a right layer with torch's convention
    instead: tuple[float, ...] = ()  # what that layer gives, where the tutorial's value is wrong
    needs: tuple[str, ...] = ()  # features of the subject
    core: bool = False  # one of those that matter most
    optional: bool = False  # it takes more than the layer, so it may stay unmeasured

    @property
    def name(self) -> str:
        return f"{self.number:02}_{self.measure.__name__}"

    @property
    def text(self) -> str:
        return " ".join((inspect.getdoc(self.measure) or "").split())
