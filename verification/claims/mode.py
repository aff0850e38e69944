"""What decides between batch statistics and running statistics."""

from itertools import product

from torch import nn

from verification.cases import Case, both_modes, each_rank
from verification.claims.claim import CONVENTION, MATHS, ONE, TORCH_DOCS, Topic
from verification.claims.trial import Trial
from verification.conventions import PARAMETERS
from verification.subjects.features import (
    DROP_IN,
    EVAL,
    EVAL_WITH_GRAD,
    OWN_STATE,
    TORCH,
    TRAIN_METHOD,
    counter_of,
)
from verification.subjects.layer import EVAL_GRADIENTS
from verification.subjects.torch_layer import GRAD_MODES

topic = Topic(
    "mode",
    TORCH_DOCS,
    "The layer trains when it should predict, or the reverse, and nothing says so.",
    explains=("mode", "options", EVAL_GRADIENTS),
)

TRUTH_TABLE = [
    Case((3, 4, 2, 3), training=training, off=off, variant=f"{grad_mode} {frozen}".strip())
    for training, off, grad_mode, frozen in product(
        (True, False),
        ((), ("track_running_stats",)),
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
    explains=("gradients", "state"),
    fault="The mode depends on grad mode, frozen parameters or tracking",
    fix="Use batch statistics if training or untracked; update if training and tracked. "
    "Consult nothing else.",
)
def mode_ignores_autograd(trial: Trial, case: Case) -> None:
    """Training and tracking alone decide the statistics; grad mode and requires_grad do not."""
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
    explains=("state", "gradients"),
    fault="Switching modes back and forth goes wrong",
    effect="Validation between epochs uses stale statistics, or training does not resume.",
    fix="Let the switch set the mode and nothing else; keep no cache that outlives a training step.",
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
    explains=("layout", "size", "bad_input", "gradients"),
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
        trial.require(count == 0, "counter", f"the counter is {count}, expected 0")
