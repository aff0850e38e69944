"""Have pytest-html and pytest's JUnit writer render results, by replaying them as test reports.

Replaying makes one path serve a live run, a run that crashed half way, and a merge.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from verification.common.isolation import run_pytest
from verification.report import page
from verification.results.records import CheckResult, Judged, Results
from verification.results.request import slug
from verification.results.verdicts import fails_gate, is_missing


def page_and_junit(results: Results) -> tuple[bytes, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        html, junit = Path(folder, "conformance.html"), Path(folder, "junit.xml")
        arguments = [
            "-p",
            "no:terminal",
            "-p",
            "no:faulthandler",
            "-o",
            "junit_suite_name=bnverify",
        ]
        arguments += [
            "-p",
            "pytest_metadata.plugin",
            "-p",
            "pytest_html.plugin",
            "--self-contained-html",
        ]
        arguments += [
            f"--html={html}",
            f"--css={page.TEMPLATES / 'page.css'}",
            f"--junitxml={junit}",
        ]
        if run_pytest(arguments, [Replay(results)]) == pytest.ExitCode.INTERRUPTED:
            raise KeyboardInterrupt
        return html.read_bytes(), junit.read_bytes()


class Replay:
    def __init__(self, results: Results) -> None:
        self.results, self.summary = results, page.render(results)

    def pytest_configure(self, config: pytest.Config) -> None:
        from pytest_metadata.plugin import metadata_key

        config.stash[metadata_key].clear()  # pytest-html would show it unescaped; we have our own

    def pytest_collection(self) -> bool:
        return True

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        for name, phase, outcome, text in self.rows():
            extra: dict[str, Any] = {"wasxfail": text} if outcome == "xfailed" else {}
            longrepr: Any = ("", 0, text) if outcome == "skipped" else text or None
            ended: Any = outcome.replace("xfailed", "skipped")
            steps = [(phase, ended, longrepr, extra), ("teardown", "passed", None, {})]
            for when, result, detail, more in steps:
                report = pytest.TestReport(name, (name, 0, name), {}, result, detail, when, **more)  # type: ignore[arg-type]
                session.config.hook.pytest_runtest_logreport(report=report)
        return True

    def rows(self) -> Iterator[tuple[str, str, str, str]]:
        """Node id, phase, outcome and text. pytest calls a failed setup an error."""
        absent = set()
        tested = [s for s in self.results.statements if s.status != "not_applicable"]
        judged: list[Judged] = [*tested, *self.results.checks]
        for check in judged:
            subject, text = slug(check.subject), check.explanation()
            if isinstance(check, CheckResult):
                name = f"{subject}::{slug(check.claim)}[{slug(str(check.execution))}]"
            else:
                name = f"{subject}::statement_{check.id}[{slug(check.device)}]"
            if fails_gate(check, self.results.strict):
                yield name, "call", "failed", text
            elif is_missing(check):
                yield name, "setup", "failed", text
            elif check.status == "not_run":  # one row for a device that is not here
                if (subject, check.device) not in absent:
                    absent.add((subject, check.device))
                    yield f"{subject}::all[{slug(check.device)}]", "call", "skipped", text
            elif check.status in ("passed", "fixed"):
                yield name, "call", "passed", ""
            else:
                yield (
                    name,
                    "call",
                    "skipped" if check.status == "not_applicable" else "xfailed",
                    text,
                )
        for audit in self.results.audits:
            for finding in audit.findings:
                outcome = "failed" if finding.fails_the_gate else "xfailed"
                text = f"{finding.title}, in {', '.join(finding.layers)}: {finding.evidence}"
                yield f"{slug(audit.name)}::{slug(finding.cause)}", "call", outcome, text
            if audit.verdict.startswith("conforms"):
                yield f"{slug(audit.name)}::audit", "call", "passed", ""
        if self.results.verdict == "incomplete":
            yield "run::is_complete", "setup", "failed", self.results.unfinished or "incomplete"

    def pytest_html_report_title(self, report: Any) -> None:
        report.title = "BatchNorm conformance"

    def pytest_html_results_summary(self, prefix: list[str]) -> None:
        prefix.append(self.summary)

    def pytest_html_results_table_header(self, cells: list[str]) -> None:
        del cells[2:]  # a replay has no durations or links

    def pytest_html_results_table_row(self, cells: list[str]) -> None:
        del cells[2:]
