"""Run the suite in a child process, and go on in a new one when a layer kills or hangs it."""

import os
import signal
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

from verification.common.isolation import PACKAGE, run_pytest
from verification.common.progress import progress_bar
from verification.results.events import Ended, Event, Lost, Started, Step
from verification.results.request import Request
from verification.run import processes
from verification.run.handover import VARIABLE, Handover
from verification.run.recorder import Recorder


class Supervisor:
    def __init__(self, request: Request, jobs: int, time_limit: float) -> None:
        self.request, self.jobs, self.time_limit = request, jobs, time_limit
        self.recorder = Recorder()
        self.has_hung: set[str] = set()

    def run(self) -> str | None:
        """Fill the recorder. Returns why the run did not finish, if it did not."""
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name,
            progress_bar("checking", "checks") as self.bar,
        ):
            folder = Path(name)
            # After a crash among workers the rest runs serially, where the culprit is plain.
            again = self.attempt(folder, self.jobs) or self.jobs > 1
            while again and not self.recorder.usage_error:
                again = self.attempt(folder, 1)
            if self.recorder.plan:
                return None
            return "pytest did not start:\n" + _tail(folder / "log") + _tail(folder / "errors")

    def limit_for(self, step: Step | None) -> float:
        """A subject that has hung once gets less patience, or its run could take hours."""
        hung = step is not None and step.target in self.has_hung
        return min(self.time_limit, max(self.time_limit / 10, 3)) if hung else self.time_limit

    def attempt(self, folder: Path, jobs: int) -> bool:
        """One pytest process. Returns whether it lost an item, so that another must follow."""
        Handover(
            self.request, frozenset(self.recorder.settled), frozenset(self.recorder.lost)
        ).save(folder / "handover")
        events, sender = processes.CONTEXT.Pipe(duplex=False)
        child = processes.start(_child, sender, folder, jobs)
        sender.close()
        running, hung = None, False
        try:
            while not self.recorder.usage_error:
                underway = running or (jobs > 1 and self.recorder.plan)
                if hung := not events.poll(self.limit_for(running) if underway else None):
                    break
                if (event := events.recv()) is None:
                    break
                self.recorder.add(event)
                match event:
                    case Lost():
                        return True
                    case Started(step):
                        running = step
                    case Ended():
                        running = None
                        done, self.bar.total = self.recorder.progress()
                        self.bar.update(done - self.bar.n)
        except (EOFError, BrokenPipeError):
            child.join(5)
        finally:
            status = child.exitcode
            processes.end_tree(child)
        if not running or jobs > 1:
            return False
        self.lose(running, hung, status, _tail(folder / "errors", 400))
        return True

    def lose(self, step: Step, hung: bool, status: int | None, last_words: str) -> None:
        if hung:
            reason = f"it hung: no result within {self.limit_for(step):g} s (--time-limit)"
        elif status is not None and status < 0:
            reason = f"the process died of {signal.Signals(-status).name}"
        else:
            reason = "it ended the process"
        if last_words and not hung:
            reason += f", after writing: {' '.join(last_words.split())}"
        self.recorder.add(Lost(step, reason))
        if hung:
            self.has_hung.add(step.target)
        if hung and step.claim:
            reason = "the same claim hung in another dtype or device"
            self.recorder.add(Lost(Step(step.target, claim=step.claim), reason, "not_run"))


def _tail(path: Path, length: int = 2000) -> str:
    return path.read_text(errors="replace")[-length:].strip() if path.exists() else ""


def _child(sender: Connection, folder: Path, jobs: int) -> None:
    from verification.run.relay import Relay

    def send(event: Event) -> None:
        if isinstance(event, Started):
            os.ftruncate(2, 0)  # so that a crash is told with its own last words
        sender.send(event)

    processes.detach()
    for descriptor, name in ((1, "log"), (2, "errors")):  # layers print, and that is not the report
        with open(folder / name, "a") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ[VARIABLE] = str(folder / "handover")
    arguments = [str(PACKAGE / "run" / "suite.py"), "-qq", "--tb=short", "-p", "no:faulthandler"]
    if jobs > 1:
        arguments += ["-p", "xdist.plugin", f"--numprocesses={jobs}", "--max-worker-restart=0"]
    run_pytest(arguments, [Relay(send)])
    sender.send(None)
