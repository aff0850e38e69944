"""Under plain `pytest`, write the report. The checkout's conftest.py loads this plugin."""

from pathlib import Path

import pytest

from verification.report import folder
from verification.report.terminal import summary
from verification.results.events import Ended, Event, Planned
from verification.run.recorder import Recorder
from verification.run.relay import Relay


class Reporter(Relay):
    """Writes the report of a session in which any of the suite ran."""

    def __init__(self, out: Path) -> None:
        super().__init__(self.record)
        self.out, self.recorder = out, Recorder()
        self.lines: list[str] = []

    def record(self, event: Event) -> None:
        if isinstance(event, Planned) and not self.recorder.plan:
            folder.invalidate(self.out)
        self.recorder.add(event)
        if isinstance(event, Ended) and not self.recorder.pending:
            self.write(None)  # now, since the unit tests that follow take minutes

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if self.recorder.plan and not self.lines:
            interrupted = exitstatus == pytest.ExitCode.INTERRUPTED
            self.write("the run was interrupted" if interrupted else None)

    def write(self, unfinished: str | None) -> None:
        results = self.recorder.results(unfinished)
        self.lines = summary(results, folder.write_checks(results, self.out), brief=True)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.lines:
            terminalreporter.section("bnverify")
            terminalreporter.write_line("\n".join(self.lines))


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Reporter(config.rootpath / "reports"))
