"""From a trial's failures to a status: violated, known, inherited from torch, fixed or passed."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from verification import known, reproduction
from verification.cases import Case
from verification.claims import CATALOGUE
from verification.claims.claim import PLAIN
from verification.claims.trial import Failure, Trial
from verification.conventions import CONVENTIONS
from verification.subjects import bundled
from verification.subjects.driver import Driver
from verification.subjects.profile import profile_of
from verification.target import Target

INFINITE_RATIO = 1e99  # strict JSON has no infinity


def judge(trial: Trial, target: Target, record: dict[str, Any]) -> dict[str, Any]:
    entries = [entry for entry in target.known if entry.applies(record, torch.__version__)]
    outcome = {"ratio": min(trial.worst_ratio, INFINITE_RATIO), "status": "passed", "reason": ""}
    if not trial.failures:
        names = [case.name for case in trial.cases_run]
        fixed = [entry for entry in entries if trial.claim.cases is PLAIN or entry.concerns(names)]
        return outcome | ({"status": "fixed", "reason": fixed[0].reason} if fixed else {})

    failures = list(trial.failures.values())
    verdicts = {f.id: ("known", entry.reason) for f in failures if (entry := _covering(entries, f))}
    verdicts |= _inherited(trial, record, [f for f in failures if f.id not in verdicts])
    statuses = {f.id: verdicts.get(f.id, ("violated", "")) for f in failures}
    # The worst status decides. Within it, failures stand in order of size.
    smallest = min(
        failures, key=lambda f: ("violated", "inherited", "known").index(statuses[f.id][0])
    )
    status, reason = statuses[smallest.id]
    case = None if trial.claim.cases is PLAIN else smallest.case.name
    return outcome | {
        "status": status,
        "reason": reason,
        "failures": [{"case": f.id, "kind": f.kind, "status": statuses[f.id][0]} for f in failures],
        "traits": sorted(set.intersection(*(f.case.traits for f in failures))),
        "smallest": {
            "case": smallest.case.name,
            "size": smallest.case.size,
            "aspect": smallest.aspect,
            "message": smallest.message,
            **{key: _plain(getattr(smallest, key)) for key in ("expected", "actual", "bound")},
            "script": reproduction.script(trial, smallest, target.typed),
        },
        "rerun": target.request.rerun(
            target.typed, record["claim"], record["device"], record["dtype"], case
        ),
    }


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _covering(entries: list[known.Entry], failure: Failure) -> known.Entry | None:
    return next((entry for entry in entries if entry.covers(failure.id, failure.kind)), None)


@cache
def _stock_entries() -> list[known.Entry]:
    return known.load(bundled.TORCH_KNOWN, CATALOGUE)


@cache
def _stock_driver() -> Driver:
    return profile_of(bundled.TORCH, CONVENTIONS["torch"], "cpu").rig.driver


def _inherited(
    trial: Trial, record: dict[str, Any], failures: list[Failure]
) -> dict[str, tuple[str, str]]:
    """The failures that are listed for stock torch, and on which it gives the same numbers now."""
    as_torch = record | {"subject": "torch"}
    entries = [entry for entry in _stock_entries() if entry.applies(as_torch, torch.__version__)]
    listed = [(f, entry) for f in failures if (entry := _covering(entries, f))]
    if not listed or not _calls_torchs_kernel(trial, listed[0][0].case):
        return {}
    stock, formula = trial.again(trial.claim), trial.profile.formula
    driver = _stock_driver()
    stock.driver = replace(
        driver,
        defaults={"eps": formula.eps, "momentum": formula.momentum},
        roles={role: path for role, path in driver.roles.items() if role in trial.driver.roles},
    )
    stock.run(list(dict.fromkeys(failure.case for failure, _ in listed)))
    shared = {f.id for f, _ in listed if f.id in stock.failures and _agree(f, stock.failures[f.id])}
    return {
        failure.id: ("inherited", entry.reason)
        for failure, entry in listed
        if failure.id in shared or (not entry.repeatable and (shared or stock.failures))
    }


def _calls_torchs_kernel(trial: Trial, case: Case) -> bool:
    """A layer that makes torch's mistake in its own code is itself to blame."""
    with torch.autograd.profiler.profile() as profile:
        trial.again(trial.claim).run([case])
    events = profile.kineto_results.events()
    return any(
        event.name().startswith("aten::") and "batch_norm" in event.name() for event in events
    )


def _agree(own: Failure, stock: Failure) -> bool:
    if own.reading is None or stock.reading is None:
        return own.message == stock.message
    ours, theirs = own.reading.values, stock.reading.values
    assert ours is not None and theirs is not None
    both_lost = ~np.isfinite(ours) & ~np.isfinite(theirs)
    return bool(np.all(both_lost | (np.abs(ours - theirs) <= own.bounds)))
