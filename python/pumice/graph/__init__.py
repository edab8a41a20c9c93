"""Loads, trains and saves ONNX models."""

try:
    import onnx as _onnx  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "onnx":
        raise
    raise ModuleNotFoundError(
        "pumice.graph needs the onnx package: pip install 'pumice[onnx]'", name="onnx"
    ) from None

from pumice.graph._ir import ModelError, TensorInfo
from pumice.graph._model import Model, load
from pumice.graph._ops import supported_operators
from pumice.graph._roles import WeightInfo

__all__ = ["Model", "ModelError", "TensorInfo", "WeightInfo", "load", "supported_operators"]
