"""Build a run's results from its events."""

from msgspec.structs import replace

from verification.results import events
from verification.results.events import Event, Lost, Planned, Step
from verification.results.merge import merged_subject
from verification.results.records import CheckResult, Results, StatementResult, SubjectResult
from verification.results.verdicts import concluded


class Recorder:
    def __init__(self) -> None:
        self.plan: Planned | None = None
        self.subjects: dict[str, SubjectResult] = {}  # by target
        self.checks: dict[Step, CheckResult] = {}
        self.statements: list[StatementResult] = []
        self.pending: set[Step] = set()
        self.settled: set[Step] = set()  # these need not run again
        self.usage_error = ""

    def add(self, event: Event) -> None:
        match event:
            case Planned() if not self.plan:
                self.plan, self.checks, self.pending = event, dict(event.checks), set(event.items)
                self.subjects = {subject.target: subject for subject in event.results.subjects}
            case events.Described(subject):
                self._describe(subject)
            case events.Checked(step, result):
                self.checks[step] = result
            case events.Measured(results):
                self.statements += results
            case events.Refused(message):
                self.usage_error = self.usage_error or message
            case events.Ended(step):
                self._settle(step)
            case Lost():
                self._lose(event)

    def _describe(self, subject: SubjectResult) -> None:
        self.subjects[subject.target] = merged_subject([subject, self.subjects[subject.target]])
        if [other.name for other in self.subjects.values()].count(subject.name) > 1:
            self.usage_error = f"two subjects are named {subject.name}"

    def _settle(self, step: Step) -> None:
        self.pending.discard(step)
        self.settled.add(step)

    def _lose(self, lost: Lost) -> None:
        for step in list(filter(lost.step.includes, self.pending)):
            self._settle(step)
            if (check := self.checks.get(step)) and check.status == "not_run" and check.required:
                self.checks[step] = replace(check, status=lost.status, reason=lost.reason)

    def progress(self) -> tuple[int, int]:
        return len(self.settled), len(self.settled) + len(self.pending)

    def results(self, unfinished: str | None = None) -> Results:
        found = self.plan.results if self.plan else Results()
        if self.usage_error:
            return replace(found, unfinished=self.usage_error, subjects=[])
        order = [subject.name for subject in self.subjects.values()]
        found = replace(
            found,
            unfinished=unfinished,
            subjects=list(self.subjects.values()),
            checks=[
                replace(check, subject=self.subjects[step.target].name)
                for step, check in self.checks.items()
            ],
            statements=sorted(self.statements, key=lambda s: (s.id, order.index(s.subject))),
        )
        return concluded(found)
