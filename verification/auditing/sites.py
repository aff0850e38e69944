"""A site is a BatchNorm inside a model: a module, or a call of torch's function."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from verification.auditing.moments import Drift, Moments
from verification.common.errors import UsageError
from verification.reference.conventions import CONVENTIONS, STATISTICS
from verification.reference.oracle import Formula
from verification.reference.precision import Array
from verification.subjects.discover.discovery import Discovery, discover
from verification.subjects.drive import paths
from verification.subjects.drive.device import Device
from verification.subjects.drive.global_state import controlled
from verification.subjects.drive.placement import to_array
from verification.subjects.instance import Instance
from verification.subjects.subject import Subject


@dataclass(eq=False)
class Site:
    name: str
    find: Callable[[str], Any]  # its present tensor in a role, or None
    formula: Formula = field(default_factory=Formula)
    module: nn.Module | None = None  # None for a call, or a checkpoint's keys
    axis: int = 1
    momentum: float | None = None
    is_measured: bool = True  # its formula was established, so the oracle can judge it
    follows_grad_mode: bool = False
    tracks: bool = True  # training changes what eval gives, or it is frozen

    @property
    def has_statistics(self) -> bool:
        return all(isinstance(self.find(role), Tensor) for role in STATISTICS)

    def values(self, role: str) -> Array:
        return to_array(self.find(role)).ravel()

    @property
    def statistics(self) -> tuple[Array, Array]:
        """The stored mean and variance, also if it stores a std."""
        mean, held = map(self.values, STATISTICS)
        stored = self.formula.variant.stored
        eps = self.formula.eps * (stored == "std_with_eps")
        return mean, held if stored == "variance" else np.maximum(held**2 - eps, 0)

    @property
    def steps(self) -> int | None:
        counter = getattr(self.module, "num_batches_tracked", None)
        return int(counter) if isinstance(counter, Tensor) else None

    def drift(
        self, true: Moments, samples: int, against: tuple[Array, Array] | None = None
    ) -> Drift:
        mean, var = against or self.statistics
        live = (
            np.ones(len(mean), bool) if self.find("weight") is None else self.values("weight") != 0
        )
        return Drift.of(true, mean, var, max(self.formula.eps, 1e-30), samples, live)

    def store(self, mean: Array, var: Array) -> None:
        stored = self.formula.variant.stored
        eps = self.formula.eps * (stored == "std_with_eps")
        for role, values in zip(
            STATISTICS, (mean, var if stored == "variance" else np.sqrt(var + eps)), strict=True
        ):
            tensor = self.find(role)
            _overwrite(tensor, torch.tensor(values).to(tensor.dtype).reshape(tensor.shape))

    @contextmanager
    def holding(self, mean: Array, var: Array) -> Iterator[None]:
        """With other statistics for a while. Any layer then normalises with them in eval."""
        own = [self.find(role).detach().clone() for role in STATISTICS]
        try:
            self.store(mean, var)
            yield
        finally:
            for role, values in zip(STATISTICS, own, strict=True):
                _overwrite(self.find(role), values)


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(values)


class Recogniser:
    """Tells BatchNorm modules by behaviour, on small copies. Like modules are probed once."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._seen: dict[object, Discovery | None] = {}

    def sites(self, modules: Mapping[nn.Module, str]) -> list[Site]:
        """A module that only wraps a BatchNorm is none itself."""
        found: dict[nn.Module, Site] = {}
        inner = {m: [v for _, v in paths.walk(m) if isinstance(v, nn.Module)] for m in modules}
        for module in sorted(modules, key=lambda module: len(inner[module])):
            if found.keys().isdisjoint(inner[module]) and (
                site := self.site(module, modules[module])
            ):
                found[module] = site
        return [found[module] for module in modules if module in found]

    def site(self, module: nn.Module, name: str) -> Site | None:
        held = dict(paths.walk(module))
        shapes = [value.shape for value in held.values() if paths.is_float_array(value)]
        if any(sorted((1, 1, *shape))[-2] > 4 for shape in shapes):  # it has a weight matrix
            return None
        if (kind := _kind_of(module, held)) not in self._seen:
            self._seen[kind] = self._discover(module)
        if (found := self._seen[kind]) is None:
            return None
        roles, measured = found.probe.driver.roles, found.fingerprint
        return Site(
            name,
            lambda role: paths.get(module, roles[role]) if role in roles else None,
            found.formula,
            module,
            found.probe.driver.channel_axis,
            measured.momentum if getattr(module, "momentum", 0) is not None else None,
            measured.eps is not None,
            measured.mode_switch == "grad_mode",
            found.learns,
        )

    def _discover(self, module: nn.Module) -> Discovery | None:
        instance = Instance(module)
        if not instance.channels and not _mixes_samples(instance):
            return None
        try:
            with controlled(1, Device(self.device)):
                subject = Subject(instance, dtypes=["float32"])
                found = discover(subject, CONVENTIONS["torch"], self.device)
        except UsageError:
            return None
        return None if found.no_batch_norm else found


def _kind_of(module: nn.Module, held: dict[str, Any]) -> object:
    channels = Instance(module).channels

    def essence(value: Any) -> object:
        is_setting = isinstance(value, float | str | bool) or (
            type(value) is int and value != channels
        )
        return value if is_setting else type(value)

    parts = ((path, essence(v)) for path, v in held.items() if not path.endswith("training"))
    return type(module), channels == 1, tuple(parts)


def _mixes_samples(instance: Instance) -> bool:
    """A quick look at a module with no vectors, of which a model has many."""
    widths = [value for _, value in paths.walk(instance.original) if type(value) is int]
    for shape in ((4, width, *image) for width in (*widths[:1], 3) for image in ((2, 2), (2,), ())):
        try:
            x = torch.linspace(-2, 2, int(np.prod(shape))).reshape(shape)
            other = torch.cat([x[:1], x[1:] * 3 + 5])
            first, second = (instance(0).eval().forward(t.clone()) for t in (x, other))
            return bool(first.shape == x.shape and not torch.allclose(first[0], second[0]))
        except Exception:  # it does not take that shape, or is no layer at all
            continue
    return False
