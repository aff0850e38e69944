"""The batch counter, and settings that change while the layer is in use."""

from verification.aspects import RUNNING_STATISTICS
from verification.cases import Case, both_modes, variants
from verification.claims.claim import CONVENTION, MATHS, ONE, TORCH_DOCS, Topic
from verification.claims.running import uneven
from verification.claims.trial import Trial
from verification.precision import WIDE
from verification.subjects import paths
from verification.subjects.features import (
    COUNTER,
    CUMULATIVE,
    DROP_IN,
    EVAL,
    RUNNING_STATS,
    counter_of,
)

topic = Topic(
    "settings",
    TORCH_DOCS,
    "Training looks fine, but eval normalises with wrong statistics and predicts worse.",
    needs=[RUNNING_STATS],
    spreads=False,
)


@topic.claim(
    CONVENTION,
    needs=[COUNTER],
    dtypes=ONE,
    explains=(
        "settings",
        "tracking_can_be_paused",
        "history",
        "state",
        "checkpoints_are_exchanged_with_torch",
    ),
    fault="num_batches_tracked miscounts",
    effect="momentum=None, and any schedule that reads the counter, goes wrong.",
    fix="Keep the counter as an integer; add one for each training call, and nothing in eval.",
)
def counter_counts_training_steps(trial: Trial, case: Case) -> None:
    """num_batches_tracked starts at 0, and goes up by one for each training step."""
    twin = trial.twin(case)
    path = counter_of(twin.torch) or ""

    def expect_count(when: str, expected: int) -> None:
        count = int(paths.get(twin.torch.module, path))
        message = f"the counter is {count} {when}, expected {expected}"
        trial.require(
            count == expected, when, message, RUNNING_STATISTICS, expected=expected, actual=count
        )

    expect_count("at first", 0)
    twin.call(True)
    twin.call(False)
    twin.call(True, case=case.but(x_layout="channels_last"))
    expect_count("after two steps and an eval", 2)
    paths.get(twin.torch.module, path).fill_(2**24)
    twin.call()
    expect_count("after 2^24 + 1 steps", 2**24 + 1)


@topic.claim(
    MATHS,
    variants([Case((3, 4, 2, 3)), Case((5, 3))], "", "after eval"),
    dtypes=WIDE,
    needs=[CUMULATIVE],
    explains=("changed_settings_take_effect", "average_resumes_from_a_checkpoint"),
    thin=4,
    fault="momentum=None is not the average of all batches",
    fix="With momentum=None, count the batch first and use 1 / count as the momentum.",
)
def momentum_none_averages_all_batches(trial: Trial, case: Case) -> None:
    """With momentum=None the running statistics are the plain average over all training batches."""
    twin = trial.twin(case, momentum=None)
    for step in range(1, 13):
        if case.variant and trial.has(EVAL):
            twin.call(False)
        twin.average_in(step, step % 5, uneven(case, step))
        twin.expect_statistics()
    if trial.has(EVAL):
        twin.call(False).expect_output()


@topic.claim(
    MATHS,
    variants([Case((3, 4, 2, 3))], "eps", "momentum", "momentum=None"),
    dtypes=ONE,
    needs=[DROP_IN],
    fault="A changed eps or momentum attribute has no effect",
    effect="Momentum schedules and statistics refreshers, such as SWA's, silently do nothing.",
    fix="Read self.eps and self.momentum on every call; derive nothing from them in __init__.",
)
def changed_settings_take_effect(trial: Trial, case: Case) -> None:
    """Setting `layer.eps` or `layer.momentum` between steps changes the next step."""
    twin, name = trial.twin(case), case.variant.partition("=")[0]
    cumulative = case.variant == "momentum=None"
    if not hasattr(twin.torch.module, name) or (cumulative and not trial.has(CUMULATIVE)):
        return trial.skip(f"it has no {case.variant} attribute")
    twin.call()
    twin.call(False)
    twin.change_setting(name, 0.5 if cumulative else 0.3125)
    if cumulative:  # the second batch of two gets half the weight
        twin.torch.set_attribute(name, None)
    for training in (False, True, False):
        twin.call(training, draw=1).expect_all()
    return None


@topic.claim(
    CONVENTION,
    both_modes([Case((3, 4, 2, 3))]),
    dtypes=ONE,
    needs=[DROP_IN],
    statements=(12,),
    fault="Switching track_running_stats off later differs from torch",
    effect="Code that freezes statistics this way gets moving or unused ones.",
    fix="Update only if self.track_running_stats; in eval use the buffers whenever they exist.",
)
def tracking_can_be_paused(trial: Trial, case: Case) -> None:
    """With `layer.track_running_stats = False` the statistics freeze, and eval still uses them."""
    twin = trial.twin(case)
    twin.torch.set_attribute("track_running_stats", False)
    twin.tracks = False
    twin.call().expect_all()
    if counter := counter_of(twin.torch):
        count = int(getattr(twin.torch.module, counter))
        trial.require(
            count == 0, "counter", f"the counter is {count}, expected 0", RUNNING_STATISTICS
        )
