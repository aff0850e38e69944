"""Sizes around tile boundaries. The data sums exactly, so the bounds stay tight at any length."""

from verification.harness.checker import Checker
from verification.harness.claim import FIELD, MATHS, Topic
from verification.harness.pair import Pair
from verification.reference.cases import Case, both_modes
from verification.reference.cases.case import summable

topic = Topic(
    "size",
    FIELD,
    "Results are right in a small test, and wrong at some batch, channel or image sizes.",
    explains=["size"],
)
EDGES = [2**power + step for power in range(3, 12) for step in (-1, 0, 1)]
FIX = "Handle the last, partial tile like the others, and weight each tile by its count."


def ladder(*templates: tuple[int, ...]) -> list[Case]:
    """Each edge in the place of a template's 0; the templates take turns."""
    shapes = (
        tuple(size or edge for size in templates[number // 3 % len(templates)])
        for number, edge in enumerate(EDGES)
    )
    return [summable(shape) for shape in shapes]


@topic.claim(
    MATHS,
    both_modes([summable((3, 2)), *ladder((0, 3)), *ladder((0, 2, 1, 2))[2::3]]),
    thin=17,
    fault="Some batch sizes go wrong",
    fix=FIX,
)
def any_batch_size(checker: Checker, case: Case) -> None:
    """Output, statistics and gradients are right for batch sizes around each power of two."""
    Pair(checker, case).call(grad=True).expect_all()


@topic.claim(
    MATHS,
    both_modes([*ladder((3, 0, 2, 1), (5, 0), (2, 0, 3)), summable((3, 4099, 1, 2))]),
    thin=17,
    fault="Some channel counts go wrong",
    fix=FIX,
)
def any_channel_count(checker: Checker, case: Case) -> None:
    """Output, statistics and gradients are right for channel counts around each power of two."""
    Pair(checker, case).call(grad=True).expect_all()


@topic.claim(
    MATHS,
    both_modes(
        [
            *ladder((2, 2, 1, 0), (1, 2, 2, 0)),
            *ladder((1, 2, 0, 3), (2, 2, 0, 1))[1:][::2],
            *ladder((2, 3, 0), (2, 2, 0, 1, 3), (1, 2, 2, 1, 0))[2::3],
            *map(
                summable,
                ((2, 3, 7, 7), (8, 16, 8, 8), (2, 3, 28, 28), (32, 64, 2, 2), (2, 2, 64, 64)),
            ),
        ]
    ),
    thin=17,
    fault="Some image sizes go wrong",
    fix=FIX,
)
def any_image_size(checker: Checker, case: Case) -> None:
    """Output, statistics and gradients are right for image sides around each power of two."""
    Pair(checker, case).call(grad=True).expect_all()


@topic.claim(
    MATHS,
    [
        *both_modes([summable((66_002, 2)), summable((1, 2, 257, 259)), summable((3, 2, 5003))]),
        summable((6, 1, 593, 591)),
        summable((5, 3, 263, 267)).but(training=False),
    ],
    fault="Large inputs go wrong",
    fix="Check the path for large inputs: the merge of partial statistics, the tail, the count.",
)
def large_inputs(checker: Checker, case: Case) -> None:
    """Output, statistics and gradients are right for up to two million values a channel."""
    Pair(checker, case).call(grad=case.training or case.size < 10**6).expect_all()
