"""Memory layouts of the input, the upstream gradient and the state, each by itself."""

from verification.cases import Case, both_modes, each_rank
from verification.cases.case import summable
from verification.cases.layouts import DENSE, EXPANDED, GAPPED
from verification.claims.claim import FIELD, MATHS, Topic
from verification.claims.trial import Trial
from verification.subjects.features import GRADIENTS, TORCH

topic = Topic(
    "layout",
    FIELD,
    "Results are right in a simple test, and wrong after a permute, a slice or channels-last.",
    explains=("layout", "long_reductions_do_not_drift", "half"),
    needs=[TORCH],
)
LAYOUTS = (*DENSE[:-1], *GAPPED, *EXPANDED)
SHAPES = [*each_rank(), summable((3, 19, 6, 7))]
# A dimension of size 1 makes one layout look like another.
WITH_ONES = each_rank(
    (
        *((5, 1), (4, 3, 1), (1, 3, 5), (4, 1, 5)),
        *((4, 3, 5, 1), (4, 3, 1, 5), (4, 3, 1, 1), (1, 3, 4, 5), (4, 1, 3, 5)),
        *((4, 3, 5, 1, 1), (4, 3, 1, 5, 2), (1, 3, 2, 1, 5)),
    )
)
LARGE = summable((5, 9, 33, 35))
INPUTS = both_modes(
    [
        *(case.but(x_layout=layout) for case in SHAPES for layout in LAYOUTS),
        LARGE.but(x_layout="channels_last"),
    ]
)


@topic.claim(
    MATHS,
    INPUTS,
    thin=7,
    fault="The output depends on the input's layout",
    fix="Index by strides, or call .contiguous() first; use reshape, not view.",
)
def input_layout_in_forward(trial: Trial, case: Case) -> None:
    """Permuted, sliced, offset and expanded inputs give the output and statistics of a plain copy."""
    trial.twin(case).call().expect_all()


@topic.claim(
    MATHS,
    [*INPUTS, *(case.but(dy_layout=case.x_layout) for case in INPUTS if case.x_layout in DENSE)],
    thin=7,
    needs=[GRADIENTS],
    fault="The gradients depend on the input's layout",
    fix="In backward, index the saved input and the upstream gradient each by its own strides.",
)
def input_layout_in_backward(trial: Trial, case: Case) -> None:
    """The gradients do not depend on the input's layout, whether or not dy shares it."""
    expect_gradients(trial, case)


@topic.claim(
    MATHS,
    both_modes(
        [
            *(case.but(dy_layout=layout) for case in SHAPES for layout in LAYOUTS),
            *(case.but(dy_layout="unsqueezed") for case in WITH_ONES),
            LARGE.but(dy_layout="channels_last"),
            Case((3, 4, 2, 5), x_layout="channels_last", dy_layout="transposed"),
            Case((3, 4, 2, 5), x_layout="sliced", dy_layout="channels_last"),
            Case((3, 4, 2, 5), x_layout="channels_last", dy_layout="expanded_last"),
        ]
    ),
    thin=7,
    needs=[GRADIENTS],
    fault="The gradients depend on the upstream gradient's layout",
    fix="Do not assume that dy is contiguous, or laid out like the input.",
)
def upstream_gradient_layout(trial: Trial, case: Case) -> None:
    """The gradients do not depend on the upstream gradient's layout."""
    expect_gradients(trial, case)


def expect_gradients(trial: Trial, case: Case) -> None:
    if not trial.differentiable(case.training):
        return trial.skip("its eval mode has no gradients")
    return trial.twin(case).call(grad=True).expect_gradients()


@topic.claim(
    MATHS,
    both_modes(
        [
            case.but(x_layout=layout)
            for case in WITH_ONES
            for layout in ("contiguous", "channels_last", "unsqueezed", "reversed")
        ]
    ),
    thin=7,
    explains=("size",),
    fault="A dimension of size 1 confuses it",
    fix="Do not infer a layout from strides where a size is 1, and do not squeeze().",
)
def dimensions_of_size_one(trial: Trial, case: Case) -> None:
    """Dimensions of size 1, whatever their strides, change nothing in either direction."""
    trial.twin(case).call(grad=True).expect_all()


@topic.claim(
    MATHS,
    both_modes([case.but(state_layout=a) for case in each_rank() for a in ("sliced", "offset")]),
    thin=3,
    fault="Strided parameters or statistics give wrong results",
    effect="Parameters that are views of a larger tensor, as in flat buffers, go wrong.",
    fix="Index the four vectors by stride, and update the statistics in place, not in a copy.",
)
def state_layout(trial: Trial, case: Case) -> None:
    """The scale, shift and running statistics may be strided views."""
    trial.twin(case).call(grad=True).expect_all()
