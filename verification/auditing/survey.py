"""Experiments on one batch: how each layer behaves where it stands, in eval and in training."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verification.auditing import nested, snapshot
from verification.auditing.judge import Error, wrong_result
from verification.auditing.model import Model, labels_of, prediction_in
from verification.auditing.passes import holding
from verification.auditing.sites import Site
from verification.auditing.watch import Call
from verification.common.errors import UsageError
from verification.reference.conventions import STATISTICS

MOST_SAMPLES = 256
MOST_ACTIVATIONS = 200_000_000  # values that the layers take in a pass that keeps its graph


@dataclass
class Survey:
    calls: dict[Site, int] = field(default_factory=dict)  # in one forward, in the model's order
    values: dict[Site, float] = field(default_factory=dict)  # of a channel, for each sample
    on_batch: list[Site] = field(default_factory=list)  # in eval
    restless: list[Site] = field(default_factory=list)  # their statistics move in eval
    moving: list[Site] = field(default_factory=list)  # their statistics move in training
    biased: list[Site] = field(default_factory=list)  # the module before adds a bias
    errors: dict[Site, Error] = field(default_factory=dict)
    is_random: bool = False  # in training
    why_no_training: str = ""


def surveyed(model: Model, batch: Any) -> Survey:
    found, batch = Survey(), nested.samples_of(batch, slice(MOST_SAMPLES))
    size, activations, judged = nested.size_of(batch), 0, set[object]()

    def in_eval(call: Call) -> Any:
        nonlocal activations
        site, x, activations = call.site, call.x, activations + call.x.numel()
        found.calls[site], channels = call.number + 1, x.shape[site.axis]
        found.values[site] = x.numel() / channels / size
        bias = getattr(call.source, "bias", None)
        if isinstance(bias, Tensor) and bias.numel() == channels and not _is_a_norm(call.source):
            found.biased.append(site)
        if not call.number:
            with snapshot.kept(_holders(model, site)):
                found.on_batch += [site] * _depends_on_the_batch(call)
                before = _statistics(site)
                call.run(x[:8].clone())
                found.restless += [site] * _have_moved(site, before)
            if _is_first_of_its_kind(call, judged) and site not in found.restless:
                _judge(found, model, call, None, site in found.on_batch)
        return call.run(x)

    with snapshot.kept(list(model.modules)), torch.no_grad():
        model.run(batch, in_eval)
    affordable = max(int(size * MOST_ACTIVATIONS / (activations or 1)), 2)
    try:
        with model.in_training():
            _in_training(found, model, nested.samples_of(batch, slice(affordable)))
    except UsageError as error:  # a detector, say, needs targets to train
        found.why_no_training = str(error)
    return found


def _is_a_norm(module: Any) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 2) == 1


def _holders(model: Model, site: Site) -> list[torch.nn.Module]:
    owner = site.module or next((m for m, name in model.modules.items() if name == site.name), None)
    return list((owner or model.module).modules())


def _statistics(site: Site) -> list[Any]:
    return [site.values(role) for role in STATISTICS if site.has_statistics]


def _have_moved(site: Site, before: list[Any]) -> bool:
    return not np.array_equal(before, _statistics(site), equal_nan=True)


def _depends_on_the_batch(call: Call) -> bool:
    """Whether some values' output changes with all the others, and not with the stored mean."""
    x = call.x[:4]
    first = x.nan_to_num(0, 0, 0).repeat(2, *[1] * (x.dim() - 1))
    second = torch.cat([first[: len(x)], first[len(x) :] * 3 + 1 + first.max() - first.min()])
    site = call.site

    def output(batch: Tensor, shift: float = 0) -> Tensor:
        mean, var = site.statistics if site.has_statistics else (np.zeros(1), np.ones(1))
        held = {site: (mean + shift * np.sqrt(var + 1), var)} if site.has_statistics else {}
        with snapshot.generators_kept(x.device), holding(held):
            y = call.run(batch.clone())
        return (y[: len(x)] if isinstance(y, Tensor) else x).detach().cpu()

    usual = output(first)
    others = output(second), output(first, shift=-3)
    by_batch, by_mean = (not torch.allclose(usual, y, 0.02, 0.02, equal_nan=True) for y in others)
    return by_batch and not by_mean


def _is_first_of_its_kind(call: Call, seen: set[object]) -> bool:
    kind = type(call.site.module), call.x.shape, call.x.stride(), call.site.formula
    is_new = kind not in seen
    seen.add(kind)
    return is_new


def _judge(found: Survey, model: Model, call: Call, dy: Tensor | None, on_batch: bool) -> None:
    with snapshot.kept(_holders(model, call.site)):
        error, worst = wrong_result(call, dy, on_batch), found.errors.get(call.site)
    if error and (worst is None or error.size > worst.size):
        found.errors[call.site] = error


def _in_training(found: Survey, model: Model, batch: Any) -> None:
    before = {site: _statistics(site) for site in model.sites}
    calls: list[Call] = []
    upstream: dict[int, Tensor] = {}

    def around(call: Call) -> Any:
        y, number = call.run(call.x), len(calls)
        calls.append(call)
        if isinstance(y, Tensor) and y.requires_grad:
            y.register_hook(lambda dy: upstream.update({number: dy}))
        return y

    generator = _generator_state(model.device)
    with torch.enable_grad():
        logits, labels = prediction_in(model.run(batch, around)), labels_of(batch)
        found.is_random = not torch.equal(generator, _generator_state(model.device))
        found.moving = [site for site, old in before.items() if _have_moved(site, old)]
        learnt = [p for p in model.module.parameters() if p.requires_grad]
        if logits is not None and logits.requires_grad and learnt:
            with suppress(RuntimeError):  # then only its forward is judged
                torch.autograd.grad(_loss(logits, labels), learnt, allow_unused=True)
    judged = set[object]()
    for number, call in enumerate(calls):
        dy = upstream.get(number)
        if _is_first_of_its_kind(call, judged) or (
            dy is not None and dy.stride() != call.x.stride()
        ):
            with snapshot.kept(_holders(model, call.site)):
                on_batch = _depends_on_the_batch(call)
            _judge(found, model, call, dy, on_batch)


def _generator_state(device: torch.device) -> Tensor:
    module = torch.get_device_module(device)
    return module.get_rng_state() if hasattr(module, "get_rng_state") else torch.get_rng_state()


def _loss(logits: Tensor, labels: Tensor | None) -> Tensor:
    is_classes = labels is not None and logits.dim() == 2 and labels.shape == logits.shape[:1]
    if labels is not None and is_classes and 0 <= labels.min() <= labels.max() < logits.shape[1]:
        return torch.nn.functional.cross_entropy(logits.float(), labels.long().to(logits.device))
    return (logits * torch.randn(logits.shape).to(logits)).mean()
