"""One claim on one subject, device and dtype: it picks the cases and keeps the score."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from verification import oracle
from verification.cases import Batch, Case, batch_for
from verification.claims.claim import ACCURACY, PLAIN, Claim
from verification.claims.twin import Twin
from verification.oracle import Expected
from verification.precision import ALL, Array, Precision
from verification.subjects import features
from verification.subjects.driver import Driver
from verification.subjects.layer import Layer, LayerError, Reading
from verification.subjects.profile import Profile
from verification.subjects.torch_layer import TorchLayer

LARGE = 100_000  # values; a larger case runs in the subject's first dtype only


@dataclass
class Failure:
    case: Case
    id: str  # the case and the quantity, as known-deviations files list it
    kind: str  # value, not_finite or raised
    aspect: str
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


class Trial:
    def __init__(
        self, claim: Claim, profile: Profile, precision: Precision, device: str, seed: int
    ) -> None:
        self.claim, self.profile, self.precision = claim, profile, precision
        self.device, self.seed = device, seed
        self.driver: Driver = profile.rig.driver
        self.failures: dict[str, Failure] = {}
        self.worst_ratio, self.comparisons = 0.0, 0
        self.skipped: list[str] = []
        self._holds: dict[Claim, bool] = {}

    def has(self, *needed: str) -> bool:
        return not any(feature in self.profile.lacks for feature in needed)

    def differentiable(self, training: bool) -> bool:
        return self.has(features.GRADIENTS) and (training or self.has(features.EVAL_WITH_GRAD))

    def again(self, claim: Claim) -> "Trial":
        """A new trial on the same subject, device, dtype and seed."""
        return Trial(claim, self.profile, self.precision, self.device, self.seed)

    def holds(self, claim: Claim) -> bool:
        """Whether another claim passes, so that this one can steer clear of its fault."""
        if claim not in self._holds:
            other = self.again(claim)
            if self.has(*claim.needs):
                other.run(other.cases()[:2])
            self._holds[claim] = other.comparisons > 0 and not other.failures
        return self._holds[claim]

    def cases(self) -> list[Case]:
        """The claim's cases that this subject can take, smallest first."""
        ranks, _ = self.profile.ranks(self.precision)
        fitted = [
            self._fitted(case, ranks)
            for case in self.claim.cases
            if self.precision.name in case.dtypes
            and (case.rank in ranks or not case.fixed_rank)
            and (case.training or self.has(features.EVAL))
            and ("strided" not in case.traits or self.has(features.TORCH))
            and self.has(*map(features.option, case.off))
        ]
        if self.precision != self.profile.rig.precision:
            turn, thin = ALL.index(self.precision.name), self.claim.thin
            fitted = [
                case
                for number, case in enumerate(fitted)
                if "float32" not in case.dtypes
                or (case.size <= LARGE and (number - turn) % thin == 0)
            ] or fitted[:1]
        return sorted({case.name: case for case in fitted}.values(), key=lambda case: case.size)

    def _fitted(self, case: Case, ranks: list[int]) -> Case:
        case = case.at_rank(min(ranks, key=lambda rank: abs(rank - case.rank)))
        for option in ("eps", "momentum"):
            if getattr(case, option) is not None and not self.tunable(option):
                case = case.but(**{option: None})
        return case

    def tunable(self, option: str) -> bool:
        """An option that the layer ignores is left to the claims about that option."""
        needed = features.option(option) in self.claim.needs
        return self.has(features.option(option)) and (needed or option not in self.profile.ignored)

    def run(self, cases: list[Case]) -> "Trial":
        self.cases_run = cases
        for self.case in cases:
            torch.default_generator.manual_seed(self.seed)
            progress = self.comparisons, len(self.skipped)
            try:
                self.claim.check(self, self.case)
            except LayerError as error:
                self.comparisons += 1
                self.fail(error.doing, "raised", error.aspect, str(error))
            if progress == (self.comparisons, len(self.skipped)):
                raise AssertionError(f"{self.claim.name} compared nothing on {self.case.name}")
        return self

    def skip(self, reason: str) -> None:
        """This case does not apply. If none does, the claim is not applicable."""
        self.skipped.append(reason)

    def batch(self, case: Case, draw: int = 0) -> Batch:
        return batch_for(case.numbers, self.precision, self.seed, draw)

    def arithmetic(self, case: Case) -> oracle.Arithmetic:
        strict = self.claim.level == ACCURACY and not self.claim.lenient
        return oracle.Arithmetic(self.precision, strict, case.data.kind == "summable")

    def formula(self, case: Case) -> oracle.Formula:
        return replace(self.profile.formula, **_settings(case))

    def layer(self, case: Case, **options: Any) -> Layer:
        """A new layer for the case, as its constructor leaves it."""
        options = _settings(case) | dict.fromkeys(case.off, False) | options
        return self.driver.build(case.shape[1], case.rank, self.precision, self.device, **options)

    def twin(self, case: Case, fresh: bool = False, **options: Any) -> Twin:
        """A layer with the case's state (or a new layer's, if `fresh`), beside the oracle's."""
        return Twin(self, case, self.layer(case, **options), fresh)

    def expect(self, reading: Reading, expected: Expected, layer: Layer | None = None) -> None:
        """Every element lies within its bound. With `layer`, a failure gets a script."""
        self.comparisons += 1
        name, actual = reading.name, reading.values
        if actual is None or actual.shape != expected.value.shape:
            found = "is None" if actual is None else f"has shape {actual.shape}"
            self.fail(name, "value", reading.aspect, f"{name} {found}")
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
            reading.aspect,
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
        self, holds: object, quantity: str, message: str, aspect: str = "", **values: Any
    ) -> None:
        """A yes-or-no comparison; `message` says what is wrong if the answer is no."""
        self.comparisons += 1
        if not holds:
            self.fail(quantity, "value", aspect, message, **values)

    def fail(self, quantity: str, kind: str, aspect: str, message: str, **details: Any) -> None:
        name = quantity if self.claim.cases is PLAIN else f"{self.case.name}: {quantity}"
        failure = Failure(self.case, name, kind, aspect, message, **details)
        self.failures.setdefault(name, failure)
        self.worst_ratio = max(self.worst_ratio, failure.ratio)


def _settings(case: Case) -> dict[str, Any]:
    settings = {"eps": case.eps, "momentum": case.momentum}
    return {option: value for option, value in settings.items() if value is not None}
