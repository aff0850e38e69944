"""The layers that the experiment and the benchmarks compare."""

import torch

from verification.errors import UsageError
from verification.request import BUNDLED, Request
from verification.subjects.in_model import check_usable
from verification.subjects.profile import Profile
from verification.target import Target


def profiles(
    targets: list[str], args: list[str], device: str, threads: int | None
) -> dict[str, Profile]:
    """The bundled subjects and the targets, by name. `args` go to the targets alone."""
    torch.set_num_threads(threads or torch.get_num_threads())
    found: dict[str, Profile] = {}
    for typed in dict.fromkeys([*BUNDLED, *targets]):
        target = Target(typed, Request(args=[] if typed in BUNDLED else args))
        name = str(target.subject.name)
        if name in found or name in ("none", "copy"):
            raise UsageError(f"two subjects are named {name}")
        found[name] = check_usable(target.profile, name, device)
    return found
