"""Walks a graph backwards from one node, to recognize a pattern that ends there."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pumice.graph._ir import Node, TensorInfo, consumers, producers

_DEEPEST_PRODUCT = 6


class NoMatch(Exception):
    """The nodes are not the pattern."""


def expect(condition: object) -> None:
    if not condition:
        raise NoMatch


@dataclass
class Product:
    """`coefficient` times the `factors`, computed by `nodes`."""

    coefficient: float = 1.0
    factors: list[str] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


class Matcher:
    """`members` gathers the nodes that the present attempt has taken."""

    def __init__(
        self, nodes: list[Node], constants: Mapping[str, Tensor], tensors: Mapping[str, TensorInfo]
    ) -> None:
        self.makers = producers(nodes)
        self.readers = consumers(nodes)
        self.constants = constants
        self.tensors = tensors
        self.members: list[Node] = []

    def _trace(self, name: str) -> list[Node]:
        """The nodes from `name` back to the first that changes a value."""
        path = []
        while (node := self.makers.get(name)) is not None and node.outputs[0] == name:
            if node.attributes.get("broadcast"):
                return []
            path.append(node)
            if not node.is_a("Identity", "Cast"):
                break
            dtype, name = self.tensors[name].dtype, node.inputs[0]
            if node.is_a("Cast") and (dtype is None or dtype != self.tensors[name].dtype):
                break
        return path

    def made_by(self, name: str, *op_types: str) -> bool:
        path = self._trace(name)
        return bool(path) and path[-1].is_a(*op_types)

    def take(self, name: str, *op_types: str) -> Node:
        expect(self.made_by(name, *op_types))
        self.members += self._trace(name)
        return self.members[-1]

    def scalar(self, name: str) -> float | None:
        value = self.constants.get(name)
        is_scalar = value is not None and value.numel() == 1 and value.ndim <= 1
        return (
            float(value) if is_scalar and value is not None and value.is_floating_point() else None
        )

    def rank(self, name: str) -> int | None:
        shape = self.tensors[name].shape
        return None if shape is None else len(shape)

    def offset(self, name: str) -> tuple[str, float]:
        """Takes `tensor + number`."""
        for tensor, other in both_orders(self.take(name, "Add")):
            if (number := self.scalar(other)) is not None:
                return tensor, number
        raise NoMatch

    def product(self, name: str) -> Product:
        """Takes the multiplications, divisions by numbers, squares and cubes that make `name`."""
        product = self._expand(name, 0)
        self.members += product.nodes
        return product

    def _expand(self, name: str, depth: int) -> Product:
        if (number := self.scalar(name)) is not None:
            return Product(number)
        path = self._trace(name)
        is_shared = depth > 0 and any(len(self.readers[each.outputs[0]]) > 1 for each in path)
        if not path or not path[-1].is_a("Mul", "Div", "Pow") or is_shared:
            return Product(1.0, [name])
        node = path[-1]
        first, number = node.inputs[0], self.scalar(node.inputs[1])
        if node.is_a("Pow") and number in (2, 3):
            return Product(1.0, [first] * int(number), path)
        if depth > _DEEPEST_PRODUCT or not (node.is_a("Mul") or (node.is_a("Div") and number)):
            return Product(1.0, [name])
        left = self._expand(first, depth + 1)
        right = Product(1 / number) if number and node.is_a("Div") else None
        right = right or self._expand(node.inputs[1], depth + 1)
        return Product(
            left.coefficient * right.coefficient,
            left.factors + right.factors,
            path + left.nodes + right.nodes,
        )

    def scaled(self, name: str) -> tuple[str, float]:
        """Takes `tensor * number`, if that is what `name` is and nothing else reads it."""
        product = self._expand(name, 1)
        if len(product.factors) != 1 or not 0 < product.coefficient < math.inf:
            return name, 1.0
        self.members += product.nodes
        return product.factors[0], product.coefficient

    def expect_close(self, actual: float, exact: float, like: str) -> None:
        """Allows for the rounding of a constant to float32, or to the narrower type of `like`."""
        dtype = self.tensors[like].dtype
        tolerance = 1e-6
        if dtype is not None and dtype.is_floating_point:
            tolerance = max(tolerance, torch.finfo(dtype).eps)
        expect(math.isclose(actual, exact, rel_tol=tolerance))


def both_orders(node: Node) -> list[tuple[str, str]]:
    first, second = node.inputs
    return [(first, second), (second, first)]
