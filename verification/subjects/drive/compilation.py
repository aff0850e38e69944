"""Switch torch.compile on or off around a layer's code, without importing it needlessly."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

Stance = Mapping[str, Any]  # arguments of torch.compiler.set_stance
OFF: Stance = {"stance": "force_eager"}
ON: Stance = {}


def taking(stance: Stance) -> AbstractContextManager[Any]:
    if "torch._dynamo" not in sys.modules:  # so nothing is compiled
        return nullcontext()
    return torch.compiler.set_stance(**stance) if stance is OFF else compiling(stance)


@contextmanager
def compiling(stance: Stance = ON) -> Iterator[None]:
    """Dynamo would fall back to eager after eight graphs, or after an error."""
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor

    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), 10**6)
    with (
        torch.compiler.set_stance(**stance),
        dynamo.patch({**limits, "suppress_errors": False}),
        # These caches do not notice an edit to a custom operator's fake kernel or backward.
        inductor.patch(fx_graph_cache=False, compile_threads=1),
        autograd.patch(enable_autograd_cache=False),
    ):
        yield
