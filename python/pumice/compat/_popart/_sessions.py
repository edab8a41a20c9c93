"""PopART's sessions. As there, the host has a copy of the weights, apart from the device's."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pumice import graph
from pumice.compat._popart import _annotations
from pumice.compat._popart._data_flow import DataFlow, PyStepIO, PyWeightsIO
from pumice.compat._popart._draft import DEFAULT_GRAPH_NAME
from pumice.compat._popart._errors import as_popart_errors, require
from pumice.compat._popart._options import (
    DeviceInfo,
    InputShapeInfo,
    IrSerializationFormat,
    Patterns,
    SessionOptions,
)
from pumice.graph._internal import GRADIENT, as_tensor, converted, pinned_tensors


class Session:
    _native: graph.TrainingSession | graph.InferenceSession

    def __init__(
        self, source: Any, flow: DataFlow, device: DeviceInfo, options: SessionOptions | None
    ) -> None:
        options = options or SessionOptions()
        self._flow, self._model = flow, graph.load(source, split_aliases=[], tie_embeddings=False)
        self._model.set_trainable(_annotations.variables(self._model))
        self._weights = self._model._initializers()
        self._accumulation, self._replicas = (
            options.accumulationFactor,
            options.replicatedGraphCount,
        )
        require(min(self._accumulation, self._replicas) > 0, "factors and counts must be above 0")
        require(
            self._accumulation == 1 or options.enableGradientAccumulation,
            "an accumulationFactor above 1 needs enableGradientAccumulation",
        )
        require(
            self._replicas == 1 or options.enableReplicatedGraphs,
            "a replicatedGraphCount above 1 needs enableReplicatedGraphs",
        )
        stages = _annotations.stages(self._model, options, device)
        if options.enablePipelining:
            depth = self._accumulation if options.enableGradientAccumulation else flow._batches
            count = pinned_tensors(stages)[0]
            require(
                depth >= count, f"{count} pipeline stages need as many micro-batches, not {depth}"
            )
            kinds = [each._kind for each in flow._anchors.values()]
            require("EveryN" not in kinds, "the anchor type EveryN does not go with pipelining")
        self._layout: dict[str, Any] = {
            "stages": stages,
            "serialize": _annotations.serializations(self._model),
        }
        self._prepared = self._loaded = False
        self._host = {name: each.detach().clone() for name, each in self._weights.items()}

    def _measure(self, shapes: InputShapeInfo | None) -> None:
        """Runs the model once, which finds every tensor's shape and most faults."""
        self._example = {}
        for name, info in self._model.inputs.items():
            shape: Any = shapes.get(name).shape() if shapes and shapes.has(name) else info.shape
            require(
                shape is not None and all(isinstance(size, int) for size in shape),
                f"the input {name!r} has no fixed shape; give one in inputShapeInfo",
            )
            self._example[name] = torch.zeros(shape, dtype=info.dtype)
        self._signatures = self._native._rehearse(self._native._plan, self._example)
        self._kinds = {}
        for anchor in self._flow._anchors:
            dtype, shape = self._signatures[anchor.removeprefix(GRADIENT)]
            self._kinds[anchor] = (torch.empty(0, dtype=dtype).numpy().dtype, list(shape or ()))

    def prepareDevice(self) -> None:
        self._prepared = True

    def setRandomSeed(self, seedValue: int) -> None:
        self._native._seed = int(seedValue)

    def initAnchorArrays(self) -> dict[str, NDArray[Any]]:
        counts = (self._flow._batches, self._accumulation, self._replicas)
        return {
            name: np.zeros(self._flow._anchors[name]._prefix(*counts) + shape, dtype)
            for name, (dtype, shape) in self._kinds.items()
        }

    @as_popart_errors()
    def run(self, stepio: PyStepIO, debugName: str = "") -> None:
        require(self._prepared, "call prepareDevice before run")
        require(self._loaded, "call weightsFromHost before run")
        for name, array in self.initAnchorArrays().items():
            _require_fit("anchor", name, stepio._outputs.get(name), array.size, array.dtype)
        values = self._execute(self._micro_batches(stepio._inputs))
        for name, kind in self._flow._anchors.items():
            if kind._kind == "Final" and name in self._host:
                self._native.gather_weights()
                values[name] = [self._weights[name].detach()] * self._replicas
            array = stepio._outputs[name]
            chosen = kind._chosen(values[name], self._accumulation, self._replicas)
            array[...] = chosen.reshape(array.shape).numpy()

    def weightsFromHost(self) -> None:
        require(self._prepared, "call prepareDevice before weightsFromHost")
        self._upload()
        self._loaded = True

    def weightsToHost(self) -> None:
        require(self._prepared, "call prepareDevice before weightsToHost")
        if self._loaded:
            self._download()

    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        for array, weight in self._paired(weightsIo):
            array[...] = weight.reshape(array.shape).numpy()

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        writable = self._writable()
        for name in weightsIo._weights:
            require(name in writable, f"{name!r} is no weight, or is a constant one")
        for array, weight in self._paired(weightsIo):
            weight.copy_(as_tensor("weight", array).reshape(weight.shape))

    @as_popart_errors()
    def modelToHost(self, fn: str | os.PathLike[str]) -> None:
        self._model._check_destination(fn)
        if self._loaded:
            self._download()
        self._upload()
        known = self._weights.keys() - self._state_names()
        extra = {name: each for name, each in self._host.items() if name not in known}
        self._native._on_first(lambda: self._model._save_with(fn, extra))

    def _serializeIr(self, format: IrSerializationFormat) -> str:
        require(format is IrSerializationFormat.JSON, f"unknown format {format!r}")
        name = self._model._graph.name
        ops = json.loads(self._native._dump(self._signatures))["maingraph"]
        return json.dumps({"maingraph" if name in ("", DEFAULT_GRAPH_NAME) else name: ops})

    def _paired(self, io: PyWeightsIO) -> list[tuple[NDArray[Any], Tensor]]:
        for name, array in io._weights.items():
            require(name in self._host, f"the model has no weight {name!r}")
            weight = self._host[name].numpy()
            _require_fit("weight", name, array, weight.size, weight.dtype)
        return [(array, self._host[name]) for name, array in io._weights.items()]

    def _micro_batches(self, inputs: Mapping[str, Any]) -> list[dict[str, Tensor]]:
        count = self._flow._batches * self._accumulation * self._replicas
        feeds = {}
        for name, given in inputs.items():
            require(name in self._example or name in self._host, f"the model has no input {name!r}")
            tensor = as_tensor(name, given)
            one = self._example[name] if name in self._example else self._host[name]
            require(
                tensor.numel() == count * one.numel(),
                f"expected the input {name!r} to have {count * one.numel()} elements, which is "
                f"{count} of shape {list(one.shape)}, got shape {list(tensor.shape)}",
            )
            if name in self._example:
                feeds[name] = converted(name, tensor, one.dtype).reshape(count, *one.shape)
        return [{name: each[index] for name, each in feeds.items()} for index in range(count)]

    def _upload(self) -> None:
        names = self._writable() - self._state_names()
        self._native._assign({name: self._host[name] for name in names})

    def _download(self) -> None:
        self._native.gather_weights()
        for name in self._writable() - self._state_names():
            self._host[name].copy_(self._weights[name].detach())

    def _writable(self) -> set[str]:
        return {*self._model.trainable, *self._native._statistics(), *self._state_names()}

    def _state_names(self) -> set[str]:
        return set()

    def _execute(self, micro_batches: Sequence[dict[str, Tensor]]) -> dict[str, list[Tensor]]:
        """Each anchor's value in each micro-batch."""
        raise NotImplementedError


class InferenceSession(Session):
    _native: graph.InferenceSession

    @as_popart_errors()
    def __init__(
        self,
        fnModel: Any,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        options = userOptions or SessionOptions()
        require(not options.enableGradientAccumulation, "inference cannot accumulate gradients")
        super().__init__(fnModel, dataFlow, deviceInfo, options)
        self._constant = self._loaded = options.constantWeights
        self._native = graph.InferenceSession(
            self._model, outputs=dataFlow.anchors(), **self._layout
        )
        self._measure(inputShapeInfo)

    def _writable(self) -> set[str]:
        return set() if self._constant else super()._writable()

    def _execute(self, micro_batches: Sequence[dict[str, Tensor]]) -> dict[str, list[Tensor]]:
        results = self._native.run_many(micro_batches)
        return {name: [each[name] for each in results] for name in self._flow._anchors}


def _require_fit(kind: str, name: str, array: Any, size: int, dtype: Any) -> None:
    require(isinstance(array, np.ndarray), f"expected an array for the {kind} {name!r}")
    require(
        array.size == size and array.dtype == dtype and array.flags.writeable,
        f"expected a writable array of {size} {dtype} for the {kind} {name!r}, got {array.dtype} "
        f"of shape {list(array.shape)}",
    )
