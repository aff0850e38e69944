"""The conformance suite, as pytest collects it.

Each item leaves events on its report, from which the results are built. Loading a subject and
probing a dtype are items of their own, so that a crash there is placed.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pytest

from verification.claims import CATALOGUE
from verification.common.errors import UsageError, describe
from verification.engine import statements
from verification.engine.check import Check, cuda_is_spoilt
from verification.engine.environment import describe_environment
from verification.engine.loaded import LoadedSubject, controlled, is_available
from verification.engine.plan import checks_for
from verification.results import events
from verification.results.events import Event, Step
from verification.results.records import Results, SubjectResult
from verification.results.request import Request
from verification.run.handover import Handover
from verification.run.parametrize import conclude, item_id
from verification.run.relay import attach

FROM_COMMAND = Handover.received()
REQUEST = FROM_COMMAND.request if FROM_COMMAND else Request()
SUBJECTS = {target: LoadedSubject(target, REQUEST) for target in REQUEST.targets}
try:
    CHECKS, PROBLEM = checks_for(list(SUBJECTS.values()), REQUEST), ""
except UsageError as error:
    CHECKS, PROBLEM = [], str(error)
WHOLE_CATALOGUE = not (REQUEST.claims or REQUEST.levels or REQUEST.cases)

Emit = Callable[[Event], None]
ITEMS: list[Step] = []
PLAN_IS_SENT = pytest.StashKey[bool]()


def items(name: str, by_step: dict[Step, Any]) -> pytest.MarkDecorator:
    settled = FROM_COMMAND.settled if FROM_COMMAND else frozenset()
    left = {step: value for step, value in by_step.items() if step not in settled}
    ITEMS.extend(left)
    return pytest.mark.parametrize(("step", name), left.items(), ids=map(item_id, left))


@pytest.fixture
def emit(request: pytest.FixtureRequest, step: Step) -> Emit:
    if PLAN_IS_SENT not in request.session.stash:
        request.session.stash[PLAN_IS_SENT] = True
        attach(request.node, "setup", plan())  # during setup, so that it survives a crash
    attach(request.node, "setup", events.Started(step))
    return partial(attach, request.node, "call")


def plan() -> events.Planned:
    results = Results(
        environment=describe_environment(REQUEST.threads, REQUEST.seed),
        convention=REQUEST.convention,
        strict=REQUEST.strict,
        subjects=[SubjectResult(target, target) for target in SUBJECTS],
        claims=[claim.describe() for claim in CATALOGUE.values()],
    )
    return events.Planned(results, [(check.step, check.planned()) for check in CHECKS], ITEMS)


@contextmanager
def preparing(step: Step, emit: Emit) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        emit(events.Refused(str(error)))
        pytest.fail(str(error), pytrace=False)
    except SystemExit as error:
        emit(events.Lost(step, f"it tried to end the process: {describe(error)}"))
        pytest.fail(repr(error), pytrace=False)


@items("loaded", {Step(target): loaded for target, loaded in SUBJECTS.items()})
def test_subject(step: Step, loaded: LoadedSubject, emit: Emit) -> None:
    with preparing(step, emit):
        if PROBLEM:
            raise UsageError(PROBLEM)
        emit(events.Described(loaded.describe()))


@items(
    "check",
    {Step(c.loaded.target, c.execution): c for c in CHECKS if is_available(c.execution.device)},
)
def test_dtype(step: Step, check: Check, emit: Emit) -> None:
    with preparing(step, emit):
        emit(events.Described(check.loaded.describe(check.execution.dtype)))


# The command has no use for a thousand skipped items: the plan already has them as not run.
@items("check", {c.step: c for c in CHECKS if not FROM_COMMAND or is_available(c.execution.device)})
def test_claim(step: Step, check: Check, emit: Emit) -> None:
    with preparing(step, emit):
        result = check.run()
    if FROM_COMMAND and check.execution.device != "cpu" and cuda_is_spoilt():
        os.abort()  # the command goes on in a new process
    emit(events.Checked(step, result))
    conclude(result, REQUEST.strict)


@items("loaded", {Step(t, claim="statements"): s for t, s in SUBJECTS.items() if WHOLE_CATALOGUE})
def test_statements(step: Step, loaded: LoadedSubject, emit: Emit) -> None:
    with preparing(step, emit):
        discovery = loaded.discovery
    if discovery is None or discovery.no_batch_norm:
        pytest.skip("there is no BatchNorm to measure")
    with controlled(REQUEST.threads):
        emit(events.Measured(statements.measure_all(discovery)))
