"""The suite's side of a run: its plan, and the events that each item leaves on its report."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import pytest

from verification.claims import CATALOGUE
from verification.common.errors import UsageError, describe
from verification.common.grouping import distinct
from verification.engine.environment import describe_environment
from verification.engine.loaded import LoadedSubject
from verification.engine.plan import checks_for, statements_for
from verification.engine.task import Task
from verification.results import events
from verification.results.events import Event, Step
from verification.results.execution import Execution
from verification.results.records import Results, Scope, SubjectResult
from verification.results.request import Request
from verification.run.handover import HEARTBEAT, Handover
from verification.run.importing import importing
from verification.run.parametrize import conclude
from verification.run.relay import attach
from verification.subjects.drive.device import Device


class Session:
    def __init__(self, handover: Handover | None) -> None:
        self.is_supervised = handover is not None
        self.handover = handover = handover or Handover(Request())
        self.request = request = handover.request
        heartbeat = Path(handover.folder, HEARTBEAT) if handover.folder else os.devnull
        self._heartbeat = os.open(heartbeat, os.O_WRONLY)
        self.subjects = {
            target: LoadedSubject(
                target,
                request,
                fatal=handover.fatal(target),
                on_case=self._beat,
                importing=partial(self._importing, target),
            )
            for target in request.targets
        }
        subjects, self.problem = list(self.subjects.values()), ""
        try:
            self.checks = checks_for(subjects, request)
            self.statements = statements_for(subjects, request)
        except UsageError as error:  # the first item reports it
            self.checks, self.statements, self.problem = [], [], str(error)
        self.tasks: list[Task[Any]] = [*self.statements, *self.checks]
        self.described: set[Step] = set()
        self.has_begun = False

    def _importing(self, target: str) -> AbstractContextManager[None]:
        return (
            importing(Path(self.handover.folder), target) if self.is_supervised else nullcontext()
        )

    def _beat(self, case: str) -> None:
        """A check is no hang while its cases keep coming, and a crash is told with its case."""
        os.lseek(self._heartbeat, 0, os.SEEK_SET)
        os.write(self._heartbeat, f"{case}\n".encode())

    @property
    def preparations(self) -> list[Step]:
        steps = [Step(target) for target in self.subjects]
        steps += [Step(t.loaded.target, Execution(t.execution.device)) for t in self.tasks]
        steps += [Step(task.loaded.target, task.execution.plain) for task in self.tasks]
        return distinct(steps)

    def is_to_run(self, step: Step) -> bool:
        mine = step.target in (self.handover.targets or self.subjects)
        return mine and self._is_an_item(step) and step not in self.handover.settled

    def _is_an_item(self, step: Step) -> bool:
        """The command has no use for a thousand skipped items: its plan has them as not run."""
        return not (
            self.is_supervised and step.execution and not Device(step.execution.device).is_here
        )

    def begin(self, item: pytest.Item, step: Step) -> "Reporting":
        if not self.has_begun:  # during setup, so that the plan survives a crash of the item
            self.has_begun = True
            attach(item, "setup", self._plan(item))
        self._beat("")
        attach(item, "setup", events.Started(step))
        return Reporting(self, item, step)

    def _plan(self, first: pytest.Item) -> events.Planned:
        items: list[Any] = [item for item in first.session.items if item.path == first.path]
        steps = [item.callspec.params["step"] for item in items]
        steps = [step for step in steps if isinstance(step, Step)]  # not pytest's "no parameters"
        if self.is_supervised:  # later processes run the other targets
            steps = [*self.preparations, *(task.step for task in self.tasks)]
            steps = list(filter(self._is_an_item, steps))
        selected, request = set(steps), self.request
        tasks = [task for task in self.tasks if self.is_supervised or task.step in selected]
        targets = self.subjects if self.is_supervised else {step.target for step in steps}
        scope = Scope.of(
            request,
            selection=f"{len(tasks)} of {len(self.tasks)}" * (len(tasks) < len(self.tasks)),
            absent=distinct(task.device.name for task in tasks if not task.device.is_here),
        )
        results = Results(
            environment=describe_environment(request.threads, request.seed),
            convention=request.convention,
            strict=request.strict,
            scope=scope,
            subjects=[SubjectResult(t, t) for t in self.subjects if t in targets],
            claims=[claim.describe() for claim in CATALOGUE.values()],
        )
        return events.Planned(
            results, [events.result_of(t.step, t.planned()) for t in tasks], steps
        )


@dataclass(frozen=True)
class Reporting:
    """Runs one item's work, and leaves its events."""

    session: Session
    item: pytest.Item
    step: Step

    def emit(self, event: Event) -> None:
        attach(self.item, "call", event)

    def prepare(self) -> None:
        session, execution = self.session, self.step.execution
        step = Step(self.step.target, execution and execution.plain)
        if step in session.described:
            return
        try:
            if session.problem:
                raise UsageError(session.problem)
            subject = session.subjects[step.target].describe(step.execution)
        except SystemExit as error:
            self._give_up(events.Lost(self.step, f"it tried to end the process: {describe(error)}"))
        except Exception as error:
            self._stop_if_the_device_broke()
            if not isinstance(error, UsageError):
                raise
            self._give_up(events.Refused(str(error)))
        self._stop_if_the_device_broke()
        self.emit(events.Described(subject))
        session.described.add(step)

    def run(self, task: Task[Any]) -> None:
        self.prepare()
        result = task.run()
        self.emit(events.result_of(self.step, result))
        if result.status == "crashed":  # the command goes on in a new process
            self.emit(events.Lost(self.step, result.reason))
        conclude(result, self.session.request.strict)

    def _stop_if_the_device_broke(self) -> None:
        device = Device(self.step.execution.device if self.step.execution else "cpu")
        if device.is_here and (error_text := device.breakdown()):
            self._give_up(events.Lost(self.step, f"it broke the device: {error_text}"))

    def _give_up(self, event: events.Lost | events.Refused) -> NoReturn:
        self.emit(event)
        pytest.fail(event.reason, pytrace=False)
