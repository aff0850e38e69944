"""Audit and recalibrate a model in the user's own process."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from verification.auditing import data as batches
from verification.auditing import known as known_file
from verification.auditing import together
from verification.auditing.model import Forward
from verification.auditing.repair import repaired
from verification.auditing.run import Auditor, examined
from verification.common.errors import UsageError
from verification.engine.environment import describe_environment
from verification.engine.loaded import name_of
from verification.report import folder, page
from verification.report.terminal import summary
from verification.results.audits import Audit, AuditFinding
from verification.results.records import Results
from verification.results.verdicts import concluded


@dataclass(frozen=True)
class AuditResult:
    results: Results  # all that conformance.json holds
    before: "AuditResult | None" = None  # after recalibrating: the model as it was

    @property
    def verdict(self) -> str:
        return self.results.verdict

    @property
    def findings(self) -> list[AuditFinding]:
        return self.results.audits[0].findings

    def __repr__(self) -> str:
        return f"<{self.verdict}: {len(self.findings)} findings>"

    def _repr_html_(self) -> str:
        return page.fragment(self.results)


@dataclass(frozen=True)
class Job:
    model: Any
    source: Any
    forward: Forward | None = None
    batches: int | None = None
    shard: tuple[int, int] = (0, 1)
    not_loaded: Collection[str] = ()

    def run(self, repair: bool) -> list[Audit]:
        """The audit. With `repair` it changes the model, and there is one from afterwards too."""
        if repair and self.source is None:
            raise UsageError("recalibrating needs data")
        if self.batches is not None and not (isinstance(self.batches, int) and self.batches > 0):
            raise UsageError(f"batches must be a positive number, not {self.batches!r}")
        with (
            batches.opened(self.source, self.batches, self.shard) as data,
            examined(self.model, self.forward) as model,
        ):
            auditor = Auditor(model, data, self.not_loaded)
            found = [auditor.audit()]
            if repair:
                *found, statistics = repaired(auditor, found[0])
        for site, values in statistics.items() if repair else ():
            site.store(*values)
        return [replace(audit, device=model.device.type) for audit in found]


def results_for(audit: Audit, name: str, known: str | Path | None) -> Results:
    entries = known_file.load(Path(known)) if known else []
    audit = known_file.applied(replace(audit, name=name), entries)
    environment = describe_environment(torch.get_num_threads(), 0)
    return concluded(Results(environment=environment, audits=[audit]))


def _shown(results: Results, out: str | Path | None) -> AuditResult:
    if together.place()[0] == 0:
        print("\n".join(summary(results, folder.write_checks(results, Path(out)) if out else None)))
    return AuditResult(results)


def audit(
    model: Any,
    data: Any = None,
    *,
    forward: Forward | None = None,
    batches: int | None = None,
    known: str | Path | None = None,
    out: str | Path | None = None,
) -> AuditResult:
    """Say which BatchNorm layers make the model fail in eval, and why. The model stays as it is.

    `forward(model, batch)` calls the model, if a batch is not a tensor, a pair or keywords.
    """
    (found,) = Job(model, data, forward, batches).run(repair=False)
    return _shown(results_for(found, name_of(model), known), out)


def recalibrate(
    model: Any,
    data: Any,
    *,
    forward: Forward | None = None,
    batches: int | None = None,
    out: str | Path | None = None,
) -> AuditResult:
    """Give the model's layers the statistics of this data. The result is the repaired model's."""
    before, after = (
        results_for(found, name_of(model), None)
        for found in Job(model, data, forward, batches).run(repair=True)
    )
    return AuditResult(after, _shown(before, out))
