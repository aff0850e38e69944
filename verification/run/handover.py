"""What the command hands to the pytest that it starts, and to that pytest's workers."""

import json
import os
from pathlib import Path

import msgspec

from verification.results.events import Step
from verification.results.request import Request

VARIABLE = "BNVERIFY_HANDOVER"  # holds the file's path


class Handover(msgspec.Struct, frozen=True):
    request: Request
    settled: frozenset[Step] = frozenset()  # by an earlier process
    lost: frozenset[Step] = frozenset()

    def fatal_devices(self, target: str) -> set[str]:
        """Those on which discovering this target ended a process."""
        steps = (s for s in self.lost if s.target == target and not (s.claim or s.statement))
        return {s.execution.device for s in steps if s.execution and not s.execution.dtype}

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(msgspec.to_builtins(self)))

    @classmethod
    def received(cls) -> "Handover | None":
        path = os.environ.get(VARIABLE)
        return msgspec.convert(json.loads(Path(path).read_bytes()), cls) if path else None
