"""Importing a target may build an extension, so it has its own patience, and is done in turn."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MARK = "importing"


@contextmanager
def importing(folder: Path, target: str) -> Iterator[None]:
    """The mark is a lock among pytest-xdist's workers, and a sign for the supervisor."""
    while True:
        with (
            suppress(FileExistsError),
            (folder / MARK).open("x", encoding="utf-8", errors="replace") as mark,
        ):
            mark.write(target)
            break
        time.sleep(0.02)
    try:
        yield
    finally:
        (folder / MARK).unlink()


def under_way(folder: Path) -> tuple[str, float] | None:
    """The target that is being imported, and for how many seconds."""
    with suppress(OSError):
        return (folder / MARK).read_text(encoding="utf-8"), time.time() - (
            folder / MARK
        ).stat().st_mtime
    return None
