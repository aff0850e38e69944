"""The progress bar of every command."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(description: str, unit: str, total: int | None = None) -> Any:
    """Without a terminal the bar would fill a log, so there it reports seldom."""
    pace = 0.1 if sys.stderr.isatty() else 15
    return tqdm(
        desc=description,
        unit=f" {unit}",
        total=total,
        leave=not sys.stderr.isatty(),  # a log cannot erase it, so end its line
        mininterval=pace,
        maxinterval=pace * 10,
        delay=pace,
    )
