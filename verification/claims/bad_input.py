"""Input that makes no sense is refused or harmless. It never spoils the state in silence."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch

from verification.aspects import output_aspect
from verification.cases import Case, both_modes, each_rank, variants
from verification.claims.claim import CONVENTION, FIELD, MATHS, ONE, Topic
from verification.claims.trial import Trial
from verification.claims.twin import Twin
from verification.conventions import STATISTICS
from verification.oracle import Expected, Step, exactly
from verification.precision import Array
from verification.subjects.features import EVAL, GRADIENTS, TORCH
from verification.subjects.layer import BadResult, LayerError, Reading, Run
from verification.subjects.subject import RANKS

topic = Topic(
    "bad_input",
    FIELD,
    "One bad batch spoils the statistics for good, and nothing raises.",
    spreads=False,
)


def attempt(twin: Twin, x: Array, **how: Any) -> Run | None:
    """The run, or None if the layer refused; then it must be as it was."""
    try:
        return twin.layer.run(x, twin.case.training, **how)
    except BadResult:
        raise
    except LayerError:
        expect_unspoilt(twin)
        return None


def expect_unspoilt(twin: Twin) -> None:
    twin.expect_state()
    twin.call(not twin.trial.has(EVAL)).expect_output()


def expect_kept_or_updated(twin: Twin, step: Step) -> None:
    if not twin.layer.roles.keys() & set(STATISTICS):
        twin.trial.skip("it has no statistics that can be read")
    for role in STATISTICS:
        if role in twin.layer.roles:
            reading = twin.layer.read(role)
            kept = np.array_equal(np.asarray(reading.values), getattr(twin.state, role))
            state = twin.state if kept else step.next_state
            twin.trial.expect(reading, state.expected(role, twin.arithmetic))


@topic.claim(
    MATHS,
    [*each_rank(), Case((3, 4, 2, 3), training=False, off=("track_running_stats",))],
    dtypes=ONE,
    statements=(14,),
    explains=["empty_batch_is_refused_or_harmless"],
    fault="A lone value spoils the state or the output",
    fix="Raise before any update when a channel has one value; n / (n - 1) is infinite there.",
)
def lone_value_is_refused_or_harmless(trial: Trial, case: Case) -> None:
    """With one value a channel, it raises, or gives the shift and keeps its state finite."""
    twin = trial.twin(case)
    lone = case.but(shape=(1, case.shape[1], *[1] * (case.rank - 2)))
    x = trial.batch(lone).x
    if (run := attempt(twin, x)) is None:
        return
    trial.expect(run.output, twin.predict(lone).output, twin.layer)
    expect_kept_or_updated(twin, twin.predict(lone))


@topic.claim(
    CONVENTION,
    both_modes([*variants(each_rank(), "no samples"), Case((3, 4, 2, 3), variant="no positions")]),
    dtypes=ONE,
    kind="bug",
    fault="An empty batch spoils the state",
    fix="Return early, or raise, when the input has no values.",
)
def empty_batch_is_refused_or_harmless(trial: Trial, case: Case) -> None:
    """An empty batch raises or gives an empty output; it moves no statistic and no parameter."""
    if not trial.profile.wanted.handles_empty_batch:
        return trial.skip("the wanted convention leaves an empty batch undefined")
    twin, x = trial.twin(case), trial.batch(case).x
    empty = x[:0] if case.variant == "no samples" or case.rank == 2 else x[..., :0]
    grad = trial.differentiable(case.training)
    if (run := attempt(twin, empty, requires_grad=grad)) is None:
        return None
    expect_unspoilt(twin)
    with suppress(LayerError):  # refusing the backward is harmless too
        for reading in twin.layer.backward(run, empty).values() if grad else ():
            if reading.values is not None:
                trial.expect(reading, exactly(np.zeros_like(reading.values)))
    return None


@topic.claim(
    MATHS,
    both_modes([Case((3, 4, 2, 5), variant=f"given rank {rank}") for rank in RANKS]),
    dtypes=ONE,
    explains=["wrong_channel_count_is_refused"],
    fault="Input of a wrong rank is broadcast in silence",
    fix="Check x.dim() before anything else.",
)
def wrong_rank_is_refused(trial: Trial, case: Case) -> None:
    """Input of a rank that the layer was not built for raises, or is normalised rightly."""
    twin, other = trial.twin(case), case.at_rank(int(case.variant[-1]))
    if other.rank == case.rank:
        return trial.skip("it is the layer's own rank")
    if run := attempt(twin, trial.batch(other).x):
        step = twin.predict(other)
        trial.expect(run.output, step.output, twin.layer)
        twin.state = step.next_state if case.training and twin.tracks else twin.state
        expect_unspoilt(twin)
    return None


@topic.claim(
    MATHS,
    both_modes(variants([Case((3, 4, 2, 5))], "given 1", "given 2", "given 5", "given 8")),
    dtypes=ONE,
    fault="Input with a wrong channel count is taken in silence",
    fix="Check the channel count before anything else; a single channel broadcasts.",
)
def wrong_channel_count_is_refused(trial: Trial, case: Case) -> None:
    """Input with another number of channels raises, and leaves the state alone."""
    twin = trial.twin(case)
    if not twin.layer.roles:
        return trial.skip("it has no vectors to disagree with")
    shape = (case.shape[0], int(case.variant[-1]), *case.shape[2:])
    if attempt(twin, trial.batch(case.but(shape=shape)).x):
        expect_unspoilt(twin)
    return None


@topic.claim(
    MATHS,
    variants([Case((3, 4, 2, 5))], "int64", "float64"),
    dtypes=("float32",),
    needs=[TORCH],
    fault="Input of another dtype spoils the state",
    fix="Refuse the dtype before any update, or convert it to floating point first.",
)
def wrong_dtype_is_refused_or_harmless(trial: Trial, case: Case) -> None:
    """Integer or float64 input to a float32 layer raises, or updates the statistics rightly."""
    twin, x = trial.twin(case), np.round(trial.batch(case).x * 4)
    step = twin.predict(case, x)
    with suppress(LayerError):
        run = twin.layer.run(x, True, dtype=getattr(torch, case.variant))
        bound = step.output.bound + (0 if run.y.is_floating_point() else 1)
        trial.expect(run.output, Expected(step.output.value, bound), twin.layer)
    expect_kept_or_updated(twin, step)


@topic.claim(
    MATHS,
    both_modes(variants([Case((3, 4, 2, 3)), Case((7, 4))], "nan", "inf")),
    thin=3,
    fault="NaN or Inf is hidden, or spreads to other channels",
    effect="A diverged model goes on unnoticed, or one bad value takes every channel with it.",
    fix="Do not mask non-finite values, and never combine values across channels.",
)
def non_finite_values_show_and_stay(trial: Trial, case: Case) -> None:
    """A NaN or Inf shows in the output, and other channels (in eval, other values) stay right."""
    twin, x = trial.twin(case), trial.batch(case).x.copy()
    at = (1, 1, *[0] * (case.rank - 2))
    x[at] = float(case.variant)
    step, run = twin.predict(case), twin.layer.run(x, case.training)
    y = run.output.values
    assert y is not None
    trial.require(not np.isfinite(y[at]), "the bad value", f"{case.variant} comes out as {y[at]:g}")
    clean = np.isfinite(x)
    if case.training or not twin.has_statistics:
        clean[:, 1] = False
    trial.expect(
        Reading("other values", y[clean], output_aspect(case.training)), step.output[clean]
    )
    for role in STATISTICS:
        if (reading := twin.layer.read(role) if role in twin.layer.roles else None) is not None:
            expected = step.next_state.expected(role, twin.arithmetic)[[0, 2, 3]]
            assert reading.values is not None
            trial.expect(Reading(role, reading.values[[0, 2, 3]], reading.aspect), expected)


@topic.claim(
    MATHS,
    both_modes([Case((3, 4, 2, 3))]),
    thin=2,
    needs=[GRADIENTS],
    fault="A non-finite upstream gradient is hidden",
    effect="A loss scaler cannot see that a step overflowed, and applies it.",
    fix="Do not mask non-finite gradients.",
)
def non_finite_gradients_show(trial: Trial, case: Case) -> None:
    """An Inf in the upstream gradient shows in every gradient that depends on it."""
    if not trial.differentiable(case.training):
        return trial.skip("its eval mode has no gradients")
    call = trial.twin(case).call(grad=True)
    dy = call.dy.copy()
    dy[(1, 1, *[0] * (case.rank - 2))] = np.inf
    for reading in call.twin.layer.backward(call.run, dy).values():
        shows = reading.values is not None and not np.isfinite(reading.values).all()
        trial.require(shows, reading.name, f"the {reading.name} does not show it", reading.aspect)
    return None
