"""The process groups that a layer is given within the checking process."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from verification.common.variables import environment

# So that gloo listens on no network. Windows has no such name.
LOOPBACK = {"linux": {"GLOO_SOCKET_IFNAME": "lo"}, "darwin": {"GLOO_SOCKET_IFNAME": "lo0"}}.get(
    sys.platform, {}
)


@contextmanager
def group_of_one() -> Iterator[None]:
    """For a layer that cannot run without a group."""
    if not dist.is_available() or dist.is_initialized():
        yield
        return
    hook = sys.excepthook  # each new group would wrap it once more
    with environment(LOOPBACK):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    sys.excepthook = hook
    try:
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


@contextmanager
def hollow_group() -> Iterator[None]:
    """It says that it has two processes, and raises on any collective."""
    world: Any = dist.group
    real, world.WORLD = world.WORLD, dist.ProcessGroup(dist.HashStore(), 0, 2)
    try:
        yield
    finally:
        world.WORLD = real
