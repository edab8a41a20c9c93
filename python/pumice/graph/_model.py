"""An ONNX model as a torch module."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from onnx import ModelProto
from torch import Tensor, fx, nn

from pumice.graph import _save
from pumice.graph._inputs import check_inputs
from pumice.graph._ir import ModelError, TensorInfo
from pumice.graph._load import sharing
from pumice.graph._load.read import Parsed, Source, read
from pumice.graph._load.roles import Kind, WeightInfo, assign_roles
from pumice.graph._load.selection import Names, select
from pumice.graph._lower.emit import lower
from pumice.graph._lower.fold import fold
from pumice.graph._ops import Target
from pumice.graph._tensors import DEFAULT_LIMIT

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_DEEPEST_SCOPE = 32
_MOST_PROGRAMS = 16


def load(
    source: Source,
    *,
    trainable: Names | None = None,
    split_aliases: bool = False,
    tie_embeddings: bool = True,
    max_tensor_bytes: int = DEFAULT_LIMIT,
) -> "Model":
    """Reads and checks an ONNX model, and returns it as a module in eval mode.

    Args:
        source: A path, the bytes of a file, or a ModelProto, which is left as it is.
        trainable: Names or patterns, as for `Model.set_trainable`. By default all weights train.
        split_aliases: Whether weights that the exporter merged for being equal train apart.
        tie_embeddings: Whether a matrix that equals an embedding table trains as that table.
        max_tensor_bytes: A model that declares a larger tensor is refused.

    Raises:
        ModelError: The model is damaged or too large, or uses what is not supported.
    """
    parsed = read(source, max_tensor_bytes)
    sharing.split_merged(parsed, split_aliases)
    ties = sharing.tie_copies(parsed) if tie_embeddings else {}
    model = Model(parsed, ties, max_tensor_bytes)
    if trainable is not None:
        model.set_trainable(trainable)
    return model.eval()


class Scope(nn.Module):
    """Holds the weights whose names share a prefix, so that state_dict's keys are ONNX's names."""


@dataclass(frozen=True)
class _Program:
    module: fx.GraphModule
    arguments: list[str]


class Model(nn.Module):
    """An ONNX model; `load` makes one. Its weights are parameters, named as in the file."""

    def __init__(self, parsed: Parsed, ties: dict[str, sharing.Tie], limit: int) -> None:
        super().__init__()
        self._graph = parsed.graph
        self._hollow = parsed.hollow.SerializeToString()
        self._files = sorted(parsed.files)
        self._limit = limit
        self._ties = ties
        self._origins = sharing.aliases(self._graph.nodes, parsed.stored)
        self._origins |= {name: tie.source for name, tie in ties.items()}
        self._literals = parsed.stored.keys() - {e.name for e in parsed.hollow.graph.initializer}
        self._roles = assign_roles(self._graph, parsed.stored, self._literals)
        self._statistics = {n for n, role in self._roles.items() if role.kind is Kind.STATISTIC}
        self._programs: dict[object, _Program] = {}
        # Where each parameter and buffer lies. The other stored tensors are in `_fixed`.
        self._paths: dict[str, tuple[str, ...]] = {}
        self._fixed = dict(parsed.stored)
        self._constants: dict[str, Tensor] = {}
        # In a pipeline: the processes that hold each parameter or buffer, and those not held here.
        self._holders: dict[str, list[int]] = {}
        self._absent: set[str] = set()
        # Empty buffers that show what `to` did, even if the model has no weight of their type.
        for index, dtype in enumerate(_FLOATS):
            probe = torch.empty(0, dtype=dtype, device="cpu")
            self.register_buffer(f"_probe{index}", probe, persistent=False)
        live = (Kind.WEIGHT, Kind.STATISTIC)
        self._register([name for name, role in self._roles.items() if role.kind in live])

    def forward(self, /, *inputs: Tensor, **named: Tensor) -> Any:
        """Takes inputs in the model's order or by name. Several outputs come as a tuple."""
        names = self._graph.inputs
        if len(inputs) > len(names) or not named.keys().isdisjoint(names[: len(inputs)]):
            raise ValueError(
                f"the model takes the inputs {names}, each once; got {len(inputs)} by position "
                f"and {list(named)} by name"
            )
        results = self.run(dict(zip(names, inputs, strict=False)) | named)
        outputs = tuple(results[name] for name in self._graph.outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def run(
        self, inputs: Mapping[str, Tensor], outputs: Sequence[str] | None = None
    ) -> dict[str, Tensor]:
        """Computes any of the model's tensors, by default its outputs."""
        self._require_whole()
        outputs = [outputs] if isinstance(outputs, str) else outputs
        names = tuple(self._graph.outputs if outputs is None else outputs)
        check_inputs(inputs, self.inputs)
        target = self._target(self.training)
        program = self._program(names, target)
        arguments = []
        for name in program.arguments:
            if name not in inputs and name not in self._paths:
                raise ValueError(f"input {name!r} is missing")
            arguments.append(inputs[name] if name in inputs else self._tensor(name))
        results = program.module.forward(*arguments)
        return {
            # The caller may write to an output.
            name: each.clone() if name in self._constants else each.to(target.device)
            for name, each in zip(names, results, strict=True)
        }

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_probe0").device

    @property
    def inputs(self) -> dict[str, TensorInfo]:
        return self._describe(self._graph.inputs)

    @property
    def outputs(self) -> dict[str, TensorInfo]:
        return self._describe(self._graph.outputs)

    @property
    def tensors(self) -> dict[str, TensorInfo]:
        """Every tensor, with the type and shape that ONNX infers for it."""
        return self._describe(list(self._graph.tensors))

    @property
    def weights(self) -> dict[str, Tensor]:
        """The present value of every initializer, whether it trains or not."""
        stored = self._stored().items()
        return {n: each for n, each in stored if n not in self._literals or n in self._paths}

    @property
    def trainable(self) -> dict[str, nn.Parameter]:
        live = {name: self._tensor(name) for name in self._roles if name in self._paths}
        return {n: t for n, t in live.items() if isinstance(t, nn.Parameter) and t.requires_grad}

    def set_trainable(self, names: Names, *, exclude: Names = ()) -> None:
        """Trains the tensors that `names` means and `exclude` does not, and freezes the rest.

        Each is an exact name or a pattern such as "encoder.*". A scalar or a mask trains only if it
        is named exactly. It then becomes a parameter, so make the optimizer afterwards.
        """
        chosen = select(names, self._roles, self._origins, to_train=True)
        chosen -= select(exclude, self._roles, self._origins, to_train=False)
        if promoted := [name for name in self._fixed if name in chosen]:
            self._register(promoted)
        for name in self._paths:
            self._tensor(name).requires_grad_(name in chosen)

    def report(self) -> list[WeightInfo]:
        """Lists the stored tensors, and says why each trains or does not."""
        trainable, rows = self.trainable, []
        for name, tensor in self.weights.items():
            origin = self._origins.get(name, name)
            role, trains = self._roles[origin], origin in trainable
            reason = role.reason if origin == name else f"tied to {origin!r}, which it equals"
            if trains != (role.kind is Kind.WEIGHT):
                reason += "; chosen by name" if trains else "; not chosen"
            if sharers := [alias for alias, each in self._origins.items() if each == name]:
                reason += f"; also serves as {', '.join(map(repr, sharers))}"
            rows.append(WeightInfo(name, tuple(tensor.shape), tensor.dtype, trains, reason))
        return rows

    def to_proto(self) -> ModelProto:
        """The ONNX model with the present weights."""
        draft = self._draft({})
        if not draft.fits_one_file():
            raise ModelError("the model is over 2 GB, protobuf's limit; use save")
        return draft.fill()

    def save(self, path: str | os.PathLike[str], *, external_data: bool = False) -> None:
        """Writes `to_proto()` atomically, and never over the files that were loaded.

        The weights go into a second file if `external_data` is set or the model is over 2 GB.
        """
        self._save_with(path, {}, external_data)

    def extra_repr(self) -> str:
        return f"inputs={self._graph.inputs}, outputs={self._graph.outputs}"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_programs": {}}

    def _require_whole(self) -> None:
        if self._absent:
            raise ModelError(
                f"{min(self._absent)!r} lies in another process of the pipeline; call "
                "gather_weights() of the session in all of them first"
            )

    def _check_destination(self, path: str | os.PathLike[str]) -> None:
        """Raises the ModelError that `save` would, for use before training."""
        _save.check_destination(Path(path), self._files)

    def _save_with(
        self, path: str | os.PathLike[str], extra: Mapping[str, Tensor], external_data: bool = False
    ) -> None:
        """`extra` holds further initializers."""
        _save.save(self._draft(extra), Path(path), self._files, external_data)

    def _draft(self, extra: Mapping[str, Tensor]) -> _save.Draft:
        self._require_whole()
        stored = self._stored()
        for name in extra:
            if name in self._graph.tensors and name not in stored:
                raise ModelError(f"{name!r} is an input or a node's output, so it cannot be stored")
        return _save.Draft(ModelProto.FromString(self._hollow), stored, extra)

    def _stored(self) -> dict[str, Tensor]:
        stored = {name: self._tensor(name) for name in self._roles}
        return stored | {name: tie.of(stored[tie.source]) for name, tie in self._ties.items()}

    def _tensor(self, name: str) -> Tensor:
        if name in self._fixed:
            return self._fixed[name]
        found: Any = functools.reduce(getattr, self._paths[name], self)
        tensor: Tensor = found
        return tensor

    def _register(self, names: list[str]) -> None:
        """Makes stored tensors parameters or buffers, and folds what remains constant."""
        target = self._target(training=False)
        for name in names:
            *parts, last = (part.replace(".", "_") for part in name.split(".", _DEEPEST_SCOPE))
            scope: nn.Module = self
            path = []
            for part in parts:
                while not part or (hasattr(scope, part) and part not in scope._modules):
                    part += "_"
                if part not in scope._modules:
                    scope.add_module(part, Scope())
                scope = getattr(scope, part)
                path.append(part)
            while not last or hasattr(scope, last):
                last += "_"
            tensor = target.place(self._fixed.pop(name))
            if name in self._statistics:
                scope.register_buffer(last, tensor)
            else:
                scope.register_parameter(last, nn.Parameter(tensor))
            self._paths[name] = (*path, last)
        self._constants = fold(self._graph.nodes, self._fixed, self._limit)
        self._programs = {}

    def _floats(self) -> dict[torch.dtype, torch.dtype]:
        now = [getattr(self, f"_probe{index}").dtype for index in range(len(_FLOATS))]
        return {old: new for old, new in zip(_FLOATS, now, strict=True) if old != new}

    def _target(self, training: bool) -> Target:
        return Target(self.device, self._floats(), training, self._limit, self._statistics)

    def _describe(self, names: list[str]) -> dict[str, TensorInfo]:
        floats, infos = self._floats(), {name: self._graph.tensors[name] for name in names}
        return {
            name: replace(info, dtype=floats[info.dtype]) if info.dtype in floats else info
            for name, info in infos.items()
        }

    def _program(self, outputs: tuple[str, ...], target: Target) -> _Program:
        key = (outputs, target.device, tuple(target.floats.items()), target.training)
        if key not in self._programs:
            if len(self._programs) >= _MOST_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            module = lower(self, outputs, training=target.training, bind=False)
            placeholders = module.graph.find_nodes(op="placeholder")
            self._programs[key] = _Program(module, [each.meta["tensor"] for each in placeholders])
        return self._programs[key]
