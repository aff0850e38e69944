"""Recalibrate: give each layer the statistics that its input really has in eval."""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from verification.auditing import effects
from verification.auditing.causes import CAUSES
from verification.auditing.passes import Passes, Statistics, holding
from verification.auditing.run import Auditor
from verification.auditing.sites import Site
from verification.common.errors import UsageError
from verification.reference.precision import Array
from verification.results.audits import Audit, Repair

MOST_PASSES = 12


def exact_statistics(passes: Passes, calls: Mapping[Site, int]) -> Statistics:
    """A layer's input depends on the statistics before it, so they are settled in order.

    A deep model is settled a few layers a pass, with batch statistics among those few.
    """
    sites = list(calls)
    settled: dict[Site, tuple[Array, Array]] = {}
    size = max(-(-len(sites) // MOST_PASSES), 1)
    for block in (sites[start : start + size] for start in range(0, len(sites), size)):
        with holding(settled):
            view = passes.view("recalibrating", block, until={site: calls[site] for site in block})
        settled |= {site: view.statistics(site) for site in block if view.calls(site)}
    if lost := [site.name for site, found in settled.items() if not np.isfinite(found).all()]:
        raise UsageError(f"cannot recalibrate: the input of {lost[0]} is NaN or infinite")
    return settled


def repaired(auditor: Auditor, before: Audit) -> tuple[Audit, Audit, Statistics]:
    """The audit with its repair, an audit of the repaired model, and the statistics for it."""
    assert auditor.data is not None
    faulty = {name for f in before.findings if f.severity == "fault" for name in f.layers}
    calls = {
        site: count
        for site, count in auditor.survey.calls.items()
        if site.has_statistics and (site.name in faulty or not site.formula.variant.frozen)
    }
    if not calls:
        raise UsageError("cannot recalibrate: the data reaches no layer with running statistics")
    passes = Passes(auditor.model, auditor.data, auditor.survey.restless)
    statistics = exact_statistics(passes, calls)
    effect = effects.of_statistics(passes, auditor.predictions, statistics)
    with holding(statistics):
        after = Auditor(auditor.model, auditor.data).audit()
    left = [f.cause for f in after.findings if f.severity == "fault"]
    repair = Repair(
        layers=len(statistics),
        effect=str(effect),
        accuracy_before=effect.accuracy("before"),
        accuracy_after=effect.accuracy("after"),
        cannot_help=[cause for cause in left if not CAUSES[cause].is_repaired],
    )
    return replace(before, repair=repair), after, statistics
