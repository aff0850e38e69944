"""The conformance suite, as pytest collects it: the tutorial's statements, and the claims."""

from collections.abc import Iterable
from typing import Any

import pytest

from verification.engine.check import Check
from verification.engine.statements import StatementTest
from verification.results.events import Step
from verification.run.handover import Handover
from verification.run.parametrize import item_id
from verification.run.session import Reporting, Session

SESSION = Session(Handover.received())


@pytest.fixture
def report(request: pytest.FixtureRequest, step: Step) -> Reporting:
    return SESSION.begin(request.node, step)


def for_each(name: str, tasks: Iterable[Any]) -> pytest.MarkDecorator:
    return pytest.mark.parametrize(
        ("step", name),
        [
            pytest.param(task.step, task, id=item_id(task.step), marks=_marks(task))
            for task in tasks
            if SESSION.is_to_run(task.step)
        ],
    )


def _quickness(check: Check) -> tuple[bool, int]:
    return not check.claim.sweeps, -(max((c.size for c in check.claim.cases), default=0) // 10**6)


def _marks(task: object) -> list[pytest.MarkDecorator]:
    if isinstance(task, Check) and task.execution.processes > 1:  # one worker starts the group
        return [pytest.mark.xdist_group("processes")]
    return [pytest.mark.core] if isinstance(task, StatementTest) and task.statement.core else []


if SESSION.is_supervised:

    @pytest.mark.parametrize(
        "step", [s for s in SESSION.preparations if SESSION.is_to_run(s)], ids=item_id
    )
    def test_preparation(step: Step, report: Reporting) -> None:
        """Loading, discovering and probing are items of their own, so that a crash is placed."""
        report.prepare()


@pytest.mark.tutorial
@for_each("statement", SESSION.statements)
def test_statement(step: Step, statement: StatementTest, report: Reporting) -> None:
    """It fails if the outcome is not the one expected of this layer."""
    report.run(statement)


# The long ones first, so that the workers end together.
@for_each("check", sorted(SESSION.checks, key=_quickness))
def test_claim(step: Step, check: Check, report: Reporting) -> None:
    report.run(check)
