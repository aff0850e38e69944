"""Decide whether a layer's failures are stock torch's faults, which it has by calling torch."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from msgspec import structs

from verification.claims import CATALOGUE
from verification.engine import known
from verification.engine.sound_kernel import SoundKernel
from verification.harness.applicability import applicable
from verification.harness.checker import Checker
from verification.harness.claim import CONVENTION, Claim
from verification.harness.score import Failure, Score
from verification.reference.cases import Case
from verification.reference.conventions import CONVENTIONS
from verification.results.execution import Execution
from verification.results.records import CheckResult
from verification.subjects import bundled
from verification.subjects.discover.discovery import Discovery, discover
from verification.subjects.drive.device import Device


def inherited(
    claim: Claim, checker: Checker, result: CheckResult, failures: list[Failure]
) -> dict[str, str]:
    """For each failure that is torch's, what to call that fault."""
    if not failures or claim.level == CONVENTION:  # torch's own convention is no fault
        return {}
    if not _calls_torchs_kernel(claim, checker, failures[0].case):
        return {}
    live = _stock_failures(claim, checker.execution, checker.seed)
    as_torch = structs.replace(result, subject="torch")
    entries = [entry for entry in _stock_entries() if entry.applies(as_torch, torch.__version__)]
    reasons = {}
    for failure in failures:
        if _is_torchs(claim, checker, failure, bool(live)):
            # A wrapper that reshapes first meets a fault on other cases than torch's layer does.
            alike = [failure, *(other for other in live if other.kind == failure.kind), *live]
            listed = next(
                filter(None, (known.covering(entries, f.id, f.kind) for f in alike)), None
            )
            unlisted = f"Stock torch fails this too on {result.device}: {claim.fault}."
            reasons[failure.id] = listed.reason if listed else unlisted
    return reasons


def _is_torchs(claim: Claim, checker: Checker, failure: Failure, stock_fails: bool) -> bool:
    """A right kernel in torch's place cures it; or, where none can be put, torch fails alike."""
    with SoundKernel() as kernel:
        cured = not _rerun(claim, checker, failure.case).failures
    if kernel.has_run and failure.kind != "raised":
        return cured
    if not stock_fails:
        return False
    stock = claim.checker(checker.discovery, checker.execution, checker.seed)
    formula, driver = checker.discovery.formula, _stock(checker.execution.device).probe.driver
    stock.driver = replace(
        driver,
        defaults={"eps": formula.eps, "momentum": formula.momentum},
        roles={role: path for role, path in driver.roles.items() if role in checker.driver.roles},
    )
    theirs = claim.run(stock, [failure.case]).failures.get(failure.id)
    return theirs is not None and _agree(failure, theirs)


def _rerun(claim: Claim, checker: Checker, case: Case) -> Score:
    return claim.run(claim.checker(checker.discovery, checker.execution, checker.seed), [case])


@cache
def _stock_entries() -> list[known.Entry]:
    return known.load(bundled.TORCH_KNOWN, CATALOGUE)


@cache
def _stock(device: str) -> Discovery:
    return discover(bundled.TORCH, CONVENTIONS["torch"], Device(device).type)


@cache
def _stock_failures(claim: Claim, execution: Execution, seed: int) -> list[Failure]:
    """What stock torch shows of this claim, here and now."""
    checker = claim.checker(_stock(execution.device), execution, seed)
    return list(claim.run(checker, applicable(claim, checker)[0]).failures.values())


def _calls_torchs_kernel(claim: Claim, checker: Checker, case: Case) -> bool:
    """A layer that makes torch's mistake in its own code is itself to blame."""
    with torch.autograd.profiler.profile() as profile:
        _rerun(claim, checker, case)
    names = (event.name() for event in profile.kineto_results.events())
    return any(name.startswith("aten::") and "batch_norm" in name for name in names)


def _agree(own: Failure, stock: Failure) -> bool:
    if own.reading is None or stock.reading is None:
        return own.message == stock.message
    ours, theirs = own.reading.values, stock.reading.values
    assert ours is not None and theirs is not None
    both_lost = ~np.isfinite(ours) & ~np.isfinite(theirs)
    return bool(np.all(both_lost | (np.abs(ours - theirs) <= own.bounds)))
