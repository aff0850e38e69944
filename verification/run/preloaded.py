"""Import the suite, and torch, in a process that does nothing but check."""

import gc
import signal
from importlib import import_module

gc.disable()  # each collection would walk all of torch
import_module("verification.run.session")
gc.freeze()
gc.set_threshold(50_000)
gc.enable()
signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a stop lets clean-up run
