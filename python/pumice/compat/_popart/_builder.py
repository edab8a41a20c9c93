"""Builds an ONNX model, with PopART's annotations as attributes of its nodes."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from pumice import graph
from pumice._files import replacing
from pumice.compat._popart._draft import DEFAULT_OPSET, Draft, annotate
from pumice.compat._popart._errors import as_popart_errors, require
from pumice.compat._popart._operators import AiGraphcore, AiOnnx
from pumice.compat._popart._tuning import ANNOTATIONS, NAMES

DEVICE, STAGE = "__ipu_number", "__pipeline_stage"
SERIALIZE_MODE, SERIALIZE_FACTOR = "__serialize_matmul_mode", "__serialize_matmul_factor"
SERIALIZE_PRECISION = "__serialize_matmul_precision"
_OPSETS = range(6, 12)


class TensorInfo:
    def __init__(self, arrayOrType: Any, shape: Sequence[int] | None = None) -> None:
        if shape is None:
            self._dtype, shape = arrayOrType.dtype, arrayOrType.shape
        elif not isinstance(arrayOrType, str):
            self._dtype = np.dtype(arrayOrType)
        else:
            types = dict(onnx.TensorProto.DataType.items())
            require(arrayOrType in types, f"TensorInfo: unknown type {arrayOrType!r}")
            self._dtype = helper.tensor_dtype_to_np_dtype(types[arrayOrType])
        self._shape = [int(size) for size in shape]

    def shape(self) -> list[int]:
        return list(self._shape)

    def data_type_lcase(self) -> str:
        return str(self._dtype)


class Builder(Draft):
    @as_popart_errors()
    def __init__(
        self,
        modelProtoOrFilename: bytes | str | os.PathLike[str] | None = None,
        opsets: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(modelProtoOrFilename, opsets)
        self.aiGraphcore = self.aiGraphcoreOpset1 = AiGraphcore(self)
        for version in _OPSETS:
            setattr(self, f"aiOnnxOpset{version}", AiOnnx(self, version))

    @property
    def aiOnnx(self) -> AiOnnx:
        return AiOnnx(self, self._opset or DEFAULT_OPSET)

    def __getattr__(self, name: str) -> Any:
        if name not in ANNOTATIONS:
            raise AttributeError(f"Pumice's adapter for popart does not provide 'Builder.{name}'")
        return lambda *_, **__: contextlib.nullcontext()

    def checkpointOutput(self, nodeOutputNames: Sequence[str]) -> list[str]:
        """Nothing is recomputed, so every tensor is a checkpoint already."""
        return list(nodeOutputNames)

    @contextlib.contextmanager
    def nameScope(self, name: str) -> Iterator[None]:
        outer, self._prefix = self._prefix, f"{self._prefix}{name}/"
        try:
            yield
        finally:
            self._prefix = outer

    def getNameScope(self, name: str = "") -> str:
        return self._prefix + name

    def reshape_const(
        self, aiOnnx: AiOnnx, args: Sequence[str], shape: Sequence[int], debugContext: str = ""
    ) -> str:
        sizes = aiOnnx.constant(np.array(shape, np.int64))
        reshaped: str = aiOnnx.reshape([args[0], sizes], debugContext=debugContext)
        return reshaped

    def addInputTensor(
        self,
        tensorInfo: TensorInfo | str,
        *more: Any,
        debugContext: Any = "",
        name: str = "",
        settings: Any = None,
    ) -> str:
        """Also `addInputTensor("FLOAT", shape, name)`. Either form takes `InputSettings` too."""
        given = [each for each in more if not isinstance(each, NAMES["InputSettings"])]
        if isinstance(tensorInfo, str):
            tensorInfo = TensorInfo(tensorInfo, given.pop(0))
        tensor = self._new_id(name or (given[0] if given else debugContext) or "input")
        # PopART's labels and indices are often unsigned, with which torch cannot compute.
        dtype = np.dtype(np.int32) if tensorInfo._dtype == np.uint32 else tensorInfo._dtype
        kind = helper.np_dtype_to_tensor_dtype(dtype)
        self._graph.input.append(helper.make_tensor_value_info(tensor, kind, tensorInfo._shape))
        return tensor

    def addInitializedInputTensor(
        self, initVal: NDArray[Any], debugContext: str = "init_input", name: str = ""
    ) -> str:
        require(initVal.dtype != np.uint32, "an initializer cannot be uint32; give it as int32")
        tensor = self.addInputTensor(TensorInfo(initVal), name or debugContext or "init_input")
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(initVal), tensor))
        return tensor

    def addOutputTensor(self, outputName: str) -> None:
        self._graph.output.append(self._inferred(outputName))

    def getInputTensorIds(self) -> list[str]:
        return [each.name for each in self._graph.input]

    def getOutputTensorIds(self) -> list[str]:
        return [each.name for each in self._graph.output]

    def setGraphName(self, name: str) -> None:
        self._graph.name = name

    def saveModelProto(self, fn: str | os.PathLike[str]) -> None:
        with replacing(Path(fn)) as file:
            file.write(self.getModelProto())

    def virtualGraph(self, nodeOutputNames: Any, value: int | None = None) -> Any:
        return self._place(DEVICE, nodeOutputNames, value)

    def pipelineStage(self, nodeOutputNames: Any, value: int | None = None) -> Any:
        return self._place(STAGE, nodeOutputNames, value)

    @as_popart_errors()
    def setSerializeMatMul(
        self,
        nodeOutputNames: Collection[str],
        mode: str,
        factor: int = 0,
        keep_precision: bool = False,
    ) -> None:
        for node in self._nodes(nodeOutputNames):
            require(node.op_type == "MatMul", f"{node.output[0]!r} is not the result of a MatMul")
            if mode != "none":
                graph.Serialization(mode, factor)
                annotate(node, SERIALIZE_MODE, mode)
                annotate(node, SERIALIZE_FACTOR, factor)
                annotate(node, SERIALIZE_PRECISION, int(keep_precision))

    def _place(self, key: str, tensors: Any, value: int | None) -> Any:
        if value is None:
            return self._scope(key, int(tensors))
        for node in self._nodes(tensors):
            annotate(node, key, int(value))
        return None

    @contextlib.contextmanager
    def _scope(self, key: str, value: int) -> Iterator[None]:
        outer = self._scopes
        self._scopes = outer | {key: value}
        try:
            yield
        finally:
            self._scopes = outer

    def _nodes(self, tensors: str | Collection[str]) -> list[onnx.NodeProto]:
        names = [tensors] if isinstance(tensors, str) else list(tensors)
        for name in names:
            require(name in self._producers, f"no node has the output {name!r}")
        return [self._producers[name] for name in names]
