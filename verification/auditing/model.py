"""The model under audit: how a batch goes in, and what it predicts."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from verification.auditing import nested, snapshot
from verification.auditing.sites import Recogniser, Site
from verification.auditing.watch import Around, Watch
from verification.common.errors import UsageError, describe

Forward = Callable[[Any, Any], Any]
LABELS = "labels", "label", "target", "y"


class Enough(BaseException):
    """Ends a forward pass early, past any `except Exception` of the model's."""


class Model:
    def __init__(self, module: nn.Module, forward: Forward | None) -> None:
        self.module, self.forward = module, forward
        self.modules = snapshot.all_modules(module)
        tensors = [t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()]
        self.device = tensors[0].device if tensors else torch.device("cpu")
        self.dtype = tensors[0].dtype if tensors else torch.float32
        self.recogniser = Recogniser(self.device.type)
        self.watch = Watch(self.modules, self.recogniser.sites(self.modules))
        self.given_modes = {each: each.training for each in self.modules}

    @property
    def sites(self) -> list[Site]:
        return list(self.watch.sites.values())

    @contextmanager
    def in_training(self) -> Iterator[None]:
        """As it was handed over, if that was in training: some layers may have been frozen."""
        with snapshot.kept(list(self.modules)):
            self.module.train()
            if self.given_modes[self.module]:
                for each, training in self.given_modes.items():
                    each.training = training
            yield

    def run(self, batch: Any, around: Around = lambda call: call.run(call.x)) -> Any:
        """What it returns; None if `around` has ended the pass."""
        batch = nested.mapped(self._placed, batch)
        try:
            with self.watch.one_forward(around):
                return self.forward(self.module, batch) if self.forward else self._call(batch)
        except Enough:
            return None
        except (Exception, SystemExit) as error:
            shapes = ", ".join(str(tuple(tensor.shape)) for _, tensor in nested.leaves(batch))
            given = f"a batch of shape {shapes}" if shapes else f"a {type(batch).__name__}"
            raise UsageError(f"on {given} the model raised {describe(error)}") from error

    def _placed(self, tensor: Tensor) -> Tensor:
        """A copy, since a model may work in place. NumPy's float64 is not meant as a choice."""
        dtype = self.dtype if tensor.dtype == torch.float64 else None
        return tensor.detach().to(self.device, dtype, copy=True)

    def _call(self, batch: Any) -> Any:
        given = batch[0] if isinstance(batch, list | tuple) else batch
        if not isinstance(given, Mapping):
            return self.module(given)
        wanted = inspect.signature(self.module.forward).parameters
        needed = {name for name, p in wanted.items() if p.default is p.empty}
        return self.module(**{k: v for k, v in given.items() if k in needed or k not in LABELS})


def labels_of(batch: Any) -> Tensor | None:
    if isinstance(batch, Mapping):
        found = next((batch[key] for key in LABELS if key in batch), None)
    else:
        found = batch[1] if isinstance(batch, list | tuple) and len(batch) > 1 else None
    return found if isinstance(found, Tensor) and not found.is_floating_point() else None


def prediction_in(output: Any) -> Tensor | None:
    """The logits, or else the first tensor that is no mere loss."""
    found = [(p, t) for p, t in nested.leaves(output) if t.is_floating_point() and t.dim()]
    return min(found, key=lambda pair: "logits" not in pair[0])[1] if found else None
