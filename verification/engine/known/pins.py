"""The [[takes]] tables of a known-deviations file: what a subject must go on taking."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from verification.common.errors import UsageError
from verification.engine.known.document import choice, lowered, tables_in
from verification.reference.precision import ALL

KEYS = "subject", "device", "ranks", "options"


@dataclass(frozen=True)
class Pin:
    subject: str
    device: str
    ranks: dict[str, list[Annotated[int, msgspec.Meta(ge=2, le=5)]]]  # by dtype setting
    options: list[str]


def load_pins(path: Path) -> list[Pin]:
    try:
        return [_pin(lowered(table, KEYS)) for table in tables_in(path, "takes")]
    except (ValueError, msgspec.ValidationError) as error:
        raise UsageError(f"{path}, [[takes]]: {error}") from error


def _pin(table: dict[str, Any]) -> Pin:
    pin = msgspec.convert({"device": "cpu", "ranks": {}, "options": [], **table}, Pin)
    ranks = {choice("dtype", dtype, ALL): ranks for dtype, ranks in pin.ranks.items()}
    options = [name.strip().lower().replace("=none", "=None") for name in pin.options]
    return Pin(pin.subject.strip(), pin.device.strip().lower(), ranks, options)
