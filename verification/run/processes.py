"""Start the checking process, and end it with all that it has started."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from verification.common.isolation import environment

# Windows cannot fork, and on macOS a process that has loaded torch cannot do so safely.
FORKS = sys.platform == "linux" and "forkserver" in multiprocessing.get_all_start_methods()
CONTEXT: Any = multiprocessing.get_context("forkserver" if FORKS else "spawn")
ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",  # a numpy.py in the user's folder must not shadow NumPy
    # Have glibc reuse large blocks: faulting fresh pages in doubles the cost of the large cases.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**29),
}


def warm_up() -> None:
    """Children that are forked from a server which has imported torch start, and restart, fast."""
    if FORKS:
        from multiprocessing import forkserver

        CONTEXT.set_forkserver_preload(["verification.run.preloaded"])
        with environment(ENVIRONMENT):
            forkserver.ensure_running()


def start(function: Callable[..., None], *arguments: Any) -> BaseProcess:
    child: BaseProcess = CONTEXT.Process(target=function, args=arguments)
    with environment(ENVIRONMENT):
        child.start()
    return child


def detach() -> None:
    """In the child: leave Ctrl-C to the parent, and head a group that outlives a crash."""
    if hasattr(os, "setsid"):
        os.setsid()


def end_tree(child: BaseProcess) -> None:
    assert child.pid is not None
    descendants = []
    with suppress(psutil.Error):
        descendants = psutil.Process(child.pid).children(recursive=True) if child.is_alive() else []
    child.kill()
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()
    if hasattr(os, "killpg"):  # after a crash its children have no parent to be found by
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
    child.join()
