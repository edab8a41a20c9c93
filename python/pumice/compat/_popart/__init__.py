"""Graphcore's PopART sessions, on pumice.graph. See docs/popart.md."""

import pumice.graph  # noqa: F401  It names the extra, if onnx is missing.
from pumice.compat._popart import _tuning
from pumice.compat._popart._builder import Builder, TensorInfo
from pumice.compat._popart._data_flow import (
    AnchorReturnType,
    DataFlow,
    PyStepIO,
    PyWeightsIO,
)
from pumice.compat._popart._errors import popart_exception
from pumice.compat._popart._optimizers import (
    SGD,
    Adam,
    AdamMode,
    Adaptive,
    AdaptiveMode,
    ClipNormSettings,
    ConstSGD,
    OptimizerValue,
    WeightDecayMode,
)
from pumice.compat._popart._optimizers import Base as Optimizer
from pumice.compat._popart._options import (
    DeviceInfo,
    DeviceManager,
    InputShapeInfo,
    IrSerializationFormat,
    Patterns,
    PatternsLevel,
    ReductionType,
    SessionOptions,
    VirtualGraphMode,
)
from pumice.compat._popart._sessions import InferenceSession
from pumice.compat._popart._training import TrainingSession
from pumice.compat._popart._tuning import getLogger

__all__ = [
    "SGD",
    "Adam",
    "AdamMode",
    "Adaptive",
    "AdaptiveMode",
    "AnchorReturnType",
    "Builder",
    "ClipNormSettings",
    "ConstSGD",
    "DataFlow",
    "DeviceInfo",
    "DeviceManager",
    "InferenceSession",
    "InputShapeInfo",
    "IrSerializationFormat",
    "Optimizer",
    "OptimizerValue",
    "Patterns",
    "PatternsLevel",
    "PyStepIO",
    "PyWeightsIO",
    "ReductionType",
    "SessionOptions",
    "TensorInfo",
    "TrainingSession",
    "VirtualGraphMode",
    "WeightDecayMode",
    "getLogger",
    "popart_exception",
]
globals().update(_tuning.NAMES)
__all__ += _tuning.NAMES
