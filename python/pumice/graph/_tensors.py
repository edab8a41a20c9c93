"""Converts between ONNX's tensors and torch's, and reads external data."""

import array
import math
from collections.abc import Iterable
from pathlib import Path

import onnx
import torch
from onnx import TensorProto, numpy_helper
from torch import Tensor

from pumice.graph._ir import ModelError, TensorInfo

DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.BOOL: torch.bool,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
}
ONNX_TYPES = {dtype: code for code, dtype in DTYPES.items()}

DEFAULT_LIMIT = 2**34
_STORAGE_FIELDS = (
    *("raw_data", "float_data", "double_data", "int32_data", "int64_data"),
    *("external_data", "data_location"),
)


def type_name(code: int) -> str:
    known = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code).lower() if known else f"number {code}"


class TooLarge(ModelError):
    """A tensor is over the limit; it would have `size` bytes."""

    size = 0


def require_size(what: str, shape: Iterable[int], dtype: torch.dtype, limit: int) -> None:
    sizes = list(shape)
    if math.prod(sizes) * dtype.itemsize > limit:
        error = TooLarge(
            f"{what} has shape {sizes}, which is over the limit of {limit:,} bytes for one tensor "
            "(max_tensor_bytes)"
        )
        error.size = math.prod(sizes) * dtype.itemsize
        raise error


def describe(value_type: onnx.TypeProto) -> TensorInfo:
    tensor = value_type.tensor_type
    shape = None
    if tensor.HasField("shape"):
        # Some exporters write -1 for a dynamic size.
        shape = tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or None
            for dim in tensor.shape.dim
        )
    return TensorInfo(DTYPES.get(tensor.elem_type), shape)


def raw_bytes(tensor: Tensor) -> memoryview:
    """A view of a contiguous CPU tensor's memory; of a copy for any other tensor."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.view(torch.uint8).numpy().data if len(flat) else memoryview(b"")


def to_proto(tensor: Tensor, name: str = "") -> TensorProto:
    proto = declare(tensor, name)
    proto.raw_data = bytes(raw_bytes(tensor))
    return proto


def declare(tensor: Tensor, name: str) -> TensorProto:
    if tensor.dtype not in ONNX_TYPES:
        raise ModelError(f"tensor {name!r} has the unsupported type {tensor.dtype}")
    return TensorProto(name=name, dims=tensor.shape, data_type=ONNX_TYPES[tensor.dtype])


def clear_data(proto: TensorProto) -> None:
    for name in _STORAGE_FIELDS:
        proto.ClearField(name)


class TensorReader:
    """Reads tensors of supported types, and remembers the files that they came from.

    `model` is None for a model that has no file.
    """

    def __init__(self, model: Path | None, limit: int) -> None:
        self.model = model
        self.limit = limit
        self.files: set[Path] = set()

    def read(self, proto: TensorProto, name: str) -> Tensor:
        dtype, shape, what = DTYPES[proto.data_type], list(proto.dims), f"tensor {name!r}"
        if any(size < 0 for size in shape):
            raise ModelError(f"{what} has a negative size: {shape}")
        require_size(what, [max(size, 1) for size in shape], dtype, self.limit)
        length = math.prod(shape) * dtype.itemsize
        if proto.data_location == TensorProto.EXTERNAL:
            path, offset = self._extent(proto, what, length)
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            with path.open("rb") as file:
                file.seek(offset)
                if length and file.readinto(raw_bytes(tensor)) != length:
                    raise ModelError(f"the external data file {path} shrank while it was read")
            self.files.add(path)
            return tensor
        try:
            if proto.HasField("raw_data"):
                data = proto.raw_data
            elif dtype == torch.float16 and 0 < len(proto.int32_data) == (length + 2) // 4:
                # PopART packs two values into each integer.
                data = array.array("i", proto.int32_data).tobytes()[:length]
            else:
                data = numpy_helper.to_array(proto).tobytes()
        except (ValueError, TypeError) as error:
            raise ModelError(f"{what} does not hold the values of shape {shape}") from error
        if len(data) != length:
            raise ModelError(f"{what} holds {len(data):,} bytes; shape {shape} needs {length:,}")
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        if length:
            raw_bytes(tensor)[:] = data
        return tensor

    def _extent(self, proto: TensorProto, what: str, length: int) -> tuple[Path, int]:
        entries = {entry.key: entry.value for entry in proto.external_data}
        path = self._locate(entries.get("location", ""), what)
        try:
            offset, stated = int(entries.get("offset", 0)), int(entries.get("length", length))
        except ValueError as error:
            raise ModelError(f"{what} has an offset or length that is not a number") from error
        if offset < 0 or stated != length:
            raise ModelError(
                f"{what} needs {length:,} bytes, but its external data has offset {offset:,} "
                f"and length {stated:,}"
            )
        if path.stat().st_size < offset + length:
            raise ModelError(
                f"the external data file {path} is too short: {what} ends at byte "
                f"{offset + length:,}"
            )
        return path, offset

    def _locate(self, location: str, what: str) -> Path:
        if self.model is None:
            raise ModelError(
                f"{what} is in the external data file {location!r}; load the model by its path"
            )
        folder = self.model.parent.resolve()
        try:
            path = (folder / location).resolve()
            # In Hugging Face's cache, both files are links into one folder.
            is_sibling = (
                ".." not in Path(location).parts
                and self.model.is_symlink()
                and (folder / location).is_symlink()
                and _linked_folder(folder / location) == _linked_folder(self.model)
            )
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise ModelError(f"{what} has the invalid external location {location!r}") from error
        if Path(location).is_absolute() or not (path.is_relative_to(folder) or is_sibling):
            raise ModelError(
                f"the external data of {what}, {location!r}, lies outside the model's folder "
                f"{folder}"
            )
        if not path.is_file():
            raise ModelError(f"the external data file {path} of {what} is missing")
        return path


def _linked_folder(link: Path) -> Path:
    return (link.parent / link.readlink()).parent.resolve()
