"""Decide whether a layer's failures are stock torch's faults, which it has by calling torch."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from msgspec import structs

from verification.claims import CATALOGUE
from verification.engine import known
from verification.harness.checker import Checker
from verification.harness.claim import Claim
from verification.harness.score import Failure
from verification.reference.conventions import CONVENTIONS
from verification.results.records import CheckResult
from verification.subjects import bundled
from verification.subjects.discover.discovery import discover
from verification.subjects.drive.driver import Driver


def inherited(
    claim: Claim, checker: Checker, result: CheckResult, failures: list[Failure]
) -> dict[str, str]:
    """The reason in torch's own file, for each failure that is torch's."""
    as_torch = structs.replace(result, subject="torch")
    entries = [entry for entry in _stock_entries() if entry.applies(as_torch, torch.__version__)]
    if not entries or not failures or not _calls_torchs_kernel(claim, checker, failures[0]):
        return {}
    reasons = _shared_with_stock(claim, checker, entries, failures)
    # A wrapper that reshapes first meets torch's faults on other cases than torch's layer does.
    if rest := [failure for failure in failures if failure.id not in reasons]:
        with SoundKernel():
            cured = claim.run(_again(claim, checker), _cases(rest))
        still_failing = {failure.case for failure in cured.failures.values()}
        reasons |= {f.id: entries[0].reason for f in rest if f.case not in still_failing}
    return reasons


def _again(claim: Claim, checker: Checker) -> Checker:
    return claim.checker(checker.discovery, checker.execution, checker.seed)


@cache
def _stock_entries() -> list[known.Entry]:
    return known.load(bundled.TORCH_KNOWN, CATALOGUE)


@cache
def _stock_driver() -> Driver:
    return discover(bundled.TORCH, CONVENTIONS["torch"], "cpu").probe.driver


def _cases(failures: list[Failure]) -> list[Any]:
    return list(dict.fromkeys(failure.case for failure in failures))


def _calls_torchs_kernel(claim: Claim, checker: Checker, failure: Failure) -> bool:
    """A layer that makes torch's mistake in its own code is itself to blame."""
    with torch.autograd.profiler.profile() as profile:
        claim.run(_again(claim, checker), [failure.case])
    names = (event.name() for event in profile.kineto_results.events())
    return any(name.startswith("aten::") and "batch_norm" in name for name in names)


def _shared_with_stock(
    claim: Claim, checker: Checker, entries: list[known.Entry], failures: list[Failure]
) -> dict[str, str]:
    """The listed failures on which torch's layer, run now, gives the same numbers."""
    listed = [(f, entry) for f in failures if (entry := known.covering(entries, f.id, f.kind))]
    stock, formula, driver = _again(claim, checker), checker.discovery.formula, _stock_driver()
    stock.driver = replace(
        driver,
        defaults={"eps": formula.eps, "momentum": formula.momentum},
        roles={role: path for role, path in driver.roles.items() if role in checker.driver.roles},
    )
    theirs = claim.run(stock, _cases([failure for failure, _ in listed])).failures
    return {
        failure.id: entry.reason
        for failure, entry in listed
        if not entry.repeatable or (failure.id in theirs and _agree(failure, theirs[failure.id]))
    }


def _agree(own: Failure, stock: Failure) -> bool:
    if own.reading is None or stock.reading is None:
        return own.message == stock.message
    ours, theirs = own.reading.values, stock.reading.values
    assert ours is not None and theirs is not None
    both_lost = ~np.isfinite(ours) & ~np.isfinite(theirs)
    return bool(np.all(both_lost | (np.abs(ours - theirs) <= own.bounds)))


class SoundKernel(torch.overrides.TorchFunctionMode):
    """Inside it, `F.batch_norm` is the plain formula in float64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replaced = _batch_norm if func is torch.nn.functional.batch_norm else func
        return replaced(*args, **(kwargs or {}))


def _batch_norm(
    input: torch.Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    x = input.double().movedim(1, -1)
    if training:
        var, mean = torch.var_mean(x.flatten(0, -2), 0, correction=0)
        count = x.numel() // len(mean)
        for running, batch in ((running_mean, mean), (running_var, var * count / (count - 1))):
            if running is not None:
                running.copy_(running.double().lerp(batch.detach(), momentum))
    else:
        mean, var = (t.to(torch.float64, copy=True) for t in (running_mean, running_var))
    y = (x - mean) / torch.sqrt(var + eps) * (1 if weight is None else weight)
    return (y + (0 if bias is None else bias)).movedim(-1, 1).to(input.dtype)
