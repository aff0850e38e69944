"""Train LeNet with each layer, and settle the tutorial's statements 16 and 22."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from verification.common.errors import UsageError, describe
from verification.common.progress import progress_bar
from verification.engine.environment import describe_environment
from verification.harness.example import graded
from verification.reference.conventions import PARAMETERS, STATISTICS
from verification.results.records import (
    Experiment,
    StatementResult,
    TrainingRun,
)
from verification.studies.experiment.lenet import batches, lenet, train
from verification.studies.in_model import InModel
from verification.subjects.discover.discovery import Discovery
from verification.subjects.drive.device import Device

CLOSE = 0.1  # of a std for the mean, and of its size for the variance


def run(
    layers: dict[str, Discovery],
    arrays: list[np.ndarray],
    device: Device,
    epochs: int,
    batch_size: int,
    seeds: int,
) -> Experiment:
    data = [torch.from_numpy(array).to(device.type) for array in arrays]
    runs = []
    total = (len(layers) + 1) * seeds * epochs * len(data[0])
    with progress_bar("training", "images", total) as bar:
        for name, discovery in {**layers, "none": None}.items():
            for seed in range(seeds):
                bar.set_description(f"{name}, seed {seed}", refresh=False)
                try:
                    model = lenet(discovery, seed, device.type)
                    history = list(islice(train(model, data, batch_size, seed, bar.update), epochs))
                    first = _first_norm(model, data[0], batch_size)
                except Exception as error:
                    raise UsageError(f"training with {name} raised {describe(error)}") from error
                curves = {key: [epoch[key] for epoch in history] for key in history[0]}
                fields: dict[str, Any] = {key: _finite(v) for key, v in (curves | first).items()}
                runs.append(TrainingRun(name, seed, **fields))
    label = f"LeNet on {device.name}, batch size {batch_size}"
    environment = describe_environment(torch.get_num_threads(), 0)
    statements = [statement for name in layers for statement in _statements(name, runs, label)]
    return Experiment(label, environment, epochs, seeds, runs, statements)


def _first_norm(model: nn.Sequential, images: Tensor, batch_size: int) -> dict[str, list[float]]:
    """Its learnt vectors, and how far its running statistics are from the whole data set's."""
    convolution, norm = model[0], model[1]
    if not isinstance(norm, InModel):
        return {}
    layer = norm.layer
    found: dict[str, list[float]] = {
        role: layer.values(role).tolist() for role in PARAMETERS if role in layer.roles
    }
    if not set(STATISTICS) <= set(layer.roles):
        return found
    with torch.no_grad():
        parts = [
            torch.var_mean(convolution(part), (0, 2, 3), correction=0)
            for part in images.split(1000)
        ]
    variances, means = (torch.stack(part).cpu().numpy() for part in zip(*parts, strict=True))
    mean, var = means.mean(0), variances.mean(0) + means.var(0)

    def gaps() -> list[float]:
        running_mean, running_var = map(layer.values, STATISTICS)
        return [
            float(np.max(abs(running_mean - mean) / np.sqrt(var))),
            float(np.max(abs(running_var / var - 1))),
        ]

    found["gaps"] = gaps()
    model.train()
    for batch in batches(len(images), batch_size, torch.Generator().manual_seed(0)):
        norm(convolution(images[batch]))  # an epoch with the weights held still
    return found | {"settled_gaps": gaps()}


def _statements(name: str, runs: list[TrainingRun], label: str) -> Iterator[StatementResult]:
    def stacked(subject: str, key: str) -> np.ndarray:
        return np.array([getattr(run, key) for run in runs if run.subject == subject], float)

    loss, without = (stacked(subject, "loss").mean(0) for subject in (name, "none"))
    reached = next((epoch for epoch, value in enumerate(loss, 1) if value < without[-1]), None)
    yield StatementResult(
        id=22,
        statement="BatchNorm makes training converge faster.",
        subject=name,
        outcome="confirmed" if loss[-1] < without[-1] else "refuted",
        predicted=f"a last training loss below no norm's, {without[-1]:.3f}",
        measured=f"{loss[-1]:.3f}",
        note=f"It is below that from epoch {reached} on." if reached else "",
        experiment=label,
    )
    moving, settled = (stacked(name, key).max(0) for key in ("gaps", "settled_gaps"))
    if moving.size:
        yield StatementResult(
            id=16,
            statement="The running statistics approximate those of the whole data set.",
            subject=name,
            outcome=graded(max(moving) < CLOSE, min(max(moving), max(settled)) < CLOSE),
            predicted=f"within {CLOSE:g} std and {CLOSE:.0%} of LeNet's first activations",
            measured="mean off by {:.2g} std, variance by {:.1%}".format(*moving),
            note="After one more epoch with the weights held still: {:.2g} std and {:.1%}.".format(
                *settled
            ),
            experiment=label,
        )


def _finite(values: list[float]) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values]
