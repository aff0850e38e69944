"""Train LeNet with each layer, and settle the tutorial's statements 16 and 22."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from verification.auditing.data import opened
from verification.auditing.passes import Passes, holding
from verification.auditing.repair import exact_statistics
from verification.auditing.run import examined
from verification.common.errors import UsageError, describe
from verification.common.progress import progress_bar
from verification.engine.environment import describe_environment
from verification.harness.example import graded
from verification.reference.conventions import PARAMETERS
from verification.results.records import (
    Experiment,
    StatementResult,
    TrainingRun,
)
from verification.studies.experiment.lenet import accuracy_of, batches, lenet, train
from verification.studies.in_model import InModel
from verification.subjects.discover.discovery import Discovery
from verification.subjects.drive.device import Device

CLOSE = 0.1  # the drift, in stds
AUDITED = 2560  # training images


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
                    history = [
                        epoch | _audited(model, data)
                        for epoch in islice(
                            train(model, data, batch_size, seed, bar.update), epochs
                        )
                    ]
                    first = _at_the_end(model, data, batch_size)
                except Exception as error:
                    raise UsageError(f"training with {name} raised {describe(error)}") from error
                curves = {key: [epoch[key] for epoch in history] for key in history[0]}
                fields: dict[str, Any] = {key: _finite(v) for key, v in (curves | first).items()}
                runs.append(TrainingRun(name, seed, **fields))
    label = f"LeNet on {device.name}, batch size {batch_size}"
    environment = describe_environment(torch.get_num_threads(), 0)
    statements = [statement for name in layers for statement in _statements(name, runs, label)]
    statements = [replace(statement, device=device.name) for statement in statements]
    return Experiment(label, environment, epochs, seeds, runs, statements)


def _audited(lenet: nn.Sequential, data: list[Tensor]) -> dict[str, float]:
    """Its largest drift, and its test accuracy with exact statistics. It stays as it is."""
    images, _, test_images, test_labels = data
    with opened(images[:AUDITED].split(256), None, (0, 1)) as some, examined(lenet, None) as model:
        sites = [site for site in model.sites if site.has_statistics]
        if not (sites and some):
            return {}
        view = (passes := Passes(model, some)).view("measuring", on_batch=sites)
        drift = max(site.drift(view.pooled(site), view.samples).size for site in sites)
        with holding(exact_statistics(passes, dict.fromkeys(sites, 1))):
            accuracy = accuracy_of(lenet, test_images, test_labels)
    return {"drift": drift, "recalibrated_accuracy": accuracy}


def _at_the_end(
    model: nn.Sequential, data: list[Tensor], batch_size: int
) -> dict[str, list[float]]:
    """What its first norm layer has learnt, and the drift once the weights stand still."""
    if not isinstance(norm := model[1], InModel):
        return {}
    found = {r: norm.layer.values(r).tolist() for r in PARAMETERS if r in norm.layer.roles}
    model.train()
    for batch in batches(len(data[0]), batch_size, torch.Generator().manual_seed(0))[:100]:
        model(data[0][batch])
    settled = _audited(model, data)
    return found | {"settled_drift": [settled["drift"]] if settled else []}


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
    if not (drift := stacked(name, "drift")).size:
        return
    moving, settled = drift[:, -1].max(), stacked(name, "settled_drift").max()
    own, exact = (stacked(name, key)[:, -5:] for key in ("test_accuracy", "recalibrated_accuracy"))
    yield StatementResult(
        id=16,
        statement="The running statistics approximate those of the whole data set.",
        subject=name,
        outcome=graded(moving < CLOSE, min(moving, settled) < CLOSE),
        predicted=f"a drift below {CLOSE:g} std in each of LeNet's layers",
        measured=f"{moving:.2g} std, and {settled:.2g} once the weights stand still",
        note=f"In the last epochs test accuracy is {own.min():.2f} to {own.max():.2f}, "
        f"and {exact.min():.2f} to {exact.max():.2f} with exact statistics.",
        experiment=label,
    )


def _finite(values: list[float]) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values]
