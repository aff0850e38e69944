"""Each statement of the tutorial, with the measurement that settles it."""

import importlib.util
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from verification.common.errors import UsageError
from verification.harness.example import (
    CONDITIONAL,
    CONFIRMED,
    NOT_MEASURED,
    REFUTED,
    VALUES,
    Example,
    Measurement,
    gap,
    graded,
    shown,
)
from verification.harness.statement import Statement
from verification.reference.cases import EXAMPLE
from verification.reference.conventions import CONVENTIONS, INITIAL_STATE, STATISTICS
from verification.subjects import bundled, loader
from verification.subjects.discover import features
from verification.subjects.discover.discovery import discover
from verification.subjects.discover.probe import by_channel, output
from verification.subjects.drive.layer import LayerError
from verification.subjects.drive.torch_layer import TorchLayer

Measure = Callable[[Example], Measurement]
STATEMENTS: list[Statement] = []
UNTRACKED = features.option("track_running_stats")


def statement(number: int, *needs: str, **fields: Any) -> Callable[[Measure], Statement]:
    """`Statement` describes the fields. The function's docstring is what the tutorial says."""

    def register(measure: Measure) -> Statement:
        STATEMENTS.append(Statement(measure, number, needs=needs, **fields))
        return STATEMENTS[-1]

    return register


@statement(1, core=True)
def training_uses_batch_statistics(example: Example) -> Measurement:
    """Training normalises with the batch's mean and biased variance."""
    return example.compare(example.normalised(), example.run(example.layer()))


@statement(2)
def statistics_are_per_channel(example: Example) -> Measurement:
    """Statistics are per channel, over the batch and all positions."""
    probe, worst = example.probe, 0.0
    for rank in example.discovery.ranks(probe.precision)[0]:
        x = probe.driver.probe_input(rank, 3) + np.arange(3).reshape(-1, *[1] * (rank - 2))
        layer = probe.driver.build(3, rank, probe.precision, probe.device)
        layer.write({"weight": np.ones(3), "bias": np.zeros(3)})
        rows = by_channel(x)
        right = (rows.T - rows.mean(1)) / np.sqrt(rows.var(1) + example.discovery.formula.eps)
        worst = max(worst, gap(by_channel(output(layer, x, True)), right.T))
    return example.compare(0, worst, "The largest difference from that formula, over its ranks.")


@statement(3, features.AFFINE, features.MODULE)
def gamma_and_beta_are_learnt(example: Example) -> Measurement:
    """The output is gamma * normalised + beta; both are learnt, and the statistics are not."""
    layer = example.layer({"weight": 2, "bias": 3})
    assert isinstance(layer, TorchLayer)
    outcome, predicted, measured, _ = example.compare(
        2 * example.normalised() + 3, example.run(layer)
    )
    learnt = [
        r
        for r in INITIAL_STATE
        if r in layer.roles and getattr(layer.find(r), "requires_grad", False)
    ]
    outcome = outcome if learnt == ["weight", "bias"] else REFUTED
    return outcome, predicted, measured, f"With gamma 2 and beta 3. Learnt: {', '.join(learnt)}."


@statement(4, features.READABLE_STATS, features.OWN_STATE)
def running_statistics_start_at_0_and_1(example: Example) -> Measurement:
    """The running mean and variance start at 0 and 1."""
    return example.compare(
        [0, 1], [example.read(example.probe.build(), role) for role in STATISTICS]
    )


@statement(5, features.READABLE_STATS, core=True)
def running_mean_update(example: Example) -> Measurement:
    """running_mean = (1 - momentum) * running_mean + momentum * batch_mean, with momentum 0.1."""
    layer = example.trained(**example.as_typed(0.1))
    first = example.read(layer, "running_mean")
    example.run(layer)  # only a second step shows what becomes of the old value
    second = example.read(layer, "running_mean")
    outcome = CONFIRMED if example.near([first, second], [0.25, 0.475]) else REFUTED
    return outcome, 0.25, first, f"A second step should give 0.475, and gives {second:.6g}."


@statement(6, features.READABLE_STATS, truth=REFUTED, instead=(1.06667,))
def running_var_update_is_biased(example: Example) -> Measurement:
    """running_var follows the same rule, with the same biased batch variance."""
    measured = example.read(example.trained(), "running_var")
    unbiased = example.near(measured, 0.9 + 0.1 * 1.25 * 4 / 3)
    right = "It tracks the unbiased variance: 0.9 + 0.1 * 1.25 * 4/3." if unbiased else ""
    return example.compare(1.025, measured, otherwise=right)


@statement(7, features.READABLE_STATS, truth=CONDITIONAL, instead=(2.25,))
def momentum_weights_the_old_value(example: Example) -> Measurement:
    """Momentum is usually 0.9, and weights the old value."""
    measured = example.read(example.trained(**example.as_typed(0.9)), "running_mean")
    outcome = graded(
        example.near(measured, 0.25),
        example.near(example.read(example.trained(), "running_mean"), 0.25),
    )
    note = "Only in the other convention: here momentum weights the new batch, so pass 0.1."
    return outcome, 0.25, measured, note * (outcome == CONDITIONAL)


@statement(8, features.READABLE_STATS)
def running_statistics_do_not_affect_training(example: Example) -> Measurement:
    """The running statistics have no effect on training."""
    results, grad = [], features.GRADIENTS not in example.discovery.lacks
    for state in ({}, {"running_mean": 50.0, "running_var": 9.0}):
        layer, x = example.layer(state), VALUES.reshape(EXAMPLE.at_rank(example.probe.rank).shape)
        run = layer.run(x, True, requires_grad=grad)
        readings = [run.output, *(layer.backward(run, x**2).values() if grad else ())]
        results.append(np.concatenate([r.values.ravel() for r in readings if r.values is not None]))
    note = "The largest change in output and gradients when the statistics are 50 and 9."
    return example.compare(0, gap(*results), note, note)


@statement(9, features.READABLE_STATS, features.EVAL, core=True)
def eval_uses_running_statistics(example: Example) -> Measurement:
    """Eval normalises with the running statistics, and leaves them alone."""
    layer = example.trained()
    before = [example.read(layer, role) for role in STATISTICS]
    predicted, measured = example.normalised(*before), example.run(layer, training=False)
    kept = before == [example.read(layer, role) for role in STATISTICS]
    outcome = CONFIRMED if kept and example.near(predicted, measured) else REFUTED
    return outcome, predicted, measured, "After one training step."


@statement(10, features.MODULE, features.EVAL)
def training_attribute_enters_eval(example: Example) -> Measurement:
    """Setting layer.training = False enters eval."""
    layer = example.layer()
    assert isinstance(layer, TorchLayer)
    layer.set_mode(True)
    torch.nn.Sequential(layer.module).training = False
    note = "On a container it does not reach the layer." * layer.module.training
    layer.module.training = False
    return example.compare(example.normalised(0, 1), example.run(layer), note)


@statement(
    11,
    features.MODULE,
    features.EVAL,
    features.READABLE_STATS,
    truth=CONDITIONAL,
    instead=(0.25, 0.475),
)
def grad_mode_tells_training_from_eval(example: Example) -> Measurement:
    """Grad mode tells training from prediction."""
    means = []
    for training, grad_mode in ((False, "enable_grad"), (True, "no_grad"), (False, "no_grad")):
        example.run(layer := example.trained(), training=training, grad_mode=grad_mode)
        means.append(example.read(layer, "running_mean"))
    outcome = graded(example.near(means[:2], [0.475, 0.25]), example.near(means[2], 0.25))
    note = "The running mean after a second batch, under .eval() with grad and .train() without."
    condition = (
        " It holds only where .eval() and no_grad are used together: the two are independent."
    )
    return outcome, [0.475, 0.25], means[:2], note + condition * (outcome == CONDITIONAL)


@statement(12, UNTRACKED, features.OWN_STATE, core=True)
def track_running_stats_false_keeps_no_statistics(example: Example) -> Measurement:
    """With track_running_stats=False there are no running statistics, before or after a batch."""
    paths = [path for role, path in example.probe.driver.roles.items() if role in STATISTICS]
    layers = example.layer(track_running_stats=False), example.trained(track_running_stats=False)
    held = any(layer.tensor(path) is not None for layer in layers for path in paths)
    return (REFUTED if held else CONFIRMED), "None", "tensors" if held else "None", ""


@statement(13, UNTRACKED, features.EVAL, core=True)
def track_running_stats_false_uses_the_batch_in_eval(example: Example) -> Measurement:
    """With track_running_stats=False, eval uses the batch's own statistics."""
    layer = example.trained(track_running_stats=False)
    return example.compare(example.normalised(), example.run(layer, training=False))


@statement(14, UNTRACKED, features.EVAL)
def track_running_stats_false_is_unwise(example: Example) -> Measurement:
    """Do not set track_running_stats=False."""
    layer, note = example.layer(track_running_stats=False), "A lone value raises."
    first = [example.run(layer, x, False)[0] for x in (VALUES, np.array([1.0, 0, -1, -2]))]
    with suppress(LayerError):
        note = f"A lone value gives {example.run(layer, VALUES[:1], False)[0]:g}."
    measured = f"the value 1 gives {first[0]:.6g} in one batch, {first[1]:.6g} in another"
    return (
        (REFUTED if example.near(*first) else CONFIRMED),
        "a prediction depends on its batch",
        measured,
        note,
    )


@statement(15)
def defaults_can_be_left_alone(example: Example) -> Measurement:
    """num_features is the channel count; the defaults are eps 1e-5 and momentum 0.1."""
    found = [example.discovery.fingerprint.eps, example.discovery.fingerprint.momentum]
    if None in found:
        return NOT_MEASURED, [1e-5, 0.1], "", "No convention fits its behaviour."
    return (CONFIRMED if found == [1e-5, 0.1] else REFUTED), [1e-5, 0.1], found, ""


@statement(16, features.READABLE_STATS, truth=CONDITIONAL)
def running_statistics_match_the_data_set(example: Example) -> Measurement:
    """The running statistics approximate those of the whole data set."""
    data, found = example.rng.normal(3, 2, 60 * 64), []
    for ordered in (data, np.sort(data)):
        layer = example.layer()
        for batch in ordered.reshape(60, 64):
            example.run(layer, batch)
        found.append([example.read(layer, role) for role in STATISTICS])
    truth = np.array([data.mean(), data.var()])
    standard_error = np.sqrt(0.1 / 1.9) * np.array([2 / 8, 4 * np.sqrt(2 / 63)])
    shuffled, in_order = (bool(np.all(abs(f - truth) < 5 * standard_error)) for f in found)
    note = (
        f"Mean and variance. It holds for shuffled data only: sorted, it gives {shown(found[1])}."
    )
    return graded(in_order, shuffled), truth, found[0], note * (shuffled and not in_order)


@statement(17, truth=CONDITIONAL)
def output_is_standard_normal(example: Example) -> Measurement:
    """BatchNorm maps data of any range into that of a standard normal distribution."""
    x = example.rng.exponential(1, 4000)
    y = example.run(example.layer(), x)
    skew, before = (np.mean(((a - a.mean()) / a.std()) ** 3) for a in (y, x))
    outcome = graded(abs(skew) < 0.2, abs(y.mean()) < 0.01 and abs(y.var() - 1) < 0.01)
    note = (
        f"Mean, variance and skewness, for exponential input of skewness {before:.4g}. "
        "It holds for location and scale only: the shape stays."
    )
    return outcome, [0, 1, 0], [round(y.mean(), 4) + 0.0, round(y.var(), 4), round(skew, 3)], note


@statement(18, features.AFFINE, truth=CONDITIONAL)
def order_is_kept(example: Example) -> Measurement:
    """The order of values is kept."""
    up, down = (np.argsort(example.run(example.layer({"weight": gamma}))) + 1 for gamma in (1, -1))
    note = f"It holds within a channel, for gamma > 0: gamma = -1 gives {shown(down)}."
    return graded(example.near(down, VALUES), example.near(up, VALUES)), VALUES, up, note


@statement(19, truth=CONDITIONAL)
def differences_shrink(example: Example) -> Measurement:
    """Absolute differences between samples shrink, and relative ones stay."""
    wide, narrow = (np.diff(example.run(example.layer(), VALUES / divisor)) for divisor in (1, 100))
    outcome = graded(bool(narrow[0] < 0.01), bool(wide[0] < 1) and example.near(wide, wide[0]))
    note = "Ratios stay. Differences shrink only where the std exceeds gamma."
    return outcome, "a gap of 0.01 shrinks", f"it becomes {narrow[0]:.2g}", note


# Not Flax: merely loading JAX is slow, and can claim most of a GPU's memory.
OTHERS = {"keras": "keras", "onnx": "onnxruntime"}


@cache
def _eps_of(target: str, module: str) -> float | None:
    with suppress(UsageError):
        if importlib.util.find_spec(module):
            return discover(loader.load(target, {}), CONVENTIONS["torch"], "cpu").fingerprint.eps
    return None


@statement(20, optional=True)
def eps_differs_between_frameworks(example: Example) -> Measurement:
    """eps differs between frameworks."""
    discovery, found = example.discovery, {}
    if features.TORCH in discovery.lacks:
        found["this layer"] = discovery.fingerprint.eps
    elif discovery.subject.outcomes is not None:  # a user's own layer does not wait for imports
        found = {name: eps for name, module in OTHERS.items() if (eps := _eps_of(name, module))}
    if found:
        found["torch"] = _eps_of("torch", "torch")
    measured = ", ".join(f"{name} {eps}" for name, eps in found.items())
    if len(set(found.values())) > 1:
        return CONFIRMED, "different values", measured, ""
    return NOT_MEASURED, "", measured, "It needs a framework with another eps, such as Keras."


@statement(21, features.EVAL, features.RUNNING_STATS)
def it_belongs_after_a_convolution(example: Example) -> Measurement:
    """Put BatchNorm after a convolution."""
    plain, convolved = (example.run(example.layer(), x) for x in (VALUES * 8, VALUES * 24 + 5))
    at_zero, *rest = example.run(example.trained(), VALUES - 1, False)
    bend = gap(np.diff([at_zero, *rest], 2), 0)
    note = (
        "How much a convolution's bias and positive scale change the training output, and how far "
        "eval is from a straight line, which would fold into the convolution."
    )
    return example.compare([0, 0], [gap(plain, convolved), bend], note, note)


@statement(22, optional=True)
def training_converges_faster(example: Example) -> Measurement:
    """BatchNorm makes training converge faster."""
    return NOT_MEASURED, "", "", "Run bnverify experiment."


@statement(23, features.EVAL, features.MODULE)
def it_can_stand_in_for_torch(example: Example) -> Measurement:
    """The layer can stand in for torch's."""
    probe = example.probe
    own, stock = (
        probe.build(),
        probe.driven(
            subject=bundled.TORCH,
            plan=(("", "C"), ("", "rank")),
            defaults={},
            channel_axis=1,
            warm_up="",
        ).build(),
    )
    gaps = [
        gap(
            output(own, probe.x, training, grad_mode="enable_grad"),
            output(stock, probe.x, training),
        )
        for training in (True, False)
    ]
    note = "The largest difference from a new torch layer, in a training step and then in eval."
    return example.compare([0, 0], gaps, note, note)
