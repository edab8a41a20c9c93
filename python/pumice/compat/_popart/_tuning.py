"""PopART's names that only tune, place or profile an IPU program. They exist, and do nothing."""

import copy
import enum
import functools
import logging
from dataclasses import field, make_dataclass
from typing import Any

_PACKAGE = __name__.rpartition(".")[0]

_ENUMS: dict[str, Any] = {
    "AccumulateOuterFragmentSchedule": "Scheduler Serial OverlapCycleOptimized "
    "OverlapMemoryOptimized",
    "AutodiffStitchStrategy": "RecomputeMinimal RecomputeAllNonInputs AddFwdOutputs "
    "SafeAddFwdOutputs",
    "BatchSerializationBatchSchedule": "Scheduler Isomorphic OverlapOnIo OverlapOnCompute",
    "BatchSerializationMethod": "UnrollDynamic UnrollStatic Loop",
    "BatchSerializationTransformContext": {"Fwd": 0, "Bwd": 1, "Forward": 0, "Backward": 1},
    "DataType": "UINT8 INT8 UINT16 INT16 INT32 INT64 UINT32 UINT64 BOOL FLOAT FLOAT16 BFLOAT16 "
    "DOUBLE COMPLEX64 COMPLEX128 STRING UNDEFINED",
    "DeviceConnectionType": "Always OnDemand Never",
    "DeviceSelectionCriterion": "First Random",
    "DeviceType": "IpuModel Cpu Ipu OfflineIpu Sim",
    "DotCheck": "Fwd0 Fwd1 Bwd0 PreAlias Final",
    "ExchangeStrategy": "JustInTime OverlapInnerLoop OverlapLoops OverlapStep",
    "ExecutionPhaseIOSchedule": "Preload OnDemand",
    "ExecutionPhaseSchedule": "Interleaving Batch BatchClusteredIO",
    "Instrumentation": "Outer Inner",
    "MeanReductionStrategy": "Running Post PostAndLoss",
    "MergeVarUpdateType": "Off All AutoLoose AutoTight",
    "RecomputationType": "NoRecompute Standard NormOnly RecomputeAll Pipeline",
    "RecomputeType": "Undefined Checkpoint Recompute Recomputed",
    "ReplicatedTensorSharding": "Off On",
    "SGDAccumulatorAndMomentum": "Combined Separate",
    "SubgraphCopyingStrategy": "OnEnterAndExit JustInTime",
    "SyncPattern": "Full SinglePipeline ReplicaAndLadder",
    "TensorStorage": "OnChip OffChip",
    "TileSet": "Compute IO",
}
# By the names under which the package exports them.
NAMES: dict[str, Any] = {
    name: enum.Enum(name, members, module=_PACKAGE, start=0) for name, members in _ENUMS.items()
}


def _record(name: str, **defaults: Any) -> Any:
    """Adds a class with only these fields, and returns an instance with their defaults."""
    fields = [
        (key, Any, field(default_factory=functools.partial(copy.deepcopy, value)))
        for key, value in defaults.items()
    ]
    NAMES[name] = make_dataclass(name, fields, slots=True, kw_only=name == "_IpuOptions")
    NAMES[name].__module__ = _PACKAGE
    return NAMES[name]()


def _all(value: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


_LOCATION = _record(
    "TensorLocationSettings",
    location=_record(
        "TensorLocation",
        storage=NAMES["TensorStorage"].OnChip,
        **_all(NAMES["TileSet"].Compute, "loadTileSet storageTileSet"),
        replicatedTensorSharding=NAMES["ReplicatedTensorSharding"].Off,
    ),
    minElementsForOffChip=2,
    minElementsForReplicatedTensorSharding=8192,
)
_record(
    "InputSettings",
    tileSet=NAMES["TileSet"].Compute,
    exchangeStrategy=NAMES["ExchangeStrategy"].JustInTime,
)
_record(
    "_IpuOptions",
    **_all(
        False,
        """aliasZeroCopy decomposeGradSum disableGradAccumulationTensorStreams dotOpNames
        enableEngineCaching enableExplicitMainLoops enableFloatingPointChecks
        enableLoadAndOffloadRNGState enableNonStableSoftmax enableStableNorm
        enableStochasticRounding explicitPipelining explicitRecomputation
        exportPoplarComputationGraph
        exportPoplarVertexGraph groupHostSync instrumentWithHardwareCycleCounter opxAliasChecking
        opxModifyChecking scheduleNonWeightUpdateGradientConsumersEarly useHostCopyOps""",
    ),
    **_all(
        True,
        """compileEngine delayVarUpdates enableFullyConnectedPass enableGroupedMatmuls
        enableMergeExchange enableOutlining enableOutliningCopyCostPruning enablePrefetchDatastreams
        enableSupportedDataTypeCasting rearrangeAnchorsOnHost separateCallOpPdfs
        strictOpVersions""",
    ),
    **_all(
        {},
        """bufferingDepthMap convolutionOptions engineOptions gclOptions lstmOptions matmulOptions
        prefetchBufferingDepthMap reportOptions tensorLocationSettingsOverride""",
    ),
    **_all(
        _LOCATION,
        """accumulatorTensorLocationSettings activationTensorLocationSettings
        optimizerStateTensorLocationSettings weightTensorLocationSettings""",
    ),
    **_all(set(), "dotChecks hardwareInstrumentations"),
    **_all("", "logDir partialsTypeMatMuls serializedPoprithmsShiftGraphsDir"),
    **_all(1, "defaultBufferingDepth defaultPrefetchBufferingDepth outlineThreshold"),
    **_all(10**9, "swapLimitScheduler timeLimitScheduler"),
    autoRecomputation=NAMES["RecomputationType"].NoRecompute,
    cachePath="session_cache",
    finalDotOp=10000,
    firstDotOp=0,
    kahnTieBreaker="greedy",
    meanAccumulationAndReplicationReductionStrategy=NAMES["MeanReductionStrategy"].Post,
    mergeVarUpdate=NAMES["MergeVarUpdateType"].Off,
    mergeVarUpdateMemThreshold=1000000,
    numIOTiles=0,
    outlineSequenceBreakCost=10000.0,
    subgraphCopyingStrategy=NAMES["SubgraphCopyingStrategy"].OnEnterAndExit,
    transitiveClosureOptimizationThreshold=100000,
    accumulateOuterFragmentSettings=_record(
        "AccumulateOuterFragmentSettings",
        schedule=NAMES["AccumulateOuterFragmentSchedule"].Serial,
        excludedVirtualGraphs=(),
    ),
    autodiffSettings=_record(
        "AutodiffSettings", stitchStrategy=NAMES["AutodiffStitchStrategy"].RecomputeAllNonInputs
    ),
    batchSerializationSettings=_record(
        "BatchSerializationSettings",
        factor=0,
        **_all(
            True,
            "concatOnVirtualGraphChange concatOnExecutionPhaseChange concatOnPipelineStageChange",
        ),
        transformContext=NAMES["BatchSerializationTransformContext"].Fwd,
        method=NAMES["BatchSerializationMethod"].UnrollDynamic,
        batchSchedule=NAMES["BatchSerializationBatchSchedule"].Isomorphic,
    ),
    executionPhaseSettings=_record(
        "ExecutionPhaseSettings",
        phases=1,
        stages=2,
        **_all(
            NAMES["ExecutionPhaseIOSchedule"].Preload,
            "weightIOSchedule activationIOSchedule optimizerStateIOSchedule accumulatorIOSchedule",
        ),
        schedule=NAMES["ExecutionPhaseSchedule"].Interleaving,
    ),
)
IpuOptions: Any = NAMES.pop("_IpuOptions")

# The builder's methods that annotate operations. Most also serve as context managers.
ANNOTATIONS = frozenset(
    """executionPhase outlineAttributes outputTensorLocation recomputeOutput
    recomputeOutputInBackwardPass schedulePriority setAvailableMemoryProportion
    setInplacePreferences setPartialsType""".split()  # noqa: SIM905
)

# What `reservedAcclPrefix` and its like return: the starts of the names of PopART's own tensors.
PREFIXES = {
    name: f"{name}___"
    for name in "Accl Accl1 Accl2 Accl3 Accum AdamUpdater Gradient LambR1Sq LambR2Sq RemoteArg "  # noqa: SIM905
    "Restored Stashed Step UpdatedVar".split()
} | {
    "AcclFinalOut": "AcclOutOfAcclUpdate___",
    "AcclToReduce": "AcclIntoReduce___",
    "AcclToUpdate": "AcclIntoUpdate___",
    "LossScaling": "lossScaling_",
    "RandomSeed": "randomSeed___",
}
PREFIXES |= {
    scope + name: f"{name[0].lower()}{name[1:]}___{scope.lower()}___"
    for scope in ("Default", "Specific")
    for name in """AdamBeta1 AdamBeta2 AdamEps DampeningScaleFactor1 LearningRate LossScaling
    MaxWeightNorm ScaledLearningRate0 ScaledLearningRate1 ScaledMomentum1 ScaledWeightDecay1 Step
    WeightDecay WeightDecayScaleFactor0""".split()  # noqa: SIM905
}
NAMES |= {f"reserved{name}Prefix": functools.partial(str, text) for name, text in PREFIXES.items()}


class Logger(logging.LoggerAdapter):  # type: ignore[type-arg]
    """Python's logger, with PopART's names for the levels. The adapter itself logs nothing."""

    def setLevel(self, level: int | str) -> None:
        names = {"TRACE": "DEBUG", "ERR": "ERROR", "OFF": logging.CRITICAL + 1}
        self.logger.setLevel(names.get(str(level), level))

    warn = logging.LoggerAdapter.warning


def getLogger(name: str = "all") -> Logger:
    return Logger(logging.getLogger("popart" if name == "all" else f"popart.{name}"))
