"""Flax nnx layers."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from verification.subjects.drive.adapter import Adapter

# Compiling takes far longer than running here, since nearly every case has a new shape.
jax.config.update("jax_disable_most_optimizations", True)


def on_cpu(method: Callable[..., Any]) -> Any:
    """JAX would choose a GPU, and adapters are checked as running on the CPU."""

    @wraps(method)
    def placed(*args: Any, **kwargs: Any) -> Any:
        with jax.default_device("cpu"):
            return method(*args, **kwargs)

    return placed


class FlaxAdapter(Adapter):
    layer_class: ClassVar[Any]

    @on_cpu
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
        options |= {} if affine else {"use_scale": False}
        options |= {} if affine and bias else {"use_bias": False}
        given = {name: value for name, value in options.items() if value is not None}
        self.layer = self.layer_class(channels, rngs=nnx.Rngs(0), **{**given, **args})

    @on_cpu
    def forward(self, x: np.ndarray, training: bool) -> np.ndarray:
        return np.asarray(_forward(self.layer, x.astype(np.float32), training))

    def get_state(self) -> dict[str, np.ndarray]:
        return _by_name(nnx.state(self.layer))

    @on_cpu
    def set_state(self, state: dict[str, np.ndarray]) -> None:
        for path, node in nnx.iter_graph(self.layer):
            if isinstance(node, nnx.Variable) and _name(path) in state:
                node.set_value(
                    jax.device_put(state[_name(path)].reshape(node.shape).astype(node.dtype))
                )

    @on_cpu
    def gradients(self, x: np.ndarray, dy: np.ndarray, training: bool) -> dict[str, np.ndarray]:
        parameters, dx = _gradients(
            self.layer, x.astype(np.float32), dy.astype(np.float32), training
        )
        return {"input": np.asarray(dx), **_by_name(parameters)}

    def save(self) -> Any:
        return nnx.to_pure_dict(nnx.state(self.layer))

    @on_cpu
    def restore(self, saved: Any) -> None:
        state = nnx.state(self.layer)
        nnx.replace_by_pure_dict(state, saved)
        nnx.update(self.layer, state)


# Compiled whole, as models are: op by op, each new shape would compile dozens of kernels.
@nnx.jit(static_argnums=2)
def _forward(layer: Any, x: jax.Array, training: bool) -> Any:
    return layer(x, use_running_average=not training)


@nnx.jit(static_argnums=3)
def _gradients(layer: Any, x: jax.Array, dy: jax.Array, training: bool) -> Any:
    def loss(layer: Any, x: jax.Array) -> Any:
        return jnp.sum(layer(x, use_running_average=not training) * dy)

    return nnx.grad(loss, argnums=(0, 1))(layer, x)


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _by_name(state: Any) -> dict[str, np.ndarray]:
    return {_name(path): np.asarray(variable[...]) for path, variable in nnx.to_flat_state(state)}
