"""`builder.aiOnnx` and `builder.aiGraphcore`. The former's methods come from ONNX's schemas."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from numpy.typing import NDArray

from pumice.compat._popart._errors import popart_exception, require
from pumice.compat._popart._options import ReductionType

if TYPE_CHECKING:
    from pumice.compat._popart._builder import Builder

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
    def __init__(self, builder: "Builder", version: int) -> None:
        self._builder, self.version = builder, version

    def __getattr__(self, name: str) -> Callable[..., Any]:
        schema = None if name[0] == "_" else _schemas(self.version).get(_SPELLINGS.get(name, name))
        if schema is None:
            raise AttributeError(f"ONNX's opset {self.version} has no operator {name!r}")
        return functools.partial(self._call, schema)

    def constant(self, value: NDArray[Any], debugContext: str = "") -> str:
        self._builder._fix_opset(self.version)
        tensor = onnx.numpy_helper.from_array(np.asarray(value))
        return self._builder._add("Constant", [], {"value": tensor}, debugContext)[0]

    def _call(
        self, schema: onnx.defs.OpSchema, args: Sequence[str], *values: Any, **named: Any
    ) -> str | list[str]:
        """PopART's order: the output count, then attributes by name, the required ones first."""
        varies = schema.min_output != schema.max_output
        attributes = sorted(set(schema.attributes) - {"auto_pad"})
        attributes.sort(key=lambda name: not schema.attributes[name].required)
        order = [*(["num_outputs"] if varies else []), *attributes, "debugContext"]
        require(len(values) <= len(order), f"{schema.name} takes the arguments {order}")
        given = dict(zip(order, values, strict=False)) | named
        for name in given:
            require(
                name in (*order, *schema.attributes), f"{schema.name} has no attribute {name!r}"
            )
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
        if schema.name == "BatchNormalization":
            # PopART's programs ask for five outputs to train it, and never read the last two.
            node = self._builder._producers[outputs[0]]
            for index in range(3, count):
                node.output[index] = ""
        return outputs if varies or len(outputs) > 1 else outputs[0]


def _attribute(kind: Any, value: Any) -> Any:
    if kind == _Type.INT:
        # Cast names its type.
        return onnx.TensorProto.DataType.Value(value) if isinstance(value, str) else int(value)
    if kind == _Type.TENSOR:
        return onnx.numpy_helper.from_array(np.asarray(value))
    if kind in (_Type.INTS, _Type.FLOATS):
        return list(map(int if kind == _Type.INTS else float, value))
    return float(value) if kind == _Type.FLOAT else value


class AiGraphcore:
    """Its losses are written as standard operators, so that any runtime opens the model."""

    def __init__(self, builder: "Builder") -> None:
        self._builder = builder

    def identityloss(
        self,
        args: Sequence[str],
        reduction: ReductionType = ReductionType.Mean,
        debugContext: str = "",
    ) -> str:
        require(
            isinstance(reduction, ReductionType), f"expected a ReductionType, got {reduction!r}"
        )
        if reduction is ReductionType.NoReduction:
            return self._builder._add("Identity", args, {}, debugContext)[0]
        return self._builder._add(f"Reduce{reduction.name}", args, {"keepdims": 0}, debugContext)[0]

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
