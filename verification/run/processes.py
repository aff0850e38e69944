"""The process that checks are forked from."""

import multiprocessing
from multiprocessing import forkserver

from verification.common.isolation import environment

PROCESSES = multiprocessing.get_context("forkserver")
SERVER_ENVIRONMENT = {
    "PYTHONSAFEPATH": "1",  # a numpy.py in the user's folder must not shadow NumPy
    # Have glibc reuse large blocks: faulting fresh pages in doubles the cost of the large cases.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**29),
}


def start_server() -> None:
    """Children are forked from a server that has only imported torch, so a restart is cheap."""
    PROCESSES.set_forkserver_preload(["verification.run.preloaded"])
    with environment(SERVER_ENVIRONMENT):
        forkserver.ensure_running()
