"""Memory layouts of the input, the upstream gradient and the state, each by itself."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from verification.harness.checker import Checker
from verification.harness.claim import FIELD, MATHS, Topic
from verification.harness.pair import Pair
from verification.harness.provisos import DIFFERENTIABLE
from verification.reference.cases import Case, both_modes, each_rank, variants
from verification.reference.cases.case import summable
from verification.reference.cases.layouts import DENSE, EXPANDED, GAPPED, strides_for
from verification.reference.conventions import PARAMETERS, STATISTICS
from verification.reference.precision import ALL
from verification.subjects.discover.features import GRADIENTS, TORCH

topic = Topic(
    "layout",
    FIELD,
    "Results are right in a simple test, and wrong after a permute, a slice or channels-last.",
    explains=["layout"],
    needs=[TORCH],
)
UNUSUAL: dict[str, Any] = {"eps": 0.7, "momentum": 0.37}  # a second path may forget either
VECTORS = {"parameters": PARAMETERS, "statistics": STATISTICS}
SHAPES = each_rank(((7, 4), (3, 4, 5), (3, 9, 2, 5), (2, 4, 2, 3, 5)), **UNUSUAL)
# A dimension of size 1 makes one layout look like another.
WITH_ONES = each_rank(
    (
        *((5, 1), (4, 3, 1), (1, 3, 5), (4, 1, 5)),
        *((4, 3, 5, 1), (4, 3, 1, 5), (4, 3, 1, 1), (1, 3, 4, 5), (4, 1, 3, 5)),
        *((4, 3, 5, 1, 1), (4, 3, 1, 5, 2), (1, 3, 2, 1, 5)),
    )
)
# Channels-last often has kernels of its own, for each dtype and for large sizes.
OWN_KERNELS = [summable((3, 9, 19, 21)), Case((3, 19, 2, 5), dtypes=ALL[1:], **UNUSUAL)]


def laid_out(cases: list[Case], layouts: Sequence[str], *fields: str) -> list[Case]:
    """Each case in both modes, in each layout that gives it strides of its own."""
    distinct: dict[tuple[Case, str], Case] = {}
    for case, layout in product(cases, layouts):
        strides = strides_for(case.shape, layout)
        # Expanding the batch of rank 2 makes every channel constant: another claim's matter.
        if strides != strides_for(case.shape, "contiguous") and strides != ([0, 1], 0):
            distinct.setdefault((case, str(strides)), case.but(**dict.fromkeys(fields, layout)))
    return both_modes(list(distinct.values()))


def each_layout(*fields: str) -> list[Case]:
    usual = laid_out(SHAPES, (*DENSE, *GAPPED, *EXPANDED), *fields)
    large = laid_out(OWN_KERNELS[:1], ["sliced"], *fields)
    without = [Case((3, 4, 2, 5), off=(option,)) for option in ("affine", "track_running_stats")]
    return usual + large + laid_out([*OWN_KERNELS, *without], ["channels_last"], *fields)


@topic.claim(
    MATHS,
    each_layout("x_layout"),
    thin=13,
    fault="The output or the statistics depend on the input's layout",
    fix="Index by strides, or call .contiguous() first; use reshape, not view.",
)
def input_layout_in_forward(checker: Checker, case: Case) -> None:
    """Permuted, sliced, offset and expanded inputs give a plain copy's output and statistics."""
    Pair(checker, case).call().expect_all()


@topic.claim(
    MATHS,
    [
        *each_layout("x_layout"),
        *laid_out([*SHAPES, *OWN_KERNELS], ["channels_last"], "x_layout", "dy_layout"),
    ],
    thin=13,
    needs=[GRADIENTS],
    provided=[DIFFERENTIABLE],
    fault="The gradients depend on the input's layout",
    fix="In backward, index the saved input and the upstream gradient each by its own strides.",
)
def input_layout_in_backward(checker: Checker, case: Case) -> None:
    """The gradients do not depend on the input's layout, whether or not dy shares it."""
    Pair(checker, case).call(grad=True).expect_gradients()


@topic.claim(
    MATHS,
    [*both_modes(WITH_ONES), *laid_out(WITH_ONES, ["channels_last", "unsqueezed"], "x_layout")],
    thin=13,
    fault="A dimension of size 1 confuses it",
    fix="Do not infer a layout from strides where a size is 1, and do not squeeze().",
)
def dimensions_of_size_one(checker: Checker, case: Case) -> None:
    """Dimensions of size 1, whatever their strides, change nothing in either direction."""
    Pair(checker, case).call(grad=True).expect_all()


@topic.claim(
    MATHS,
    [
        *each_layout("dy_layout"),
        *laid_out(WITH_ONES, ["unsqueezed"], "dy_layout"),
        *laid_out(
            [Case((3, 4, 2, 5), x_layout="channels_last")],
            ["transposed", "expanded_last"],
            "dy_layout",
        ),
        *laid_out([Case((3, 4, 2, 5), x_layout="sliced")], ["channels_last"], "dy_layout"),
    ],
    thin=13,
    needs=[GRADIENTS],
    provided=[DIFFERENTIABLE],
    fault="The gradients depend on the upstream gradient's layout",
    fix="Do not assume that dy is contiguous, or laid out like the input.",
)
def upstream_gradient_layout(checker: Checker, case: Case) -> None:
    """The gradients do not depend on the upstream gradient's layout."""
    Pair(checker, case).call(grad=True).expect_gradients()


@topic.claim(
    MATHS,
    both_modes(
        [
            *variants(each_rank(state_layout="sliced"), VECTORS),
            *variants([Case((3, 4, 2, 5), state_layout="offset")], VECTORS),
        ]
    ),
    thin=3,
    fault="Strided parameters or statistics give wrong results",
    effect="Parameters that are views of a larger tensor, as in flat buffers, go wrong.",
    fix="Index the four vectors by stride, and update the statistics in place, not in a copy.",
)
def state_layout(checker: Checker, case: Case) -> None:
    """The scale, shift and running statistics may be strided views."""
    pair = Pair(checker, case)
    for role in case.given:
        if role in pair.layer.roles:
            pair.torch.lay_out(role, case.state_layout)
    pair.call(grad=True).expect_all()
