"""Is it a BatchNorm at all, or a deliberate variant of one?"""

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import torch
from torch.nn import functional

from verification.harness.checker import Checker
from verification.harness.claim import MATHS, ONE, PAPER, Topic
from verification.harness.pair import Pair
from verification.harness.provisos import (
    Proviso,
)
from verification.reference import oracle
from verification.reference.cases import Case
from verification.reference.conventions import STATISTICS
from verification.reference.precision import Array
from verification.reference.stages import ALL_NUMBERS
from verification.subjects.discover.probe import differ
from verification.subjects.drive.layer import LayerError

EVERYTHING = (*ALL_NUMBERS, "identity", "formula", "running", "mode", "bad_input", "options")
topic = Topic(
    "identity",
    PAPER,
    "A model gets different numbers from those that a plain BatchNorm gives.",
    explains=(*EVERYTHING, "gradients", "layout", "size", "accuracy", "half"),
    rarity=0,
)

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    name: getattr(functional, name)
    for name in ("relu", "relu6", "elu", "gelu", "silu", "mish", "hardswish", "tanh", "sigmoid")
}


@topic.claim(
    MATHS,
    dtypes=ONE,
    fault="This is not a BatchNorm",
    effect="No other claim was tried.",
    fix="Point bnverify at a layer that normalises each channel across the batch.",
)
def is_a_batch_norm(checker: Checker, case: Case) -> None:
    """It returns a tensor of its input's shape, normalised across the batch or by statistics."""
    reason = checker.discovery.no_batch_norm
    checker.require(not reason, "kind of layer", reason)


@topic.claim(
    MATHS,
    dtypes=ONE,
    kind="variant",
    explains=["only_scale_and_shift_are_learnt"],
    fault="It is a frozen BatchNorm",
    effect="It never learns statistics; it only suits fine-tuning from loaded ones.",
    fix="If that is meant, list it as known. Otherwise use batch statistics in training.",
)
def is_not_frozen(checker: Checker, case: Case) -> None:
    """In training it uses the batch's statistics, or at least keeps track of them."""
    probe = checker.discovery.probe
    layer = probe.build()
    roles = [role for role in STATISTICS if role in layer.roles]
    before = [layer.values(role) for role in roles]
    layer.run(probe.x + 3, True)
    still = np.array_equal(before, [layer.values(role) for role in roles])
    frozen = still and probe.batch_dependence(True) == 0
    checker.require(not frozen, "frozen", "training uses fixed statistics and never updates them")


@topic.claim(
    MATHS,
    dtypes=ONE,
    kind="variant",
    fault="It is fused with an activation",
    fix="If that is meant, list it as known. To check the rest, switch it off with --arg.",
)
def has_no_fused_activation(checker: Checker, case: Case) -> None:
    """Its output is not BatchNorm's followed by an activation function."""
    call = Pair(checker, case.but(shape=(checker.driver.probe_batch, *case.shape[1:]))).call()
    plain = call.step.output.value.astype(np.float64)
    slope = float(np.median((call.output / plain)[plain < 0])) if plain.min() < 0 else 1.0
    candidates = dict(ACTIVATIONS)
    if 0 < slope < 0.5:
        candidates = {f"leaky_relu({slope:.2g})": lambda y: y.where(y > 0, y * slope)} | candidates
    errors = {
        name: np.abs(function(torch.tensor(plain)).numpy() - call.output).max()
        for name, function in candidates.items()
    }
    nearest = min(errors, key=errors.__getitem__)
    fused = differ(plain, call.output) and errors[nearest] < 0.02
    checker.require(not fused, "activation", f"the output is BatchNorm followed by {nearest}")


def _many_samples(case: Case) -> Case:
    return Case((256, 3, *(1, 2, 1)[: case.rank - 2]))


def _takes_many_samples(checker: Checker, case: Case) -> bool:
    with suppress(LayerError):
        return bool(Pair(checker, _many_samples(case)).call())
    return False


@topic.claim(
    MATHS,
    dtypes=ONE,
    kind="variant",
    provided=[
        Proviso(
            _takes_many_samples, "it does not take a batch of 256, which the size claims report"
        )
    ],
    fault="It normalises ghost batches",
    effect="Statistics are noisier than the whole batch's, and depend on the samples' order.",
    fix="If that is meant, list it as known. Otherwise take statistics over the whole batch.",
)
def normalises_the_whole_batch(checker: Checker, case: Case) -> None:
    """It does not split the batch into parts that it normalises separately."""
    case = _many_samples(case)
    pair = Pair(checker, case)
    x = checker.precision.data.round(
        checker.batch(case).x.T + np.arange(256) / 32 + np.arange(256) % 2
    ).T
    call = pair.call(x=x)

    def matches(part: Array) -> bool:
        step = oracle.TrainingStep(x[part], x, pair.state, pair.formula, pair.arithmetic)
        return not differ(step.output.value, call.output[part])

    whole = not differ(call.step.output.value, call.output)
    split = (
        None if whole else next((n for n, parts in _splits(256) if all(map(matches, parts))), None)
    )
    checker.require(not split, "ghost batches", f"a batch of 256 is normalised in {split}")


def _splits(batch: int) -> Iterator[tuple[str, list[Array]]]:
    samples = np.arange(batch)
    for size in range(2, batch):
        yield f"runs of {size}", np.split(samples, samples[size::size])
    for count in (2, 4, 8, 16, 32):
        yield f"{count} interleaved parts", [samples[start::count] for start in range(count)]
