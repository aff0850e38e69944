"""Run the suite in a child process, and go on in a new one when a layer kills or hangs it."""

import os
import signal
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from verification.common.isolation import PACKAGE, run_pytest
from verification.common.progress import progress_bar
from verification.results.events import Ended, Lost, Started, Step
from verification.results.request import Request
from verification.run.handover import VARIABLE, Handover
from verification.run.processes import PROCESSES
from verification.run.recorder import Recorder


class Supervisor:
    def __init__(self, request: Request, jobs: int, time_limit: float) -> None:
        self.request, self.jobs, self.time_limit = request, jobs, time_limit
        self.recorder = Recorder()
        self.has_hung: set[str] = set()

    def run(self) -> str | None:
        """Fill the recorder. Returns why the run did not finish, if it did not."""
        with tempfile.TemporaryDirectory() as name, progress_bar("checking", "checks") as self.bar:
            folder = Path(name)
            # After a crash among workers the rest runs serially, where the culprit is plain.
            again = self.attempt(folder, self.jobs) or self.jobs > 1
            while again and not self.recorder.usage_error:
                again = self.attempt(folder, 1)
            if self.recorder.plan:
                return None
            return f"pytest did not start:\n{(folder / 'log').read_text(errors='replace')[-2000:]}"

    def limit_for(self, step: Step | None) -> float:
        """A subject that has hung once gets less patience, or its run could take hours."""
        hung = step is not None and step.target in self.has_hung
        return min(self.time_limit, max(self.time_limit / 10, 3)) if hung else self.time_limit

    def attempt(self, folder: Path, jobs: int) -> bool:
        """One pytest process. Returns whether it lost an item, so that another must follow."""
        Handover(self.request, frozenset(self.recorder.settled)).save(folder / "handover")
        events, sender = PROCESSES.Pipe(duplex=False)
        child = PROCESSES.Process(target=_child, args=(sender, folder, jobs))
        child.start()
        sender.close()
        group = child.pid
        assert group is not None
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
        except EOFError:
            child.join(5)
        finally:
            status = child.exitcode
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
            child.kill()
            child.join()
        if not running or jobs > 1:
            return False
        self.lose(running, hung, status)
        return True

    def lose(self, step: Step, hung: bool, status: int | None) -> None:
        if hung:
            reason = f"it hung: no result within {self.limit_for(step):g} s (--time-limit)"
        elif status is not None and status < 0:
            reason = f"the process died of {signal.Signals(-status).name}"
        else:
            reason = "it ended the process"
        self.recorder.add(Lost(step, reason))
        if hung:
            self.has_hung.add(step.target)
        if hung and step.claim:
            reason = "the same claim hung in another dtype or device"
            self.recorder.add(Lost(Step(step.target, claim=step.claim), reason, "not_run"))


def _child(sender: Connection, folder: Path, jobs: int) -> None:
    from verification.run.relay import Relay

    os.setsid()  # so that it can be killed together with its workers
    with open(folder / "log", "w") as log:  # layers print, and that is not the report
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ[VARIABLE] = str(folder / "handover")
    arguments = [str(PACKAGE / "run" / "suite.py"), "-qq", "--tb=short"]
    if jobs > 1:
        arguments += ["-p", "xdist.plugin", f"--numprocesses={jobs}", "--max-worker-restart=0"]
    run_pytest(arguments, [Relay(sender.send)])
    sender.send(None)
