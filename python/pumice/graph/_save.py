"""Writes weights back into their ONNX model."""

import os
import re
import secrets
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from onnx import ModelProto, TensorProto
from torch import Tensor

from pumice._files import replacing_path
from pumice.graph._ir import ModelError
from pumice.graph._load.protos import stored_protos
from pumice.graph._tensors import DTYPES, declare, raw_bytes

# Protobuf's limit, less room for the fields' own lengths.
_LARGEST_FILE = 2**31 - 2**24
# Shape inference cannot read external data, so shapes and axes stay in the model's file.
_SMALLEST_EXTERNAL = 4096
# Lets a runtime map each tensor into memory.
_ALIGNMENT = 4096


def check_destination(path: Path, sources: Collection[Path]) -> None:
    for source in sources:
        if path.exists() and source.exists() and path.samefile(source):
            raise ModelError(f"{path} is part of the model that was loaded; save to another file")
    if path.exists() and not path.is_file():
        raise ModelError(f"cannot save to {path}, which is not a regular file")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ModelError(f"cannot save to {path}: {path.parent} is not a writable folder")


class Draft:
    """A model and the tensors that it is about to hold."""

    def __init__(
        self, hollow: ModelProto, weights: Mapping[str, Tensor], extra: Mapping[str, Tensor]
    ) -> None:
        self.model: ModelProto = ModelProto.FromString(hollow.SerializeToString())
        graph = self.model.graph
        known = stored_protos(graph)
        graph.initializer.extend(declare(extra[name], name) for name in extra if name not in known)
        if not {each.name for each in graph.input}.issuperset(e.name for e in graph.initializer):
            # Before version 4, every initializer had to be an input too.
            self.model.ir_version = max(self.model.ir_version, 4)
        self._protos = stored_protos(graph)
        self._values = {**weights, **extra}
        for name, proto in self._protos.items():
            if list(self._values[name].shape) != list(proto.dims):
                raise ModelError(
                    f"tensor {name!r} has shape {list(self._values[name].shape)}, and the model "
                    f"needs {list(proto.dims)}"
                )

    def _size(self, name: str) -> int:
        return self._values[name].numel() * DTYPES[self._protos[name].data_type].itemsize

    def fits_one_file(self) -> bool:
        return int(self.model.ByteSize()) + sum(map(self._size, self._protos)) <= _LARGEST_FILE

    def fill(self, external: BinaryIO | None = None, location: str = "") -> ModelProto:
        for name, proto in self._protos.items():
            data = raw_bytes(_narrowed(self._values[name], DTYPES[proto.data_type], name))
            if external is None or len(data) < _SMALLEST_EXTERNAL:
                proto.raw_data = bytes(data)
                continue
            external.write(bytes(-external.tell() % _ALIGNMENT))
            proto.data_location = TensorProto.EXTERNAL
            place = {"location": location, "offset": external.tell(), "length": len(data)}
            for key, value in place.items():
                proto.external_data.add(key=key, value=str(value))
            external.write(data)
        return self.model


def _narrowed(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    converted = tensor.detach().to(dtype)
    if dtype != tensor.dtype and bool((converted.isinf() & tensor.isfinite()).any()):
        raise ModelError(f"tensor {name!r} has values too large for the file's type, {dtype}")
    return converted


def save(draft: Draft, path: Path, sources: Collection[Path], external: bool) -> None:
    """Two files cannot be replaced at once. So external data gets a new name each time, and the
    old data goes only after the new model is in place."""
    check_destination(path, sources)
    stale = [each.name for each in _own_data_files(path) if each.resolve() not in sources]
    with replacing_path(path, obsolete=stale) as new:
        if external or not draft.fits_one_file():
            data_path = new.with_name(f"{path.name}.{secrets.token_hex(4)}.data")
            with data_path.open("xb") as file:
                model = draft.fill(file, data_path.name)
        else:
            model = draft.fill()
        new.write_bytes(model.SerializeToString())


def _own_data_files(path: Path) -> list[Path]:
    """The data files that an earlier `save` wrote for the model now at `path`."""
    pattern = re.compile(re.escape(path.name) + r"\.[0-9a-f]{8}\.data")
    candidates = [each for each in path.parent.iterdir() if pattern.fullmatch(each.name)]
    content = path.read_bytes() if candidates and path.exists() else b""
    return [each for each in candidates if os.fsencode(each.name) in content]
