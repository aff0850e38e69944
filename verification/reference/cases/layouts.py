"""Ways to lay a tensor out in memory, as strides."""

from collections.abc import Sequence

DENSE = ("channels_last", "reversed", "transposed", "channels_first")
GAPPED = ("sliced", "cropped", "channel_slice", "offset")
EXPANDED = ("expanded_batch", "expanded_last")


def constant_axis(layout: str, rank: int) -> int | None:
    """The axis along which an expanded tensor repeats itself."""
    return {"expanded_batch": 0, "expanded_last": rank - 1, "expanded_inner": rank - 2}.get(layout)


def strides_for(shape: Sequence[int], layout: str) -> tuple[list[int], int]:
    """Strides and storage offset, in elements."""
    rank, extents = len(shape), list(shape)
    axes = list(range(rank))
    outermost_first = {
        "channels_last": [0, *axes[2:], 1],
        "unsqueezed": [0, *axes[2:], 1],
        "reversed": axes[::-1],
        "transposed": axes[:-2] + axes[:-3:-1],
        "channels_first": [1, 0, *axes[2:]],
    }.get(layout, axes)
    if layout == "cropped":
        extents[-1] += 3
    if layout == "channel_slice":
        extents[1] += 2
    strides, stride = [0] * rank, 2 if layout == "sliced" else 1
    for axis in reversed(outermost_first):
        if axis != constant_axis(layout, rank):
            strides[axis] = stride
            stride *= extents[axis]
    if layout == "unsqueezed":  # a dimension of size 1 that was added after a permutation
        for axis in reversed(axes):
            if shape[axis] == 1:
                strides[axis] = 1 if axis == rank - 1 else strides[axis + 1] * shape[axis + 1]
    return strides, 3 if layout in GAPPED else 0
