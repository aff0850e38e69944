"""A layer's input statistics, pooled exactly as batches stream by, and their drift."""

from dataclasses import dataclass

import numpy as np
import torch

from verification.reference.precision import Array


@dataclass(frozen=True)
class Moments:
    """Sums by channel, so that pooling is adding, over batches and over processes alike.

    With a and b a sample's mean and mean square, the rows are the sums over values of 1, a and b,
    and then those over samples of 1, a, b, a^2, ab and b^2.
    """

    sums: Array

    @classmethod
    def of(cls, x: torch.Tensor, axis: int) -> "Moments":
        x = x.detach().movedim(axis, 1)
        x = x.to(torch.promote_types(x.dtype, torch.float32))[..., None]
        image, size = tuple(range(2, x.dim())), x[0, 0].numel()
        mean = x.mean(image, keepdim=True)
        spread = (x - mean).square_().mean(image)
        a, b = (t.cpu().double().reshape(x.shape[:2]).numpy() for t in (mean, spread))
        b = b + a * a
        plain = np.stack([np.ones_like(a), a, b, a * a, a * b, b * b]).sum(1)
        return cls(np.concatenate([plain[:3] * size, plain]))

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.sums + other.sums)

    @property
    def count(self) -> int:
        return int(self.sums[0, 0])

    @property
    def mean(self) -> Array:
        return self.sums[1] / self.sums[0]

    @property
    def var(self) -> Array:
        return np.maximum(self.sums[2] / self.sums[0] - self.mean**2, 0)

    def errors(self, samples: int) -> tuple[Array, Array]:
        """The standard errors of the mean and the variance. Only samples are independent."""
        a, b, aa, ab, bb = self.sums[4:] / self.sums[3]
        of_a, of_b, both = aa - a * a, bb - b * b, ab - a * b
        spreads = np.maximum([of_a, of_b - 4 * a * both + 4 * a * a * of_a], 0)
        mean, var = np.sqrt(spreads / max(min(samples, self.sums[3, 0]) - 1, 1))
        return mean, var


@dataclass(frozen=True)
class Drift:
    """The RMS change of the normalised value, in stds, from true statistics to stored ones."""

    size: float
    certain: float  # what is left beyond twice the sampling error of each channel

    @classmethod
    def of(
        cls, true: Moments, mean: Array, var: Array, eps: float, samples: int, live: Array
    ) -> "Drift":
        """Only the `live` channels count."""
        stored, own = np.sqrt(var + eps), np.sqrt(true.var + eps)
        squares = true.var * (1 / stored - 1 / own) ** 2 + ((true.mean - mean) / stored) ** 2
        mean_error, var_error = true.errors(samples)
        noise = (mean_error**2 + (var_error / 2 / own) ** 2) / stored**2
        beyond = np.maximum(squares - 4 * noise, 0)
        roots = (np.sqrt(part[live].mean()) if live.any() else 0 for part in (squares, beyond))
        return cls(*(float(np.nan_to_num(root, nan=1e99, posinf=1e99)) for root in roots))
