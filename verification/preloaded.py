"""What the fork server imports. Nothing else may import this: it changes how the process ends."""

import atexit
import gc
import os

import verification.checks
import verification.plugin  # noqa: F401

gc.freeze()  # or each collection walks all of torch
gc.set_threshold(50_000)
# Whoever reads the command's output waits for this process too, and torch is slow to tear down.
atexit.register(os._exit, 0)
