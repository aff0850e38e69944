"""Call a layer as torch's tools do: compiled, exported, scripted, or through torch.func."""

from verification.subjects.transformations.base import Transformed
from verification.subjects.transformations.compiled import Compiled
from verification.subjects.transformations.functional import Checkpointed, Functional
from verification.subjects.transformations.programs import Exported, Folded, Onnx, Scripted

CALLS: dict[str, type[Transformed]] = {
    "compile": Compiled,
    "export": Exported,
    "onnx": Onnx,
    "script": Scripted,
    "func": Functional,
    "checkpoint": Checkpointed,
    "fold": Folded,
}
