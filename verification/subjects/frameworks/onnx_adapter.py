"""ONNX Runtime's BatchNormalization operator, opset 15."""

from functools import cache
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from verification.subjects.drive.adapter import Adapter

STATE = {"scale": 1.0, "B": 0.0, "input_mean": 0.0, "input_var": 1.0}


class OnnxRuntime(Adapter):
    """The operator holds no state, so the adapter does. It has no gradients."""

    def __init__(
        self,
        channels: int,
        rank: int,
        dtype: str,
        eps: float | None = None,
        momentum: float | None = None,
    ) -> None:
        self.eps, self.momentum = eps, momentum
        self.state = {name: np.full(channels, value, np.float32) for name, value in STATE.items()}

    def forward(self, x: np.ndarray, training: bool) -> np.ndarray:
        session = _session(training, self.eps, self.momentum)
        y, *statistics = session.run(None, {"X": x.astype(np.float32), **self.state})
        self.state |= zip(("input_mean", "input_var"), statistics, strict=False)
        return np.asarray(y)

    def get_state(self) -> dict[str, np.ndarray]:
        return self.state

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self.state |= {name: values.astype(np.float32) for name, values in state.items()}


@cache
def _session(training: bool, eps: float | None, momentum: float | None) -> Any:
    inputs, outputs = ["X", *STATE], ["Y", "running_mean", "running_var"][: 3 if training else 1]
    given = {"epsilon": eps, "momentum": momentum}
    attributes: dict[str, Any] = {k: float(v) for k, v in given.items() if v is not None}
    node = helper.make_node(
        "BatchNormalization", inputs, outputs, training_mode=int(training), **attributes
    )
    ins, outs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        for names in (inputs, outputs)
    )
    model = helper.make_model_gen_version(
        helper.make_graph([node], "batch_norm", ins, outs),
        opset_imports=[helper.make_opsetid("", 15)],
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
