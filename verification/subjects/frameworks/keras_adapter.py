"""Keras 3 layers, on the torch back end."""

from typing import Any, ClassVar

import keras
import numpy as np
import torch

from verification.common.errors import UsageError
from verification.reference.precision import PRECISIONS
from verification.subjects.drive.adapter import Adapter
from verification.subjects.drive.placement import to_array

if keras.backend.backend() != "torch":
    raise UsageError(f"Keras runs on {keras.backend.backend()}; set KERAS_BACKEND=torch")

POLICIES = {
    "float32": "float32",
    "float16_mixed": "mixed_float16",
    "bfloat16_mixed": "mixed_bfloat16",
}


class KerasAdapter(Adapter):
    layer_class: ClassVar[Any]
    dtypes = tuple(POLICIES)

    def __init__(
        self,
        channels: int,
        rank: int,
        dtype: str,
        eps: float | None = None,
        momentum: float | None = None,
        affine: bool = True,
        bias: bool = True,
        **args: Any,
    ) -> None:
        options = {"epsilon": eps, "momentum": momentum}
        options |= {} if affine else {"scale": False}
        options |= {} if affine and bias else {"center": False}
        given = {name: value for name, value in options.items() if value is not None}
        self.dtype = getattr(torch, PRECISIONS[dtype].data.name)
        with keras.device("cpu"):
            self.layer = self.layer_class(**{"dtype": POLICIES[dtype], **given, **args})
            shape: list[int | None] = [None] * rank
            shape[getattr(self.layer, "axis", -1)] = channels
            self.layer.build(tuple(shape))

    def _call(self, x: torch.Tensor, training: bool) -> Any:
        with keras.device("cpu"):
            return self.layer(x, training=training)

    def forward(self, x: np.ndarray, training: bool) -> np.ndarray:
        return to_array(self._call(torch.tensor(x, dtype=self.dtype), training))

    def get_state(self) -> dict[str, np.ndarray]:
        return {weight.name: to_array(weight.value) for weight in self.layer.weights}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        for weight in self.layer.weights:
            if weight.name in state:
                weight.assign(state[weight.name].reshape(weight.shape))

    def gradients(self, x: np.ndarray, dy: np.ndarray, training: bool) -> dict[str, np.ndarray]:
        leaves = {"input": torch.tensor(x, dtype=self.dtype, requires_grad=True)}
        leaves |= {weight.name: weight.value for weight in self.layer.trainable_weights}
        y = self._call(leaves["input"], training)
        found = torch.autograd.grad(y, list(leaves.values()), torch.tensor(dy, dtype=y.dtype))
        return dict(zip(leaves, map(to_array, found), strict=True))

    def save(self) -> dict[str, Any]:
        store: dict[str, Any] = {}
        self.layer.save_own_variables(store)
        return {key: keras.ops.convert_to_numpy(value).copy() for key, value in store.items()}

    def restore(self, saved: dict[str, Any]) -> None:
        self.layer.load_own_variables(saved)
