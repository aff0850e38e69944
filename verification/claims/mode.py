"""What decides between batch statistics and running statistics."""

from itertools import product

from torch import nn

from verification.aspects import ALL_NUMBERS
from verification.cases import Case, both_modes, each_rank
from verification.claims.claim import CONVENTION, MATHS, ONE, TORCH_DOCS, Topic
from verification.claims.trial import Trial
from verification.conventions import PARAMETERS
from verification.oracle import exactly
from verification.subjects.features import (
    EVAL,
    EVAL_WITH_GRAD,
    OWN_STATE,
    TORCH,
    TRAIN_METHOD,
)
from verification.subjects.torch_layer import GRAD_MODES

topic = Topic(
    "mode",
    TORCH_DOCS,
    "The layer trains when it should predict, or the reverse, and nothing says so.",
    explains=["mode"],
)

TRUTH_TABLE = [
    Case((3, 4, 2, 3), training=training, variant=f"{grad_mode} {frozen}".strip())
    for training, grad_mode, frozen in product(
        (True, False),
        GRAD_MODES,
        ("", "frozen=weight", "frozen=weight,bias", "input-needs-grad"),
    )
]


@topic.claim(
    MATHS,
    TRUTH_TABLE,
    thin=7,
    needs=[TORCH, EVAL_WITH_GRAD],
    statements=(11,),
    explains=ALL_NUMBERS,
    fault="The mode depends on grad mode or frozen parameters",
    fix="Use batch statistics if training or untracked; update if training and tracked. "
    "Consult nothing else.",
)
def mode_ignores_autograd(trial: Trial, case: Case) -> None:
    """The mode alone decides which statistics are used; grad mode and requires_grad do not."""
    expect_row(trial, case)


def expect_row(trial: Trial, case: Case) -> None:
    grad_mode, _, rest = case.variant.partition(" ")
    twin = trial.twin(case)
    for role in PARAMETERS:
        if role in rest and role in twin.layer.roles:
            twin.torch.freeze(role)
    twin.call(grad_mode=grad_mode, requires_grad=rest == "input-needs-grad").expect_all()


@topic.claim(
    MATHS,
    each_rank(),
    thin=4,
    needs=[EVAL],
    explains=ALL_NUMBERS,
    fault="Switching modes back and forth goes wrong",
    effect="Validation between epochs uses stale statistics, or training does not resume.",
    fix="Let the switch set only the mode; keep no cache that outlives a training step.",
)
def modes_switch_back_and_forth(trial: Trial, case: Case) -> None:
    """Training and eval can alternate, and each eval sees the training before it."""
    twin = trial.twin(case)
    for draw, training in enumerate((False, True, False, False, True, True, False)):
        twin.call(training, draw).expect_all()


@topic.claim(
    MATHS,
    [
        *both_modes(each_rank(((1, 3, 5), (1, 3, 2, 3), (1, 3, 2, 1, 3)))),
        *each_rank(((1, 3), (1, 3, 1), (1, 3, 1, 1), (1, 3, 1, 1, 1)), training=False),
    ],
    thin=3,
    fault="A batch of one sample is handled differently",
    effect="Predicting a single sample, or the last batch of an epoch, goes wrong.",
    fix="Count a channel's values, not the samples, and do not squeeze() dimensions away.",
)
def one_sample_is_a_batch(trial: Trial, case: Case) -> None:
    """One sample is normalised like any batch: over its positions in training, as usual in eval."""
    twin = trial.twin(case)
    if not (case.training or twin.has_statistics) and case.size == case.shape[1]:
        return trial.skip("a lone value needs running statistics")
    return twin.call().expect_all()


@topic.claim(
    CONVENTION,
    dtypes=ONE,
    needs=[TRAIN_METHOD, OWN_STATE],
    fault="A new layer is not in training mode",
    fix="Leave `self.training` as nn.Module sets it.",
)
def starts_in_training(trial: Trial, case: Case) -> None:
    """A new layer trains without a call to .train()."""
    twin = trial.twin(case)
    twin.torch.training = True  # so that the harness does not switch it
    twin.call().expect_all()


@topic.claim(
    CONVENTION,
    [Case((3, 4, 2, 3), training=False, variant=how) for how in ("container", "attribute")],
    dtypes=ONE,
    needs=[TRAIN_METHOD],
    statements=(10,),
    fault="Only its own .eval() enters eval",
    effect="model.eval() leaves the layer training.",
    fix="Read `self.training` in forward; a container sets it through train(False), not eval().",
)
def training_flag_decides(trial: Trial, case: Case) -> None:
    """A container's .eval() reaches the layer, and so does `layer.training = False`."""
    twin = trial.twin(case)
    module = twin.torch.module
    if case.variant == "container":
        twin.torch.note("torch.nn.Sequential(layer).eval()")
        with twin.layer.calling("a container's eval()"):
            nn.Sequential(module).eval()
    elif list(module.children()):
        return trial.skip("the attribute does not reach a container's children")
    else:
        twin.torch.set_attribute("training", False)
    twin.torch.training = False
    return twin.call().expect_all()


@topic.claim(
    MATHS,
    both_modes(each_rank()),
    thin=4,
    fault="A call depends on the calls before it",
    effect="Results change from call to call, or an output is overwritten after it was returned.",
    fix="Compute each call's statistics and output afresh, into new tensors.",
)
def calls_are_repeatable(trial: Trial, case: Case) -> None:
    """The same input gives the same output again, and a later call leaves an old output alone."""
    twin = trial.twin(case)
    first = twin.call()
    twin.call(draw=1).expect_output()
    if trial.has(TORCH):
        kept = twin.torch.reading("earlier output", first.run.y, "", first.run.output.source)
        trial.expect(kept, exactly(first.output))
    twin.call().expect_output()
    twin.expect_state(PARAMETERS)
