"""Turn the suite's pytest reports into events. Under plain `pytest`, also write the report."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from verification import report
from verification.recorder import Recorder
from verification.report.terminal import summary

SUITE_ITEM = re.compile(r"(?:^|/)suite\.py::test_(?:subject|dtype|claim|statements)\[(.*)\]$")


class Relay:
    """Calls `send(item id, kind, data)` for each event."""

    def __init__(self, send: Callable[[str, str, Any], None]) -> None:
        self.send = send

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        match = SUITE_ITEM.search(report.nodeid)
        # xdist's word of a crash has neither phase; an empty parametrization skips its setup.
        if not match or not (report.when == "call" or (report.when == "setup" and report.passed)):
            return
        events = {
            n.removeprefix("bnverify."): d
            for n, d in report.user_properties
            if n.startswith("bnverify.")
        }
        if report.when != "setup":
            events.pop("plan", None)
            if report.failed and not events:
                events["broken"] = report.longreprtext[-2000:]
        for kind, data in events.items():
            self.send(match[1], kind, data)
        self.send(match[1], "start" if report.when == "setup" else "done", None)


class Reporter(Relay):
    """Writes the report of a session in which any of the suite ran."""

    def __init__(self, folder: Path) -> None:
        super().__init__(self.record)
        self.folder, self.recorder = folder, Recorder()
        self.lines: list[str] = []

    def record(self, item: str, kind: str, data: Any) -> None:
        if kind == "plan" and not self.recorder.plan:
            report.invalidate(self.folder)
        self.recorder.add(item, kind, data)
        if kind == "done" and self.recorder.is_finished():
            self.write(None)  # now, since the unit tests that follow take minutes

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if self.recorder.plan and not self.lines:
            interrupted = exitstatus == pytest.ExitCode.INTERRUPTED
            self.write("the run was interrupted" if interrupted else None)

    def write(self, unfinished: str | None) -> None:
        results = self.recorder.results(unfinished)
        self.lines = summary(results, report.write_checks(results, self.folder), brief=True)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.lines:
            terminalreporter.section("bnverify")
            terminalreporter.write_line("\n".join(self.lines))


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Reporter(config.rootpath / "reports"))
