"""Time `bnverify check` as a ratio to importing torch, in interleaved rounds.

Run it as `python -m tests.time_to_verdict`. The memory is the checking process's peak.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parent.parent
ROUNDS = 5
LAYER = """
import resource
from verification.layers import BatchNorm2d

class Measured(BatchNorm2d):
    def train(self, mode=True):
        open("peak", "w").write(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
        return super().train(mode)
"""
CHECK = ["-m", "verification", "check"]
COMMANDS = {
    "import torch": ["-c", "import torch"],
    "pytest -m core": [
        "-m",
        "pytest",
        "-m",
        "core",
        str(ROOT / "verification/run/suite.py"),
        str(ROOT / "tests"),
    ],
    "one layer of one rank": [*CHECK, "verification.layers:BatchNorm2d"],
    "one layer of four ranks": [*CHECK, "custom"],
}


def seconds(words, folder):
    start = time.perf_counter()
    subprocess.run([sys.executable, *words], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rounds = [[seconds(words, folder) for words in COMMANDS.values()] for _ in range(ROUNDS)]
        for column, name in enumerate(COMMANDS):
            taken, ratio = (
                median(r[column] for r in rounds),
                median(r[column] / r[0] for r in rounds),
            )
            print(f"{name}: {taken:.1f} s, {ratio:.1f} times the import")
        copies = [f"layer{number}.py:BatchNorm2d" for number in range(10)]
        for target in copies:
            Path(folder, target.partition(":")[0]).write_text(LAYER)
        ten, one = (seconds([*CHECK, *targets], folder) for targets in (copies, copies[:1]))
        print(f"ten layers: {ten:.1f} s, {ten / one:.1f} times one")
        seconds([*CHECK, "layer0.py:Measured"], folder)
        print(f"peak memory: {int(Path(folder, 'peak').read_text()) / 1e6:.2f} GB")
