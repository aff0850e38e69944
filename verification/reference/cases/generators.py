"""Inputs and upstream gradients. Reproduction scripts quote these, so each stands alone."""

import numpy as np


def gaussian(
    shape: tuple[int, ...],
    seed: int,
    means: tuple[float, ...],
    stds: tuple[float, ...],
    outlier: float,
    dy_scale: float,
) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    along_channels = (-1,) + (1,) * (len(shape) - 2)
    x = rng.standard_normal(shape)
    x[(-1, slice(None)) + (-1,) * (len(shape) - 2)] += outlier
    x *= np.resize(stds, shape[1]).reshape(along_channels)
    x += np.resize(means, shape[1]).reshape(along_channels)
    return x, (rng.standard_normal(shape) + 0.5) * dy_scale


def tame(
    shape: tuple[int, ...], seed: int, means: tuple[float, ...], stds: tuple[float, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Each channel has just this mean and std."""
    channels, count = shape[1], int(np.prod(shape)) // shape[1]
    x, dy = np.random.default_rng(seed).random((2, channels, count)) * 4 - 1.5
    if count > 1:
        x -= x.sum(1, keepdims=True) / count
        x /= np.sqrt((x * x).sum(1, keepdims=True) / count)
    mean, std = np.array([means, stds]).take(range(channels), 1, mode="wrap")[..., None]
    x = x * std + mean
    x, dy = (a.reshape(channels, shape[0], *shape[2:]).swapaxes(0, 1) for a in (x, dy))
    return x, dy


def summable(shape: tuple[int, ...], seed: int, unit: float) -> tuple[np.ndarray, np.ndarray]:
    """Small multiples of `unit`, which sum exactly in any order, with a spike at each end."""
    rng = np.random.default_rng(seed)
    channels, count = shape[1], int(np.prod(shape)) // shape[1]
    if count == 1:
        return np.full(shape, unit), np.full(shape, 1 / 64)
    spike = 2 ** int(np.log2(max(count / 8, 1)) / 2)
    pairs = count // 2 - spike**2  # zeros make up for the spikes, so the variance stays near 1
    inner = np.repeat(np.array([-1, 0, 1], np.int16), [pairs, count - 2 - 2 * pairs, pairs])
    signs = np.empty((channels, count), np.int16)
    signs[:, 0], signs[:, 1:-1], signs[:, -1] = -spike, inner, spike
    shuffled = np.tile(rng.permutation(inner), 2)  # odd channels stay sorted
    turns = np.lib.stride_tricks.sliding_window_view(shuffled, count - 2)
    signs[::2, 1:-1] = turns[rng.integers(count - 1, size=(channels + 1) // 2)]
    scales = rng.integers(1, 4 if count < 2**15 else 2, (channels, 1))
    x = (signs * scales + np.resize([2, 0, -1], (channels, 1))) * unit
    dy = (rng.integers(0, 3, signs.shape, np.int16) + signs) / 64
    dy[:, -1] += spike / 32
    x, dy = (a.reshape(channels, shape[0], *shape[2:]).swapaxes(0, 1) for a in (x, dy))
    return x, dy
