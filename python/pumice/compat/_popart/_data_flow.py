"""What goes into a run and what comes out."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from pumice.compat._popart._errors import require
from pumice.compat._popart._tuning import NAMES

_KINDS = {name.lower(): name for name in ("All", "Final", "Sum", "EveryN")}


class AnchorReturnType:
    """`tileSet` and `exchangeStrategy` only tune an IPU."""

    def __init__(
        self,
        anchorReturnTypeString: str,
        returnPeriod: Any = None,
        tileSet: Any = None,
        exchangeStrategy: Any = None,
    ) -> None:
        if isinstance(returnPeriod, NAMES["TileSet"]):
            returnPeriod = None
        kind = anchorReturnTypeString.lower()
        require(kind in _KINDS, f"invalid anchor return type {anchorReturnTypeString!r}")
        self._kind = _KINDS[kind]
        if self._kind == "EveryN":
            require((returnPeriod or 0) > 0, "EveryN needs a return period above 0")
        else:
            require(returnPeriod is None, f"{self._kind} takes no return period")
        self._period = returnPeriod or 1

    def _prefix(self, batches: int, accumulation: int, replicas: int) -> list[int]:
        whole = self._kind in ("All", "EveryN")
        sizes = [batches // self._period, accumulation, replicas] if whole else [replicas]
        return [size for size in sizes if size != 1]

    def _chosen(self, values: Sequence[Tensor], accumulation: int, replicas: int) -> Tensor:
        """From the tensor's value in each micro-batch of a run."""
        if self._kind == "Final":
            return torch.stack(list(values[-replicas:]))
        stacked: Tensor = torch.stack(list(values)).unflatten(0, (-1, accumulation, replicas))
        if self._kind == "Sum":
            return stacked.sum((0, 1))
        return stacked[self._period - 1 :: self._period]


class DataFlow:
    def __init__(
        self,
        batchesPerStep: int,
        anchorTensors: Mapping[str, AnchorReturnType] | Sequence[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorIds: Sequence[str] = (),
    ) -> None:
        require(not (anchorTensors and anchorIds), "expected anchorTensors or anchorIds, not both")
        require(batchesPerStep > 0, f"expected batchesPerStep above 0, got {batchesPerStep}")
        if anchorIds or not isinstance(anchorTensors, Mapping):
            anchorTensors = dict.fromkeys(
                anchorTensors or anchorIds, anchorReturnType or AnchorReturnType("All")
            )
        self._batches, self._anchors = batchesPerStep, dict(anchorTensors)
        for name, kind in self._anchors.items():
            require(isinstance(kind, AnchorReturnType), f"{name!r} needs an AnchorReturnType")
            require(
                batchesPerStep % kind._period == 0,
                f"the return period {kind._period} of {name!r} does not divide {batchesPerStep}",
            )

    def batchesPerStep(self) -> int:
        return self._batches

    def anchors(self) -> list[str]:
        return list(self._anchors)

    def isAnchored(self, tensor: str) -> bool:
        return tensor in self._anchors

    def nAnchors(self) -> int:
        return len(self._anchors)


class PyStepIO:
    def __init__(self, inputs: Mapping[str, Any], outputs: Mapping[str, NDArray[Any]]) -> None:
        self._inputs, self._outputs = dict(inputs), dict(outputs)

    def enableRuntimeAsserts(self, enable: bool) -> None:
        """Sizes are always checked."""


class PyWeightsIO:
    def __init__(self, weights: Mapping[str, NDArray[Any]]) -> None:
        self._weights = dict(weights)
