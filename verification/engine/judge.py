"""From what a search found to the result of its check."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from verification.common.grouping import distinct
from verification.engine import listed_cases, reproduction
from verification.engine.lab import Lab
from verification.engine.loaded import LoadedSubject
from verification.engine.search import Lead, Search
from verification.harness.claim import CONVENTION, PLAIN, Claim
from verification.reference.cases import Case
from verification.reference.sweep.factors import Scenario
from verification.reference.sweep.names import case_named
from verification.reference.sweep.triggers import Condition, in_order
from verification.results.execution import Execution
from verification.results.findings import SWEEP
from verification.results.records import (
    INFINITE,
    STATUSES,
    CheckResult,
    FailedComparison,
    Fault,
    Scalar,
    SmallestFailure,
)

MOST_FAILURES = 200  # listed one by one in a result


def judge(
    search: Search, cases: Sequence[Case], loaded: LoadedSubject, result: CheckResult
) -> CheckResult:
    claim, lab, leads = search.claim, search.lab, search.leads
    result = replace(result, ratio=min(search.worst_ratio, INFINITE), status="passed", reason="")
    for lead in leads:
        if lead.example.claim and not lead.entry:
            lead.trigger = _observed_trigger(lead, claim, cases, lab)
        _settle_status(lead, claim, lab, loaded)
    leads.sort(key=lambda lead: STATUSES.index(lead.status))
    if leads:
        result = _with_faults(result, leads, claim, lab, loaded)
    if result.status in ("passed", "known") and not loaded.request.cases:
        under = result.execution.transformation
        stale = [e for e in lab.entries if e.found_by == (claim.name, result.dtype, under)]
        stale = [entry for entry in stale if all(lead.entry is not entry for lead in leads)]
        if stale := stale + (
            [] if leads or under else listed_cases.expecting(lab, claim, result.dtype, cases)
        ):
            return replace(result, status="fixed", reason=stale[0].reason)
    return result


def _observed_trigger(lead: Lead, claim: Claim, cases: Sequence[Case], lab: Lab) -> list[str]:
    """For a fault that takes a claim's own steps: what sets its failing cases apart."""
    failing = [symptom.scenario for symptom in lead.symptoms]
    everywhere = [Scenario(case, failing[0].dtype).facts for case in cases]
    conditions = [Condition("under", "=", (under,)) for under in [failing[0].case.under] if under]
    for name in () if claim.random else ("way", "mode", "affine", "track_running_stats", "case"):
        levels = distinct(scenario.facts.level(name) for scenario in failing)
        found = Condition(name, "=", tuple(levels))
        if not all(map(found.holds, everywhere)):
            conditions.append(found)
    if lead.example.scenario.dtype != lab.dtypes[0] and claim.dtypes[1:]:
        conditions.append(Condition("dtype", "=", (lead.example.scenario.dtype,)))
    return in_order(conditions)


def _settle_status(lead: Lead, claim: Claim, lab: Lab, loaded: LoadedSubject) -> None:
    is_plain = not lead.example.scenario.case.under
    if lead.status != "known" and is_plain and (entry := listed_cases.covering(lab, claim, lead)):
        lead.status, lead.reason = "known", entry.reason
    elif lead.status == "inherited" and loaded.subject.reviewed is None:
        culprit = "kernel" if is_plain else "layer"
        lead.reason = lead.reason or f"torch's own {culprit} is wrong here, on {lab.device}."
    elif lead.status != "known":
        excusable = claim.level != CONVENTION and not claim.statements
        lead.status, lead.reason = "violated", ""
        if excusable and not loaded.has_baseline(lab.device):
            lead.status = "unreviewed"
            lead.reason = f"Nobody has recorded how it does on {lab.device} with this torch."


def _with_faults(
    result: CheckResult, leads: list[Lead], claim: Claim, lab: Lab, loaded: LoadedSubject
) -> CheckResult:
    faults = [_fault(lead, claim, lab, loaded) for lead in leads]
    worst, example = faults[0], leads[0].example
    failures = [
        FailedComparison(source.id, source.failure.kind, lead.status)
        for lead in leads
        for source in lead.sources
    ]
    smallest = SmallestFailure(
        case=worst.case,
        size=example.scenario.case.size,
        stage=worst.stage,
        message=worst.message,
        expected=_plain(example.failure.expected),
        actual=_plain(example.failure.actual),
        bound=_plain(example.failure.bound),
        script=worst.script,
    )
    return replace(
        result,
        status=worst.status,
        reason=worst.reason,
        failures=failures[:MOST_FAILURES],
        traits=worst.trigger,
        smallest=smallest,
        rerun=worst.rerun,
        faults=faults,
    )


def _fault(lead: Lead, claim: Claim, lab: Lab, loaded: LoadedSubject) -> Fault:
    example, scenario = lead.example, lead.example.scenario
    where: tuple[str, Scenario, str | None]
    named = case_named(scenario.case.name)
    if (
        not example.claim
        and named
        and named.name == scenario.case.name
        and scenario.case.data.kind == "tame"
    ):
        where = SWEEP, scenario, scenario.case.name
    else:  # the case has data or steps that only its own claim can give it
        source = lead.sources[0].scenario
        is_only = claim.cases is PLAIN and not source.case.under
        where = claim.name, source, None if is_only else source.case.name
    under, processes = where[1].case.under, where[1].case.processes
    execution = Execution(lab.device, where[1].dtype, under * (processes == 1), processes)
    sizes = [size for s in (example, *lead.symptoms) if (size := s.steady_size) is not None]
    return Fault(
        status=lead.status,
        reason=lead.reason,
        level=example.level,
        wrong=distinct(symptom.wrong for symptom in (example, *lead.symptoms)),
        trigger=lead.trigger,
        size=min(max(sizes), INFINITE) if sizes else None,
        reach=None if lead.reach is None else min(lead.reach, INFINITE),
        own_steps=example.claim is not None,
        count=len(lead.sources),
        kind=example.failure.kind,
        stage=example.failure.stage,
        origin=example.failure.origin,
        case=scenario.case.name,
        facts=scenario.facts,
        message=example.failure.message,
        rerun=loaded.request.rerun(loaded.target, where[0], execution, where[2]),
        script=reproduction.script(lab, example, loaded.target),
    )


def _plain(value: Scalar) -> Scalar:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    return value
