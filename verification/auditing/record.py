"""An audit's plain record."""

import numpy as np

from verification.auditing.causes import CAUSES
from verification.auditing.diagnosis import Diagnosis, Suspicion
from verification.auditing.passes import View
from verification.auditing.sites import Site
from verification.reference.precision import Array
from verification.results.audits import Audit, AuditedLayer, AuditFinding

MOST_PLOTTED, MOST_CHANNELS = 3, 256


def record(
    diagnosis: Diagnosis,
    sites: list[Site],
    view: View,
    in_eval: View,
    gaps: list[str],
    incomplete: str,
) -> Audit:
    drifts = {site: _drift(site, view) for site in sites}
    worst = sorted((s for s in sites if drifts[s] is not None), key=lambda s: -(drifts[s] or 0))
    layers = [
        AuditedLayer(
            site.name,
            type(site.module).__name__ if site.module else "batch_norm",
            drifts[site],
            _drift(site, in_eval),
            _compared(site, view) if site in worst[:MOST_PLOTTED] else {},
        )
        for site in sites
    ]
    found = [_finding(diagnosis.found[cause]) for cause in CAUSES if cause in diagnosis.found]
    return Audit(
        samples=view.samples,
        layers=layers,
        findings=sorted(found, key=lambda finding: finding.severity != "fault"),
        not_checked=gaps,
        incomplete=incomplete if sites else "it has no BatchNorm layer, so nothing was checked",
    )


def _drift(site: Site, view: View) -> float | None:
    if not (site.has_statistics and view.calls(site)):
        return None
    size = site.drift(view.pooled(site), view.samples).size
    return size if size < 1e99 else None


def _compared(site: Site, view: View) -> dict[str, list[float]]:
    def some(values: Array) -> list[float]:
        return [float(f"{value:.4g}") for value in np.nan_to_num(values[:MOST_CHANNELS])]

    vectors = (*site.statistics, *view.statistics(site))
    names = "stored_mean", "stored_var", "measured_mean", "measured_var"
    return dict(zip(names, map(some, vectors), strict=True))


def _finding(suspicion: Suspicion) -> AuditFinding:
    cause = CAUSES[suspicion.cause]
    return AuditFinding(
        cause=suspicion.cause,
        severity="fault" if suspicion.is_fault else "advice",
        layers=[site.name for site in suspicion.sites],
        title=cause.title,
        evidence=suspicion.evidence,
        effect=suspicion.effect or cause.effect,
        fix=cause.fix,
        size=suspicion.size,
    )
