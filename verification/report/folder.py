"""The files of a report folder. Each is a pure function of the results."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from verification.common.errors import UsageError
from verification.results import files
from verification.results.files import FILE
from verification.results.merge import with_experiments
from verification.results.records import Results

PAGE, JUNIT = "conformance.html", "junit.xml"


def invalidate(folder: Path) -> None:
    """Before a run: should it die, what it leaves is an incomplete report, not an old green one."""
    with _writing(folder):
        for name in (PAGE, JUNIT):
            (folder / name).unlink(missing_ok=True)
    write_checks(Results(unfinished="the run has not ended"), folder)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from error


def write_checks(results: Results, folder: Path) -> Path:
    """Write a run's checks beside the experiment and benchmarks that the folder holds."""
    with suppress(UsageError):
        old = files.load(folder)
        results = replace(results, experiments=old.experiments, benchmarks=old.benchmarks)
    return write(results, folder)


def existing(folder: Path) -> Results:
    """The results that an experiment or a benchmark is to join."""
    return files.load(folder) if (folder / FILE).exists() else Results()


def write(results: Results, folder: Path) -> Path:
    from verification.report.replay import page_and_junit  # pytest is slow to import

    results = with_experiments(results)
    with _writing(folder):
        files.save(results, folder / FILE)
        page, junit = page_and_junit(results)
        (folder / JUNIT).write_bytes(junit)
        (folder / PAGE).write_bytes(page)
    return folder / PAGE
