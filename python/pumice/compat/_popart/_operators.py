"""`builder.aiOnnx` and `builder.aiGraphcore`. The former's methods come from ONNX's schemas."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from pumice.compat._popart._draft import Draft
from pumice.compat._popart._errors import popart_exception, require
from pumice.compat._popart._graphcore import DOMAIN
from pumice.compat._popart._options import ReductionType

_SPELLINGS = {"logical_and": "and", "logical_or": "or", "logical_not": "not", "logical_xor": "xor"}
_Type = onnx.defs.OpSchema.AttrType


@functools.cache
def _schemas(opset: int) -> dict[str, onnx.defs.OpSchema]:
    names = {
        schema.name
        for schema in onnx.defs.get_all_schemas_with_history()
        if not schema.domain and schema.since_version <= opset
    }
    return {name.lower(): onnx.defs.get_schema(name, opset) for name in names}


class AiOnnx:
    def __init__(self, builder: Draft, version: int) -> None:
        self._builder, self.version = builder, version

    def __getattr__(self, name: str) -> Callable[..., Any]:
        schema = None if name[0] == "_" else _schemas(self.version).get(_SPELLINGS.get(name, name))
        if schema is None:
            raise AttributeError(f"ONNX's opset {self.version} has no operator {name!r}")
        return functools.partial(self._call, schema)

    def constant(self, value: NDArray[Any], *more: Any, **named: Any) -> str:
        order = [*(["is_value_sparse"] if self.version >= 11 else []), "debugContext"]
        given = _bound("Constant", order, more, named)
        require(not given.get("is_value_sparse"), "sparse constants are not supported")
        self._builder._fix_opset(self.version)
        tensor = onnx.numpy_helper.from_array(np.asarray(value))
        return self._builder._add("Constant", [], {"value": tensor}, given.get("debugContext", ""))[
            0
        ]

    def _call(
        self, schema: onnx.defs.OpSchema, args: Sequence[str], *values: Any, **named: Any
    ) -> str | list[str]:
        """PopART's order: the output count, then attributes by name, the required ones first."""
        varies = schema.min_output != schema.max_output
        attributes = sorted(set(schema.attributes) - {"auto_pad"})
        attributes.sort(key=lambda name: not schema.attributes[name].required)
        order = [*(["num_outputs"] if varies else []), *attributes, "debugContext"]
        given = _bound(schema.name, order, values, named, schema.attributes)
        context, count = given.pop("debugContext", ""), given.pop("num_outputs", schema.min_output)
        converted = {}
        for name, value in given.items():
            if value is None or (isinstance(value, list | tuple) and not value):
                continue
            try:
                converted[name] = _attribute(schema.attributes[name].type, value)
            except (TypeError, ValueError):
                raise popart_exception(f"{schema.name}: {name} cannot be {value!r}") from None
        self._builder._fix_opset(self.version)
        outputs = self._builder._add(schema.name, args, converted, context, count)
        return outputs if varies or len(outputs) > 1 else outputs[0]


def _bound(
    op_type: str,
    order: Sequence[str],
    values: Sequence[Any],
    named: Mapping[str, Any],
    others: Collection[str] = (),
) -> dict[str, Any]:
    require(len(values) <= len(order), f"{op_type} takes the arguments {order}")
    given = dict(zip(order, values, strict=False))
    for name, value in named.items():
        require(name in order or name in others, f"{op_type} has no attribute {name!r}")
        require(name not in given, f"{op_type} got {name!r} twice")
        given[name] = value
    return given


def _attribute(kind: Any, value: Any) -> Any:
    if kind == _Type.INT:
        # Cast names its type.
        return onnx.TensorProto.DataType.Value(value) if isinstance(value, str) else int(value)
    if kind == _Type.TENSOR:
        return onnx.numpy_helper.from_array(np.asarray(value))
    if kind in (_Type.INTS, _Type.FLOATS):
        return list(map(int if kind == _Type.INTS else float, value))
    return float(value) if kind == _Type.FLOAT else value


def _reduction_name(reduction: ReductionType) -> str:
    require(isinstance(reduction, ReductionType), f"expected a ReductionType, got {reduction!r}")
    return "None" if reduction is ReductionType.NoReduction else reduction.name


class AiGraphcore:
    """Where it can, it writes standard operators, so that any runtime opens the model."""

    def __init__(self, builder: Draft) -> None:
        self._builder = builder

    def identityloss(
        self,
        args: Sequence[str],
        reduction: ReductionType = ReductionType.Mean,
        debugContext: str = "",
    ) -> str:
        if _reduction_name(reduction) == "None":
            return self._builder._add("Identity", args, {}, debugContext)[0]
        return self._builder._add(f"Reduce{reduction.name}", args, {"keepdims": 0}, debugContext)[0]

    def nllloss(
        self,
        args: Sequence[str],
        reduction: ReductionType = ReductionType.Mean,
        ignoreIndex: int | None = None,
        inputIsLogProbability: bool = False,
        debugContext: str = "",
    ) -> str:
        builder = self._builder
        attributes = {
            "reduction": _reduction_name(reduction),
            "ignoreIndex": ignoreIndex,
            "inputIsLogProbability": int(inputIsLogProbability),
        }
        require(len(args) == 2, "nllloss: expected the probabilities and the labels")
        kind = builder._inferred(args[0]).type.tensor_type.elem_type
        shape = builder.getTensorShape(args[1]) if attributes["reduction"] == "None" else []
        (loss,) = builder._add("Nll", args, attributes, debugContext)
        builder._producers[loss].domain = DOMAIN
        if all(each.domain != DOMAIN for each in builder._model.opset_import):
            builder._model.opset_import.add(domain=DOMAIN, version=1)
        # ONNX cannot infer it.
        builder._graph.value_info.append(onnx.helper.make_tensor_value_info(loss, kind, shape))
        return loss

    def l1loss(
        self,
        args: Sequence[str],
        lambda_: float,
        reduction: ReductionType = ReductionType.Mean,
        debugContext: str = "",
    ) -> str:
        add = self._builder._add
        reduced = self.identityloss(add("Abs", args, {}, debugContext), reduction, debugContext)
        dtype = self._builder.getTensorDtypeString(args[0])
        value = onnx.numpy_helper.from_array(np.array(lambda_, dtype=dtype))
        factor = add("Constant", [], {"value": value}, debugContext)[0]
        broadcast = {"broadcast": 1} if self._builder._opset == 6 else {}
        return add("Mul", [reduced, factor], broadcast, debugContext)[0]
