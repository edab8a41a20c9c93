"""An ONNX model in the making, to which a builder's operator sets add nodes."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from pumice import graph
from pumice.compat._popart._errors import popart_exception, require

DEFAULT_GRAPH_NAME = "BuilderGraph"
DEFAULT_OPSET = 10


class Draft:
    def __init__(
        self, source: bytes | str | os.PathLike[str] | None, opsets: Mapping[str, int] | None
    ) -> None:
        self._opset: int | None = None
        self._scopes: dict[str, int] = {}
        self._prefix = ""
        if source is None:
            self._model = helper.make_model(
                helper.make_graph([], DEFAULT_GRAPH_NAME, [], []), ir_version=6
            )
        else:
            self._model = graph.load(source, split_aliases=[], tie_embeddings=False).to_proto()
            self._opset = self._onnx_import().version
        self._graph = self._model.graph
        self._producers = {name: node for node in self._graph.node for name in node.output}
        self._ids = {each.name for each in (*self._graph.input, *self._graph.initializer)}
        self._ids.update(self._producers)
        if opsets and "ai.onnx" in opsets:
            self._fix_opset(opsets["ai.onnx"])

    def getTensorShape(self, id: str) -> list[int]:
        return [size.dim_value for size in self._inferred(id).type.tensor_type.shape.dim]

    def getTensorDtypeString(self, id: str) -> str:
        return str(helper.tensor_dtype_to_np_dtype(self._inferred(id).type.tensor_type.elem_type))

    def getModelProto(self) -> bytes:
        self._onnx_import().version = self._opset or DEFAULT_OPSET
        serialized: bytes = self._model.SerializeToString()
        return serialized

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
        name = self._prefix + name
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
            annotate(made, key, value)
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


def annotate(node: onnx.NodeProto, key: str, value: int | str) -> None:
    for old in [each for each in node.attribute if each.name == key]:
        node.attribute.remove(old)
    node.attribute.append(helper.make_attribute(key, value))
