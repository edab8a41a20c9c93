"""Tells weights from the other tensors that a model stores."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pumice.graph._ir import Graph, Node, TensorInfo, consumers, flattened, producers
from pumice.graph._load.sharing import is_statistic
from pumice.graph._ops import definition

# These pass a stored tensor on, so its role is that of their output.
_CARRIERS = (
    *("Identity", "Cast", "CastLike", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("Expand", "Tile", "Slice", "Split"),
)
_STATISTICS_NAMES = ("running_mean", "running_var", "moving_mean", "moving_variance")
# Swin's attention mask has the mildest value in common use.
_MASKING = -100


@dataclass(frozen=True)
class WeightInfo:
    """A stored tensor, whether it trains, and why."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    trains: bool
    reason: str

    def __str__(self) -> str:
        state = "trains" if self.trains else "frozen"
        return f"{state}  {self.name}  {list(self.shape)}  {self.reason}"


class Kind(enum.Enum):
    WEIGHT = "trains unless it is frozen"
    CONSTANT = "trains only if it is named"
    STATISTIC = "updated by BatchNormalization"
    FIXED = "cannot train"


@dataclass(frozen=True)
class Role:
    kind: Kind
    reason: str


def assign_roles(graph: Graph, stored: dict[str, Tensor], literals: set[str]) -> dict[str, Role]:
    """`literals` are the tensors of Constant nodes. They are weights only in a model that has no
    floating-point initializer, as some converters write."""
    finder = _RoleFinder(graph)
    roles = {name: finder.role(name, tensor) for name, tensor in stored.items()}
    if any(role.kind is Kind.WEIGHT for name, role in roles.items() if name not in literals):
        for name in literals:
            if roles[name].kind is Kind.WEIGHT:
                roles[name] = Role(Kind.CONSTANT, "the value of a Constant node")
    return roles


class _RoleFinder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = list(flattened(graph.nodes))
        self.readers = consumers(self.nodes)
        self.makers = producers(self.nodes)
        self.differentiable = self._reaching_an_end(blocked=())
        self.aperiodic = self._reaching_an_end(blocked=("Sin", "Cos"))

    def _info(self, name: str) -> TensorInfo:
        """Nothing is known of a subgraph's tensors."""
        return self.graph.tensors.get(name, TensorInfo())

    def _reaching_an_end(self, blocked: tuple[str, ...]) -> set[str]:
        """The tensors that a gradient can reach. Any tensor can be a loss, so only the use of a
        tensor as a shape, an index or a condition stops it, not the lack of a use."""
        reached = set(self.graph.outputs)
        for node in reversed(self.nodes):
            is_end = not any(self.readers[name] for name in node.outputs)
            if (is_end or not reached.isdisjoint(node.outputs)) and not node.is_a(*blocked):
                for slot, name in enumerate(node.inputs):
                    dtype = self._info(name).dtype if name else torch.bool
                    is_real = dtype is None or dtype.is_floating_point
                    if is_real and definition(node).differentiates(slot):
                        reached.add(name)
        return reached

    def _uses(self, name: str) -> Iterator[tuple[Node, int]]:
        # Two branches may use the same names in opposite orders.
        pending, seen = [name], {name}
        while pending:
            for node, slot in self.readers[pending.pop()]:
                if slot == 0 and node.is_a(*_CARRIERS):
                    pending += [each for each in node.outputs if each not in seen]
                    seen.update(node.outputs)
                else:
                    yield node, slot

    def _other_operand(self, node: Node, slot: int) -> str:
        return node.inputs[1 - slot] if node.is_a("Add", "Sub", "Mul", "Div") else ""

    def role(self, name: str, tensor: Tensor) -> Role:
        readers, uses = self.readers[name], list(self._uses(name))
        if not readers:
            return Role(Kind.FIXED, "no node uses it")
        if not tensor.is_floating_point():
            return Role(Kind.FIXED, "not floating-point: a shape, an index or a mask")
        if len(readers) == 1 and is_statistic(*readers[0]):
            return Role(Kind.STATISTIC, "running statistic, updated in train mode")
        if any(is_statistic(*use) for use in uses):
            return Role(Kind.FIXED, "running statistic that is shared or converted; not updated")
        if name not in self.differentiable or not tensor.numel():
            return Role(Kind.FIXED, "no gradient reaches it")
        return self._role_of_real(name, tensor, uses)

    def _role_of_real(self, name: str, tensor: Tensor, uses: list[tuple[Node, int]]) -> Role:
        if tensor.ndim == 0:
            return Role(Kind.CONSTANT, "scalar")
        is_factor = all(node.is_a("Mul", "MatMul", "Einsum") for node, _ in uses)
        if is_factor and name not in self.aperiodic and tensor.numel() == max(tensor.shape):
            return Role(Kind.CONSTANT, "frequencies: it feeds only Sin and Cos")
        for node, slot in uses:
            if slot in definition(node).weights:
                return Role(Kind.WEIGHT, f"weight of {node}")
        # Attention's mask is added to a product, as a bias is.
        if tensor.numel() > 1 and (_is_additive_mask(tensor) or self._masks_nothing(tensor, uses)):
            return Role(Kind.CONSTANT, "mask")
        for node, slot in uses:
            maker = self.makers.get(self._other_operand(node, slot))
            if node.is_a("Add") and maker and self._takes_bias(maker, tensor):
                return Role(Kind.WEIGHT, f"bias of {maker}")
        if tensor.numel() == 1:
            return Role(Kind.CONSTANT, "scalar")
        if _is_binary_mask(tensor):
            return Role(Kind.CONSTANT, "mask")
        if name.endswith(_STATISTICS_NAMES):
            return Role(Kind.CONSTANT, "running statistic, by its name")
        if uses and all(self._normalizes_input(*use) for use in uses):
            return Role(Kind.CONSTANT, "normalizes an input of the model")
        node = uses[0][0] if uses else self.readers[name][0][0]
        return Role(Kind.WEIGHT, f"{'table' if node.is_a('Gather') else 'operand'} of {node}")

    def _takes_bias(self, maker: Node, bias: Tensor) -> bool:
        if not maker.is_a("MatMul", "Conv", "Gemm") or bias.numel() != max(bias.shape):
            return False
        shape = self._info(maker.outputs[0]).shape or (None, None)
        return bias.numel() > 1 or shape[1 if maker.is_a("Conv") else -1] == 1

    def _masks_nothing(self, tensor: Tensor, uses: list[tuple[Node, int]]) -> bool:
        """Whether it is what an exporter leaves of an attention mask that allows everything."""
        readers = [reader for node, _ in uses for reader, _ in self.readers[node.outputs[0]]]
        return (
            tensor.ndim > 2
            and all(node.is_a("Add") for node, _ in uses)
            and {reader.op_type for reader in readers} == {"Softmax"}
            and not tensor.any()
        )

    def _normalizes_input(self, node: Node, slot: int) -> bool:
        if not node.is_a("Sub", "Div") or slot != 1:
            return False
        maker = self.makers.get(node.inputs[0])
        source = maker.inputs[0] if maker and maker.is_a("Sub") else node.inputs[0]
        return source in self.graph.inputs


def _is_additive_mask(tensor: Tensor) -> bool:
    low = float(tensor.min())
    return low == -torch.inf or (low <= _MASKING and bool(((tensor == low) | (tensor == 0)).all()))


def _is_binary_mask(tensor: Tensor) -> bool:
    """A gain of all ones or a bias of all zeros is no mask."""
    low, high = (float(each) for each in tensor.aminmax())
    return (low, high) == (0, 1) and bool(((tensor == 0) | (tensor == 1)).all())
