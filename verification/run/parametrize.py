"""Checks as pytest tests, in this suite or in a user's own."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from verification.common.errors import UsageError
from verification.engine.check import Check
from verification.engine.loaded import LoadedSubject
from verification.engine.plan import checks_for
from verification.reference.conventions import CONVENTIONS
from verification.results.events import Step
from verification.results.records import Judged
from verification.results.request import Request, slug
from verification.results.verdicts import fails_gate, is_missing
from verification.subjects import loader


def item_id(step: Step) -> str:
    parts = (step.statement, step.claim, slug(step.target), step.execution)
    return "-".join(str(part) for part in parts if part)


def conclude(result: Judged, strict: bool) -> None:
    """End the running pytest test as the result says."""
    if fails_gate(result, strict) or is_missing(result):
        pytest.fail(result.explanation(), pytrace=False)
    elif result.status in ("not_applicable", "not_run"):
        pytest.skip(result.reason)
    elif result.status not in ("passed", "fixed"):
        pytest.xfail(f"{result.status}: {result.reason}")


def parametrize_with_claims(
    *subjects: Any,
    known: str | Path | None = None,
    convention: str = "torch",
    strict: bool = False,
    seed: int = 0,
) -> pytest.MarkDecorator:
    """Parametrize a test over every check of the subjects; the test calls its `check` argument.

    A subject is a class, a factory, a Subject, or a target as the command takes it.
    """
    if convention not in CONVENTIONS:
        raise UsageError(f"convention must be one of {', '.join(CONVENTIONS)}")
    if not subjects:
        raise UsageError("parametrize_with_claims needs a subject")
    request = Request(
        [], convention=convention, known=str(known) if known else None, strict=strict, seed=seed
    )
    loaded = [_loaded(subject, request) for subject in subjects]
    for subject in loaded:
        _ = subject.known  # a bad file stops collection, instead of failing every test
    checks = checks_for(loaded, request)
    bodies: list[Callable[[], None]] = [partial(_run, check, strict) for check in checks]
    return pytest.mark.parametrize("check", bodies, ids=[item_id(check.step) for check in checks])


def _run(check: Check, strict: bool) -> None:
    conclude(check.run(), strict)


def _loaded(given: Any, request: Request) -> LoadedSubject:
    if isinstance(given, str):
        return LoadedSubject(given, request)
    named = getattr(given, "layer", given)
    target = f"{getattr(named, '__module__', '')}:{getattr(named, '__qualname__', 'subject')}"
    return LoadedSubject(target, request, loader.as_subject(given))
