"""Where a result came from."""

import os
import platform
from datetime import UTC, datetime

import numpy as np
import torch

from verification.common.version import VERSION
from verification.results.records import Environment


def describe_environment(threads: int, seed: int) -> Environment:
    gpu = torch.cuda.is_available()
    cpu = f"{platform.machine()}, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
    return {
        "bnverify": VERSION,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "system": platform.system(),
        "devices": ["cpu", "cuda"] if gpu else ["cpu"],
        "cpu": cpu,
        "gpu": f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}" if gpu else None,
        "threads": threads,
        "seed": seed,
        "date": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
    }
