"""Session options, patterns and devices."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pumice.compat._popart._errors import require
from pumice.compat._popart._tuning import IpuOptions


class ReductionType(enum.Enum):
    Sum = 0
    Mean = 1
    NoReduction = 2


class VirtualGraphMode(enum.Enum):
    Off = 0
    Manual = 1
    Auto = 2
    ExecutionPhases = 3


class IrSerializationFormat(enum.Enum):
    JSON = 0


class PatternsLevel(enum.Enum):
    NoPatterns = 0
    Minimal = 1
    Default = 2
    All = 3


@dataclass(slots=True)
class SessionOptions(IpuOptions):  # type: ignore[misc]
    """The options that change a result. Setting one that neither class has raises."""

    enableGradientAccumulation: bool = False
    accumulationFactor: int = 1
    accumulationAndReplicationReductionType: ReductionType = ReductionType.Sum
    enableReplicatedGraphs: bool = False
    replicatedGraphCount: int = 1
    enablePipelining: bool = False
    virtualGraphMode: VirtualGraphMode = VirtualGraphMode.Off
    constantWeights: bool = True


_PATTERNS = frozenset(
    """
    Atan2Arg0GradOp Atan2Arg1GradOp ConvDataGrad ConvFlipWeightsDoubleFlip ConvFlipWeightsGradOp
    ConvTranspose CosGradOp CoshOp DecomposeBinaryConstScalar DivArg0GradOp DivArg1GradOp ExpGradOp
    ExpandCast Expm1GradOp FmodArg0GradOp GemmDecomposition InPlace InitAccumulate LSTMOp
    LambSerialisedWeight Log1pGradOp LogGradOp LoopScanOut MatMulLhsGradOp MatMulOp MatMulRhsGradOp
    MulArgGradOp NegativeOneScale NlllWithSoftMaxGradDirect NlllWithSoftmaxGradDirect OpToIdentity
    OpToReshape PackedDataBlock PadSum PostNRepl PowArg0GradOp PowArg1GradOp PreUniRepl
    RandomNormalLikeOpPattern RandomUniformLikeOpPattern ReciprocalGradOp
    RemoveUnnecessaryLossGradCast ScanToLoop SinGradOp SoftMaxGradDirect SoftmaxGradDirect
    SplitGather SplitGradOpToConcat SplitOp SqrtGradOp SubtractArg1GradOp SumToAdd TanToSinOverCos
    TiedGather TiedGatherAccumulate TransposeToIdentityOrReshapePattern
    UpdateInplacePrioritiesForIpu UpsampleToResize ViewSimplifyPattern ZerosLikeOpPattern
    """.split()  # noqa: SIM905
)


class Patterns:
    """PopART's graph rewrites. None changes a result, so their names are only checked."""

    def __init__(
        self, patterns: Sequence[str] | PatternsLevel = (), *, level: PatternsLevel | None = None
    ) -> None:
        for name in () if isinstance(patterns, PatternsLevel) else patterns:
            self.enablePattern(name, True)

    def enablePattern(self, name: str, enable: bool) -> "Patterns":
        require(name in _PATTERNS, f"Patterns: unknown pattern {name!r}")
        return self

    def enableRuntimeAsserts(self, enable: bool) -> "Patterns":
        return self


class InputShapeInfo:
    """Shapes for inputs whose sizes the model leaves open."""

    def __init__(self) -> None:
        self._infos: dict[str, Any] = {}

    def add(self, tensorId: str, info: Any) -> None:
        self._infos[tensorId] = info

    def get(self, tensorId: str) -> Any:
        require(self.has(tensorId), f"InputShapeInfo has no shape for {tensorId!r}")
        return self._infos[tensorId]

    def has(self, tensorId: str) -> bool:
        return tensorId in self._infos


@dataclass(frozen=True)
class DeviceInfo:
    """The host. `numIpus` is None where any number of virtual graphs fits."""

    numIpus: int | None = None

    def __enter__(self) -> "DeviceInfo":
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def detach(self) -> None:
        """The host needs no releasing."""


class DeviceManager:
    """Every device is the host, so how an IPU would be chosen and attached does not matter."""

    def acquireAvailableDevice(self, numIpus: int = 1, *_: Any, **__: Any) -> DeviceInfo:
        return self.createIpuModelDevice({"numIPUs": numIpus})

    tryAcquireAvailableDevice = acquireAvailableDevice

    def enumerateDevices(
        self, pattern: Any = None, numIpus: int = 1, *_: Any, **__: Any
    ) -> list[DeviceInfo]:
        return [self.acquireAvailableDevice(numIpus)]

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """The host is always attached."""

    def createCpuDevice(self) -> DeviceInfo:
        return DeviceInfo()

    def createIpuModelDevice(self, options: Mapping[str, Any]) -> DeviceInfo:
        known = ("numIPUs", "tilesPerIPU", "compileIPUCode", "ipuVersion")
        for name in options:
            require(name in known, f"createIpuModelDevice: unknown option {name!r}")
        count = int(options.get("numIPUs", 1))
        require(count >= 1, f"createIpuModelDevice: expected numIPUs above 0, got {count}")
        return DeviceInfo(count)
