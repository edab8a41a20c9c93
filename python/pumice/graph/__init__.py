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
from pumice.graph._losses import Loss
from pumice.graph._matmul import Serialization
from pumice.graph._model import Model, load
from pumice.graph._ops import supported_operators
from pumice.graph._optimizers import LAMB, SGD, Adam, ClipGroup
from pumice.graph._roles import WeightInfo
from pumice.graph._session import InferenceSession
from pumice.graph._training import StepResult, TrainingSession

__all__ = [
    "LAMB",
    "SGD",
    "Adam",
    "ClipGroup",
    "InferenceSession",
    "Loss",
    "Model",
    "ModelError",
    "Serialization",
    "StepResult",
    "TensorInfo",
    "TrainingSession",
    "WeightInfo",
    "load",
    "supported_operators",
]
