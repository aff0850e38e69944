"""End a process and all that it has started. As a program, it does so when its input closes."""

import os
import signal
import sys
import time
from contextlib import suppress

import psutil

CLEAN_UP = 3  # seconds


def end_tree(pid: int, gently: bool) -> None:
    """If `gently`, Python code first gets to clean up: to release a build's lock file, say."""
    tree = []
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        tree = [root, *root.children(recursive=True)]
    if gently:
        for process in tree:
            with suppress(psutil.Error):
                process.terminate()
        _wait_for(tree)
    for process in tree:
        with suppress(psutil.Error):
            process.kill()
    if hasattr(os, "killpg"):  # after a crash its children have no parent to be found by
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def _wait_for(tree: list[psutil.Process]) -> None:
    """Without reaping any, which is for their parents to do."""
    deadline = time.monotonic() + CLEAN_UP
    for process in tree:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.02)


if __name__ == "__main__":
    sys.stdin.read()  # the system closes it when the command dies, even of SIGKILL
    end_tree(int(sys.argv[1]), gently=True)
