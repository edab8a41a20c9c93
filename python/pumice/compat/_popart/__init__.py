"""Graphcore's PopART sessions, on pumice.graph. See docs/popart.md."""

import pumice.graph  # noqa: F401  It names the extra, if onnx is missing.
from pumice.compat._popart._builder import Builder, TensorInfo
from pumice.compat._popart._data_flow import (
    AnchorReturnType,
    DataFlow,
    PyStepIO,
    PyWeightsIO,
    reservedGradientPrefix,
)
from pumice.compat._popart._errors import popart_exception
from pumice.compat._popart._optimizers import (
    SGD,
    Adam,
    AdamMode,
    ClipNormSettings,
    ConstSGD,
    WeightDecayMode,
)
from pumice.compat._popart._options import (
    AccumulateOuterFragmentSchedule,
    AccumulateOuterFragmentSettings,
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

__all__ = [
    "SGD",
    "AccumulateOuterFragmentSchedule",
    "AccumulateOuterFragmentSettings",
    "Adam",
    "AdamMode",
    "AnchorReturnType",
    "Builder",
    "ClipNormSettings",
    "ConstSGD",
    "DataFlow",
    "DeviceManager",
    "InferenceSession",
    "InputShapeInfo",
    "IrSerializationFormat",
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
    "popart_exception",
    "reservedGradientPrefix",
]
