"""The entries of a known-deviations file that are about a model: a cause, and its layers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec.structs import replace

from verification.auditing.causes import CAUSES
from verification.common.errors import UsageError
from verification.engine.known.accept import add_entries
from verification.engine.known.document import choice, is_meant, is_of_a_model, lowered, tables_in
from verification.results.audits import Audit, AuditFinding
from verification.results.records import Results

KEYS = "subject", "cause", "layers", "reason", "size"
GROWTH = 2


@dataclass(frozen=True)
class Entry:
    subject: str
    cause: str
    layers: list[str]
    reason: Annotated[str, msgspec.Meta(min_length=1)]
    size: float | None = None

    def allows(self, finding: AuditFinding) -> bool:
        has_grown = self.size is not None and (finding.size or 0) > GROWTH * self.size
        return choice("cause", self.cause, CAUSES) == finding.cause and not has_grown


def load(path: Path) -> list[Entry]:
    try:
        tables = (lowered(t, KEYS) for t in tables_in(path, "deviation") if is_of_a_model(t))
        entries = [msgspec.convert(table, Entry) for table in tables]
        for entry in entries:
            choice("cause", entry.cause, CAUSES)
    except (ValueError, msgspec.ValidationError) as error:
        raise UsageError(f"{path}: {error}") from error
    return entries


def applied(audit: Audit, entries: list[Entry]) -> Audit:
    """A finding is known if its entries list all of its layers."""

    def settled(finding: AuditFinding) -> AuditFinding:
        own = [e for e in entries if is_meant(e.subject.strip(), audit.name) and e.allows(finding)]
        is_listed = set(finding.layers) <= {name for entry in own for name in entry.layers}
        return replace(finding, status="known", reason=own[0].reason) if is_listed else finding

    return replace(audit, findings=list(map(settled, audit.findings)))


def accept(path: Path, audit: Audit) -> int:
    """Returns how many entries it has added."""
    tables = [
        {"subject": audit.name, "reason": f.title, "cause": f.cause, "layers": f.layers}
        | ({} if f.size is None else {"size": float(f"{f.size:.2g}")})
        for f in audit.findings
        if f.fails_the_gate
    ]
    add_entries(path, tables, Results())
    return len(tables)
