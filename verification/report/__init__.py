"""The files of a report folder. Each is a pure function of the results."""

from contextlib import suppress
from pathlib import Path

from verification import results as results_module
from verification.errors import UsageError
from verification.results import FILE, MEASUREMENTS, Record

PAGE, JUNIT = "conformance.html", "junit.xml"


def invalidate(folder: Path) -> None:
    """Before a run: should it die, no old green report may be left."""
    results = results_module.blank() | _measurements(folder) | {"unfinished": "the run did not end"}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in (PAGE, JUNIT):
            (folder / name).unlink(missing_ok=True)
        results_module.save(results, folder / FILE)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from error


def prepare(folder: Path) -> None:
    """Render a page and drop it, to have its imports and templates ready for `write`."""
    from verification.report.replay import page_and_junit

    page_and_junit(existing(folder))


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
    from verification.report.replay import page_and_junit

    results = results | {"statements": results_module.with_experiments(results)}
    page, junit = page_and_junit(results)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        results_module.save(results, folder / FILE)
        (folder / JUNIT).write_bytes(junit)
        (folder / PAGE).write_bytes(page)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from error
    return folder / PAGE
