"""Under plain `pytest`, write the report. The checkout's conftest.py loads this plugin."""

import re
from contextlib import suppress
from pathlib import Path

import pytest

from verification.common.errors import UsageError
from verification.report import folder, job_summary
from verification.report.terminal import summary
from verification.results.events import Ended, Event, Planned
from verification.results.records import Results
from verification.results.verdicts import without_idle_subjects
from verification.run.recorder import Recorder
from verification.run.relay import Relay

IDENTIFIER = re.compile(r"[a-z]+(?:_[a-z]+)+")


class Reporter(Relay):
    def __init__(self, out: Path) -> None:
        super().__init__(self.record)
        self.out, self.recorder = out, Recorder()
        self.lines: list[str] = []

    def record(self, event: Event) -> None:
        if isinstance(event, Planned) and not self.recorder.plan:
            try:
                folder.invalidate(self.out)
            except UsageError as error:
                self.lines = [str(error)]
                pytest.exit(str(error), 2)
        self.recorder.add(event)
        if isinstance(event, Ended) and self.recorder.is_finished:
            self.write(None)  # now, since the unit tests that follow take minutes

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self.lines or session.config.option.collectonly:
            return
        if self.recorder.plan:
            interrupted = exitstatus == pytest.ExitCode.INTERRUPTED
            self.write("the run was interrupted" if interrupted else None)
            return
        if not (page := self.out / folder.PAGE).exists():
            with suppress(UsageError):
                folder.write_checks(Results(), self.out)
        self.lines = [f"No claim or statement ran, so nothing is new in the report: {page}"]

    def write(self, unfinished: str | None) -> None:
        results = without_idle_subjects(self.recorder.results(unfinished))
        self.lines = summary(results, folder.write_checks(results, self.out), brief=True)
        job_summary.append(results)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.lines:
            terminalreporter.section("bnverify")
            terminalreporter.write_line("\n".join(self.lines))


def pytest_itemcollected(item: pytest.Item) -> None:
    """Let -k find a claim by the names in its statement, such as track_running_stats."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if claim := getattr(parameters.get("check"), "claim", None):
        item.extra_keyword_matches.update(IDENTIFIER.findall(claim.statement))


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Reporter(config.rootpath / "reports"))
