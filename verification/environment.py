"""Where a result came from."""

import os
import platform
from datetime import UTC, datetime
from typing import Any

import numpy as np
import torch

from verification import __version__


def describe_environment(threads: int, seed: int) -> dict[str, Any]:
    gpu = torch.cuda.is_available()
    cpu = f"{platform.machine()}, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
    return {
        "bnverify": __version__,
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
