"""Ways to lay a tensor out in memory, as strides."""

from functools import lru_cache

Shape = tuple[int, ...]
OFFSET = 3  # elements before the first value: odd, so that no vector load is aligned
# Each layout, and how a model comes by it.
LAYOUTS = {
    "contiguous": "contiguous",
    "channels_last": "channels-last",
    "transposed": "transposed",
    "channels_first": "channel-major",
    "reversed": "column-major",
    "unsqueezed": "permuted and then unsqueezed",
    "sliced": "step-sliced",
    "cropped": "cropped",
    "channel_slice": "channel-sliced",
    "channels_last_slice": "channel-sliced channels-last",
    "expanded_batch": "batch-expanded",
    "expanded_last": "width-expanded",
    "scalar": "scalar-expanded",  # the upstream gradient of y.sum()
}


def constant_axes(layout: str, rank: int) -> Shape:
    """The axes along which an expanded tensor repeats itself."""
    axis = {"expanded_batch": 0, "expanded_last": rank - 1, "expanded_inner": rank - 2}.get(layout)
    return tuple(range(rank)) if layout == "scalar" else () if axis is None else (axis,)


def stored_shape(shape: Shape, layout: str) -> Shape:
    """The shape that an expanded tensor is expanded from."""
    constant = constant_axes(layout, len(shape))
    return tuple(1 if axis in constant else size for axis, size in enumerate(shape))


@lru_cache(8192)
def strides_for(shape: Shape, layout: str) -> Shape:
    rank, extents = len(shape), list(shape)
    axes = list(range(rank))
    outermost_first = {
        **dict.fromkeys(("channels_last", "channels_last_slice", "unsqueezed"), (0, *axes[2:], 1)),
        "reversed": axes[::-1],
        "transposed": axes[:-2] + axes[:-3:-1],
        "channels_first": [1, 0, *axes[2:]],
    }.get(layout, axes)
    if layout == "cropped":
        extents[-1] += 3
    if layout in ("channel_slice", "channels_last_slice"):
        extents[1] += 2
    strides, stride = [0] * rank, 2 if layout == "sliced" else 1
    for axis in reversed(outermost_first):
        if axis not in constant_axes(layout, rank):
            strides[axis] = stride
            stride *= extents[axis]
    if layout == "unsqueezed":  # a dimension of size 1 that was added after a permutation
        for axis in reversed(axes):
            if shape[axis] == 1:
                strides[axis] = 1 if axis == rank - 1 else strides[axis + 1] * shape[axis + 1]
    return tuple(strides)


@lru_cache(8192)
def lookalikes(shape: Shape, layout: str) -> tuple[str, ...]:
    """The layout, then those that put every value at the same place, as sizes of 1 allow."""

    def essence(name: str) -> list[int]:
        return [
            step for step, size in zip(strides_for(shape, name), shape, strict=True) if size > 1
        ]

    others = (name for name in LAYOUTS if name not in (layout, "unsqueezed"))
    return (layout, *(name for name in others if essence(name) == essence(layout)))


def is_genuine(shape: Shape, layout: str) -> bool:
    """Whether, at this shape, the layout is more than another name for a plainer one."""
    if layout == "unsqueezed" and strides_for(shape, layout) == strides_for(shape, "channels_last"):
        return False
    return layout == "contiguous" or "contiguous" not in lookalikes(shape, layout)
