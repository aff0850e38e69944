"""One of the tutorial's statements, measured on one subject and device."""

from dataclasses import dataclass

from msgspec.structs import replace

from verification.engine.task import Task
from verification.harness.example import NOT_MEASURED, Example, Measurement, shown
from verification.harness.statement import Statement
from verification.results.events import Step
from verification.results.records import Outcome, StatementResult
from verification.subjects.discover.discovery import Discovery
from verification.subjects.drive.layer import LayerError


@dataclass(frozen=True)
class StatementTest(Task[StatementResult]):
    statement: Statement

    @property
    def step(self) -> Step:
        return Step(self.loaded.target, self.execution, statement=self.statement.name)

    def planned(self) -> StatementResult:
        return StatementResult(
            id=self.statement.number,
            statement=self.statement.text,
            subject=self.loaded.target,
            outcome=NOT_MEASURED,
            predicted="",
            measured="",
            note="",
            device=self.execution.device,
            status="not_run",
            reason=self.why_not_yet,
            required=self.required,
        )

    def execute(self, discovery: Discovery, planned: StatementResult) -> StatementResult:
        example = Example(discovery)
        outcome, predicted, measured, note = self._measure(example)
        result = replace(
            planned,
            outcome=outcome,
            predicted=shown(predicted),
            measured=shown(measured),
            note=note,
        )
        if (expected := self._expected()) is None:
            return replace(result, status="not_applicable", reason="")
        if outcome == NOT_MEASURED and (expected == NOT_MEASURED or self.statement.optional):
            return replace(result, status="not_applicable", reason=note)
        reason, instead = "", self.statement.instead
        if outcome != expected:
            reason = f"it should be {expected}, and is {outcome}".replace("_", " ")
        elif instead and expected == self.statement.truth and not example.near(instead, measured):
            reason = f"it should give {shown(instead)}"
        status = "violated" if reason else "passed"
        return replace(result, expected=expected, status=status, reason=reason)

    def _expected(self) -> Outcome | None:
        outcomes = self.loaded.subject.outcomes
        if outcomes is None or self.loaded.request.args:  # arguments make it another layer
            return None
        return outcomes.get(self.statement.number, self.statement.truth)  # type: ignore[return-value]

    def _measure(self, example: Example) -> Measurement:
        discovery = example.discovery
        lacking = (discovery.lacks.get(need) for need in self.statement.needs)
        if reason := discovery.no_batch_norm or next(filter(None, lacking), ""):
            return NOT_MEASURED, "", "", reason
        try:
            return self.statement.measure(example)
        except LayerError as error:  # the claims report a broken layer
            return NOT_MEASURED, "", "", str(error)
