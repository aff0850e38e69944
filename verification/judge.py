"""From a trial's failures to a status: violated, known, inherited from torch, fixed or passed."""

import math
from typing import Any

import torch

from verification import known, reproduction
from verification.claims.claim import PLAIN
from verification.claims.trial import Trial
from verification.inheritance import inherited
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
    statuses = dict.fromkeys(trial.failures, ("violated", ""))
    for failure in failures:
        if entry := known.covering(entries, failure.id, failure.kind):
            statuses[failure.id] = "known", entry.reason
    unlisted = [failure for failure in failures if statuses[failure.id][0] == "violated"]
    statuses |= {key: ("inherited", why) for key, why in inherited(trial, record, unlisted).items()}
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
