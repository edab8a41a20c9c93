"""Loads, trains and saves ONNX models."""

from pumice import _extras

_extras.require("pumice.graph", "onnx", "onnx", "numpy")

# ruff: noqa: E402

from pumice.graph._ir import ModelError, TensorInfo
from pumice.graph._load.roles import WeightInfo
from pumice.graph._model import Model, load
from pumice.graph._ops import supported_operators
from pumice.graph._train.losses import Loss
from pumice.graph._train.matmul import Serialization
from pumice.graph._train.optimizers import LAMB, SGD, Adam, ClipGroup
from pumice.graph._train.session import InferenceSession
from pumice.graph._train.training import StepResult, TrainingSession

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
