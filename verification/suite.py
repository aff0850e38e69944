"""The conformance suite, as pytest collects it.

Each item leaves plain data on its report, from which `verification.plugin` builds the results.
Loading a subject and probing a dtype are items of their own, so that a crash there is placed.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from verification import statements
from verification.checks import Check, checks_for, conclude, cuda_is_spoilt
from verification.claims import CATALOGUE
from verification.environment import describe_environment
from verification.errors import UsageError, describe
from verification.request import Request, slug
from verification.target import Target, controlled, is_available

FROM_COMMAND = Request.from_command()
REQUEST = FROM_COMMAND or Request()
TARGETS = [Target(typed, REQUEST) for typed in REQUEST.targets]
try:
    CHECKS, PROBLEM = checks_for(TARGETS, REQUEST), ""
except UsageError as error:
    CHECKS, PROBLEM = [], str(error)
WHOLE_CATALOGUE = not (REQUEST.claims or REQUEST.levels or REQUEST.cases)

Emit = Callable[..., None]
ITEMS: list[str] = []
_UNSENT_PLAN = [True]


def items(name: str, by_id: dict[str, Any]) -> pytest.MarkDecorator:
    settled = set(REQUEST.settled)
    left = {key: value for key, value in by_id.items() if key not in settled}
    ITEMS.extend(left)
    return pytest.mark.parametrize(name, left.values(), ids=left)


@pytest.fixture
def emit(request: pytest.FixtureRequest) -> Emit:
    def emit(kind: str, data: Any) -> None:
        request.node.user_properties.append((f"bnverify.{kind}", data))

    if _UNSENT_PLAN and _UNSENT_PLAN.pop():  # during setup, so that it survives a crash of the item
        emit("plan", plan())
    return emit


def plan() -> dict[str, Any]:
    return {
        "environment": describe_environment(REQUEST.threads, REQUEST.seed),
        "convention": REQUEST.convention,
        "strict": REQUEST.strict,
        "claims": [claim.describe() for claim in CATALOGUE.values()],
        "items": len(ITEMS),
        "targets": REQUEST.targets,
        "checks": {check.id: check.planned() for check in CHECKS},
    }


@contextmanager
def preparing(emit: Emit) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        emit("usage", str(error))
        pytest.fail(str(error), pytrace=False)
    except SystemExit as error:
        emit("lost", f"it tried to end the process: {describe(error)}")
        pytest.fail(repr(error), pytrace=False)


@items("target", {slug(target.typed): target for target in TARGETS})
def test_subject(target: Target, emit: Emit) -> None:
    with preparing(emit):
        if PROBLEM:
            raise UsageError(PROBLEM)
        emit("subject", target.describe())


@items("probe", {f"{slug(c.target.typed)}/{c.dtype}": (c.target, c.dtype) for c in CHECKS})
def test_dtype(probe: tuple[Target, str], emit: Emit) -> None:
    target, dtype = probe
    with preparing(emit):
        emit("ranks", {"target": target.typed, "dtype": dtype, "ranks": target.ranks(dtype)})


# The command has no use for a thousand skipped items: the plan already has them as not run.
@items("check", {c.id: c for c in CHECKS if not FROM_COMMAND or is_available(c.device)})
def test_claim(check: Check, emit: Emit) -> None:
    with preparing(emit):
        record = check.run()
    if FROM_COMMAND and check.device != "cpu" and cuda_is_spoilt():
        os.abort()  # the command goes on in a new process
    emit("check", record)
    conclude(record, REQUEST.strict)


@items("target", {f"{slug(t.typed)}/statements": t for t in TARGETS if WHOLE_CATALOGUE})
def test_statements(target: Target, emit: Emit) -> None:
    with preparing(emit):
        profile = target.profile
    if profile is None or profile.no_batch_norm:
        pytest.skip("there is no BatchNorm to measure")
    with controlled(REQUEST.threads):
        emit("statements", statements.measure_all(profile))
