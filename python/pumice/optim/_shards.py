"""This rank's part of a DTensor parameter, and the sums that need the other ranks' parts."""

import functools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


def is_distributed(value: Any) -> TypeGuard["DTensor"]:
    # The import takes a second, and whoever made a DTensor has paid for it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """The elements that this rank holds, not copied."""
    return _arrived(tensor._local_tensor) if is_distributed(tensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All the elements. For a DTensor, every rank must call."""
    if not is_distributed(tensor):
        return tensor
    # An offloaded tensor is on the CPU, where its mesh may have no collectives.
    moved: Any = tensor.detach().to(tensor.device_mesh.device_type)
    return _arrived(moved.full_tensor())


def _arrived(tensor: Tensor) -> Tensor:
    return tensor.wait() if hasattr(tensor, "wait") else tensor


@dataclass
class Shard:
    """How a parameter lies on its mesh. The lists hold dimensions of the mesh."""

    parameter: "DTensor"
    split: list[int] = field(default_factory=list)
    # Along these, each rank's gradient is one term of a sum.
    partial: list[int] = field(default_factory=list)
    # Equal for replicas, and different for ranks that hold different elements.
    number: int = 0

    def identity(self, position: int) -> int:
        return position + (self.number << 32)


def shard_of(op: str, parameter: "DTensor") -> Shard:
    mesh = parameter.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ValueError(f"{op}: expected a parameter's mesh to include this rank, got {mesh}")
    shard = Shard(parameter)
    for dim, placement in enumerate(parameter.placements):
        if placement.is_partial():
            raise ValueError(
                f"{op}: expected a parameter to be sharded or replicated, got {placement!r}"
            )
        if not placement.is_replicate():
            shard.split.append(dim)
            shard.number = shard.number * mesh.size(dim) + coordinate[dim]
    return shard


def unwrap(op: str, parameter: "DTensor", gradient: Tensor) -> tuple[Shard, Tensor, Tensor]:
    """The shard, with its weights and their gradient.

    If `shard.partial`, that is a copy of this rank's term, for `Exchange.complete` to add up.
    """
    shard, mesh = shard_of(op, parameter), parameter.device_mesh
    if not is_distributed(gradient) or gradient.device_mesh != mesh:
        raise ValueError(f"{op}: expected a DTensor's gradient to be a DTensor on the same mesh")
    if gradient.placements == parameter.placements:
        return shard, local(parameter), local(gradient)

    terms = 1
    for dim, (wanted, found) in enumerate(
        zip(parameter.placements, gradient.placements, strict=True)
    ):
        if wanted == found:
            continue
        if not (wanted.is_replicate() and (found.is_partial("sum") or found.is_partial("avg"))):
            shard.partial.clear()
            moved = gradient.redistribute(placements=parameter.placements)
            return shard, local(parameter), local(moved)
        shard.partial.append(dim)
        terms *= mesh.size(dim) if found.is_partial("avg") else 1
    return shard, local(parameter), local(gradient).float() / terms


@dataclass
class _Link:
    """The ranks along one mesh dimension, and which tensors are split or partial along it."""

    group: "dist.ProcessGroup"
    device_type: str
    split: list[bool]
    partial: list[int] = field(default_factory=list)

    def reduced(self, values: Tensor, op: Any) -> Tensor:
        buffer = values.to(self.device_type, copy=True)
        dist.all_reduce(buffer, op, self.group)
        return buffer.to(values.device)

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        if not tensors:
            return
        buffer = torch.cat([each.flatten().to(self.device_type) for each in tensors])
        dist.all_reduce(buffer, group=self.group)
        sums = buffer.split([each.numel() for each in tensors])
        for tensor, total in zip(tensors, sums, strict=True):
            tensor.copy_(total.view(tensor.shape))


class Exchange:
    """Collectives over a list of tensors: at most one call for each mesh dimension.

    Every rank gives the same list. None stands for a plain tensor, which is whole already.
    """

    def __init__(self, shards: Sequence[Shard | None]) -> None:
        # By their ranks, since a mesh and a slice of it share dimensions.
        by_ranks: dict[tuple[int, ...], _Link] = {}

        def links_of(mesh: "DeviceMesh") -> Iterable[_Link]:
            for group in mesh.get_all_groups():
                link = _Link(group, mesh.device_type, [False] * len(shards))
                yield by_ranks.setdefault(tuple(dist.get_process_group_ranks(group)), link)

        by_mesh: dict[int, list[_Link]] = {}
        for index, shard in enumerate(shards):
            if shard is None:
                continue
            mesh = shard.parameter.device_mesh
            if id(mesh) not in by_mesh:
                by_mesh[id(mesh)] = list(links_of(mesh))
            links = by_mesh[id(mesh)]
            for dim in shard.split:
                links[dim].split[index] = True
            for dim in shard.partial:
                links[dim].partial.append(index)
        self._links = [link for ranks, link in by_ranks.items() if len(ranks) > 1]

    def complete(self, gradients: Sequence[Tensor]) -> None:
        """Turns the partial gradients that `unwrap` gave into their sums, in place."""
        for link in self._links:
            link.add_up([gradients[index] for index in link.partial])

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Sums each tensor over its parameter's shards, in place. They may differ in size."""
        for link in self._links:
            link.add_up([each for each, split in zip(tensors, link.split, strict=True) if split])

    def over_shards(self, values: Tensor, largest: bool = False) -> Tensor:
        """`values` has a row for each tensor. Returns the sum, or the largest, over its shards."""
        op = dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM
        for link in self._links:
            if any(link.split):
                chosen = _mask(tuple(link.split), values.device)
                values = torch.where(chosen[:, None], link.reduced(values, op), values)
        return values

    def with_flag(self, values: Tensor, flag: Tensor) -> tuple[Tensor, Tensor]:
        """Sums a value for each tensor over its shards; tells if any rank or replica has `flag`."""
        both = torch.cat([values, flag.reshape(1).to(values)])
        for link in self._links:
            chosen = _mask((*link.split, True), both.device)
            both = torch.where(chosen, link.reduced(both, dist.ReduceOp.SUM), both)
        return both[:-1], both[-1] != 0


# Kept, because a copy to a GPU makes the host wait.
@functools.lru_cache(maxsize=64)
def _mask(pattern: tuple[bool, ...], device: torch.device) -> Tensor:
    return torch.tensor(pattern, dtype=torch.bool, device=device)
