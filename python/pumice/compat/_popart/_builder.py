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
from pumice.compat._popart._errors import as_popart_errors, popart_exception, require
from pumice.compat._popart._operators import AiGraphcore, AiOnnx

DEVICE, STAGE = "__ipu_number", "__pipeline_stage"
SERIALIZE_MODE, SERIALIZE_FACTOR = "__serialize_matmul_mode", "__serialize_matmul_factor"
SERIALIZE_PRECISION = "__serialize_matmul_precision"
DEFAULT_GRAPH_NAME = "BuilderGraph"
_DEFAULT_OPSET = 10
_OPSETS = range(6, 12)


class TensorInfo:
    def __init__(self, arrayOrType: Any, shape: Sequence[int] | None = None) -> None:
        if shape is None:
            self._dtype, shape = arrayOrType.dtype, arrayOrType.shape
        else:
            types = dict(onnx.TensorProto.DataType.items())
            require(arrayOrType in types, f"TensorInfo: unknown type {arrayOrType!r}")
            self._dtype = helper.tensor_dtype_to_np_dtype(types[arrayOrType])
        self._shape = [int(size) for size in shape]

    def shape(self) -> list[int]:
        return list(self._shape)

    def data_type_lcase(self) -> str:
        return str(self._dtype)


class Builder:
    @as_popart_errors()
    def __init__(
        self,
        modelProtoOrFilename: bytes | str | os.PathLike[str] | None = None,
        opsets: Mapping[str, int] | None = None,
    ) -> None:
        self._opset: int | None = None
        self._scopes: dict[str, int] = {}
        if modelProtoOrFilename is None:
            self._model = helper.make_model(
                helper.make_graph([], DEFAULT_GRAPH_NAME, [], []), ir_version=6
            )
        else:
            self._model = graph.load(modelProtoOrFilename, tie_embeddings=False).to_proto()
            self._opset = self._onnx_import().version
        self._graph = self._model.graph
        self._producers = {name: node for node in self._graph.node for name in node.output}
        self._ids = {each.name for each in (*self._graph.input, *self._graph.initializer)}
        self._ids.update(self._producers)
        if opsets and "ai.onnx" in opsets:
            self._fix_opset(opsets["ai.onnx"])
        self.aiGraphcore = self.aiGraphcoreOpset1 = AiGraphcore(self)
        for version in _OPSETS:
            setattr(self, f"aiOnnxOpset{version}", AiOnnx(self, version))

    @property
    def aiOnnx(self) -> AiOnnx:
        return AiOnnx(self, self._opset or _DEFAULT_OPSET)

    def reshape_const(
        self, aiOnnx: AiOnnx, args: Sequence[str], shape: Sequence[int], debugContext: str = ""
    ) -> str:
        sizes = aiOnnx.constant(np.array(shape, np.int64))
        reshaped: str = aiOnnx.reshape([args[0], sizes], debugContext=debugContext)
        return reshaped

    def addInputTensor(
        self, tensorInfo: TensorInfo | str, debugContext: Any = "input", name: str = ""
    ) -> str:
        """Also `addInputTensor("FLOAT", shape, name)`."""
        if isinstance(tensorInfo, str):
            tensorInfo, debugContext = TensorInfo(tensorInfo, debugContext), ""
        tensor = self._new_id(name or debugContext or "input")
        kind = helper.np_dtype_to_tensor_dtype(tensorInfo._dtype)
        self._graph.input.append(helper.make_tensor_value_info(tensor, kind, tensorInfo._shape))
        return tensor

    def addInitializedInputTensor(
        self, initVal: NDArray[Any], debugContext: str = "init_input", name: str = ""
    ) -> str:
        tensor = self.addInputTensor(TensorInfo(initVal), name or debugContext or "init_input")
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(initVal), tensor))
        return tensor

    def addOutputTensor(self, outputName: str) -> None:
        self._graph.output.append(self._inferred(outputName))

    def getInputTensorIds(self) -> list[str]:
        return [each.name for each in self._graph.input]

    def getOutputTensorIds(self) -> list[str]:
        return [each.name for each in self._graph.output]

    def getTensorShape(self, id: str) -> list[int]:
        return [size.dim_value for size in self._inferred(id).type.tensor_type.shape.dim]

    def getTensorDtypeString(self, id: str) -> str:
        return str(helper.tensor_dtype_to_np_dtype(self._inferred(id).type.tensor_type.elem_type))

    def setGraphName(self, name: str) -> None:
        self._graph.name = name

    def getModelProto(self) -> bytes:
        self._onnx_import().version = self._opset or _DEFAULT_OPSET
        serialized: bytes = self._model.SerializeToString()
        return serialized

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
                _annotate(node, SERIALIZE_MODE, mode)
                _annotate(node, SERIALIZE_FACTOR, factor)
                _annotate(node, SERIALIZE_PRECISION, int(keep_precision))

    def _place(self, key: str, tensors: Any, value: int | None) -> Any:
        if value is None:
            return self._scope(key, int(tensors))
        for node in self._nodes(tensors):
            _annotate(node, key, int(value))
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

    def _fix_opset(self, version: int) -> None:
        require(
            self._opset in (None, version),
            f"the model uses ONNX's opset {self._opset}, and cannot also use opset {version}",
        )
        self._opset = version

    def _onnx_import(self) -> onnx.OperatorSetIdProto:
        imports: Sequence[onnx.OperatorSetIdProto] = self._model.opset_import
        return next(each for each in imports if each.domain in ("", "ai.onnx"))

    def _new_id(self, name: str) -> str:
        tensor, suffix = name, 0
        while tensor in self._ids:
            suffix += 1
            tensor = f"{name}/{suffix}"
        self._ids.add(tensor)
        return tensor

    def _add(
        self,
        op_type: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        context: str,
        count: int = 1,
    ) -> list[str]:
        require(not isinstance(inputs, str), f"{op_type}: expected a list of tensors")
        for name in inputs:
            require(not name or name in self._ids, f"{op_type}: unknown tensor {name!r}")
        outputs = [self._new_id(f"{context or op_type}:{index}") for index in range(count)]
        made = helper.make_node(op_type, inputs, outputs, context, **attributes)
        # These come last, since onnxruntime takes a Constant's first attribute for its value.
        for key, value in self._scopes.items():
            _annotate(made, key, value)
        self._graph.node.append(made)
        self._producers |= dict.fromkeys(outputs, self._graph.node[-1])
        return outputs

    def _inferred(self, tensor: str) -> onnx.ValueInfoProto:
        require(tensor in self._ids, f"unknown tensor {tensor!r}")
        try:
            inferred = onnx.shape_inference.infer_shapes(
                self.getModelProto(), strict_mode=True
            ).graph
        except onnx.shape_inference.InferenceError as error:
            raise popart_exception(str(error)) from None
        infos = (*inferred.input, *inferred.value_info, *inferred.output)
        known = {each.name: each for each in infos} | {
            each.name: helper.make_tensor_value_info(each.name, each.data_type, each.dims)
            for each in inferred.initializer
        }
        return known.get(tensor, onnx.ValueInfoProto(name=tensor))


def _annotate(node: onnx.NodeProto, key: str, value: int | str) -> None:
    for old in [each for each in node.attribute if each.name == key]:
        node.attribute.remove(old)
    node.attribute.append(helper.make_attribute(key, value))
