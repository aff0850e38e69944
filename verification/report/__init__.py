"""The files of a report folder. Each is a pure function of the results."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from verification import results as results_module
from verification.errors import UsageError
from verification.results import FILE, MEASUREMENTS, Record

PAGE, JUNIT = "conformance.html", "junit.xml"


def invalidate(folder: Path) -> None:
    """Before a run: should it die, what it leaves is an incomplete report, not an old green one."""
    with _writing(folder):
        for name in (PAGE, JUNIT):
            (folder / name).unlink(missing_ok=True)
    write_checks(results_module.blank() | {"unfinished": "the run has not ended"}, folder)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from error


def _measurements(folder: Path) -> Record:
    with suppress(UsageError):
        old = results_module.load(folder)
        return {key: old[key] for key in MEASUREMENTS}
    return {}


def write_checks(results: Record, folder: Path) -> Path:
    """Write a run's checks beside the experiment and benchmarks that the folder holds."""
    return write(results | _measurements(folder), folder)


def existing(folder: Path) -> Record:
    """The results that an experiment or a benchmark is to join."""
    return results_module.load(folder) if (folder / FILE).exists() else results_module.blank()


def write(results: Record, folder: Path) -> Path:
    from verification.report.replay import page_and_junit  # pytest is slow to import

    results = results | {"statements": results_module.with_experiments(results)}
    with _writing(folder):
        results_module.save(results, folder / FILE)
        page, junit = page_and_junit(results)
        (folder / JUNIT).write_bytes(junit)
        (folder / PAGE).write_bytes(page)
    return folder / PAGE
