"""What a claim is handed: a subject in one execution, and the score of its comparisons."""

from dataclasses import replace
from typing import Any

from verification.harness.score import Score
from verification.reference import oracle
from verification.reference.cases import Batch, Case, batch_for
from verification.reference.precision import PRECISIONS
from verification.results.execution import Execution
from verification.subjects.discover import features
from verification.subjects.discover.discovery import Discovery
from verification.subjects.drive.device import Device
from verification.subjects.drive.layer import Layer
from verification.subjects.drive.torch_layer import TorchLayer


class Checker:
    def __init__(
        self, discovery: Discovery, execution: Execution, seed: int, strict: bool, score: Score
    ) -> None:
        self.discovery, self.execution, self.seed = discovery, execution, seed
        self.driver, self.precision = discovery.probe.driver, PRECISIONS[execution.dtype]
        self.device = Device(execution.device).type
        self.strict = strict  # which of the oracle's two bounds applies
        self.score, self.expect, self.require = score, score.expect, score.require

    def has(self, *needed: str) -> bool:
        return not any(feature in self.discovery.lacks for feature in needed)

    def differentiable(self, training: bool) -> bool:
        return self.has(features.GRADIENTS) and (training or self.has(features.EVAL_WITH_GRAD))

    def batch(self, case: Case, draw: int = 0) -> Batch:
        return batch_for(case.numbers, self.precision, self.seed, draw)

    def arithmetic(self, case: Case) -> oracle.Arithmetic:
        return oracle.Arithmetic(self.precision, self.strict, case.data.kind == "summable")

    def formula(self, case: Case) -> oracle.Formula:
        return replace(self.discovery.formula, **_settings(case))

    def layer(self, case: Case, **options: Any) -> Layer:
        """A new layer for the case, as its constructor leaves it."""
        options = _settings(case) | dict.fromkeys(case.off, False) | options
        return self.driver.build(case.shape[1], case.rank, self.precision, self.device, **options)

    def module(self, case: Case) -> Any:
        """The user's own object for the case."""
        layer = self.layer(case)
        assert isinstance(layer, TorchLayer), "the claim must need TORCH"
        return layer.module


def _settings(case: Case) -> dict[str, Any]:
    settings = {"eps": case.eps, "momentum": case.momentum}
    return {option: value for option, value in settings.items() if value is not None}
