"""Adapters for other frameworks. Each is imported only when a target needs it."""

import importlib
import sys
from typing import Any

EXTRAS = {"keras": "keras", "flax": "flax", "jax": "flax", "onnx": "onnx", "onnxruntime": "onnx"}
# The module and name of a framework's base class, and the adapter for its subclasses.
BASES = (
    ("keras.layers", "Layer", "keras_adapter", "KerasAdapter"),
    ("flax.nnx", "Module", "flax_adapter", "FlaxAdapter"),
)


def adapted(factory: Any) -> Any:
    """An adapter class for a Keras or Flax layer class; anything else as it is."""
    for framework, base, module, name in BASES:
        loaded = sys.modules.get(framework)
        if loaded and isinstance(factory, type) and issubclass(factory, getattr(loaded, base)):
            adapter = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return type(factory.__name__, (adapter,), {"layer_class": factory})
    return factory


def install_hint(error: BaseException) -> str:
    missing = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
    if missing not in EXTRAS:
        return ""
    return f"\nInstall it with: pip install 'bnverify[{EXTRAS[missing]}]'"
