"""Sparse convolution as torch's dense convolution in float64, read at the active cells."""

import math
import random
from dataclasses import dataclass

import torch
from torch.nn import functional as dense

from accuracy import relative_error
from pumice.sparse import SparseTensor, functional

KINDS = ["submanifold", "strided", "transposed", "inverse"]
ALGORITHMS = ["pair_lists", "implicit_gemm", "split_implicit_gemm"]


def random_indices(shape, batch_size, rows):
    """Distinct cells in no order."""
    cells = torch.randperm(batch_size * math.prod(shape))[:rows]
    return torch.stack(torch.unravel_index(cells, (batch_size, *shape)), 1).int()


def random_tensor(shape=(7, 8, 9), batch_size=2, rows=300, channels=4, dtype=torch.float32):
    indices = random_indices(shape, batch_size, rows)
    return SparseTensor(torch.randn(len(indices), channels).to(dtype), indices, shape, batch_size)


def to_dense(features, indices, shape, batch_size):
    grid = features.new_zeros(batch_size, *shape, features.shape[1])
    return grid.index_put(tuple(indices.long().T), features).movedim(-1, 1)


def dense_conv(x, weight, stride, padding, dilation, groups):
    if x.ndim < 6:
        conv = getattr(dense, f"conv{x.ndim - 2}d")
        return conv(x, weight, None, stride, padding, dilation, groups)
    x = dense.pad(x, (0, 0) * 3 + (padding[0],) * 2)
    size = (x.shape[2] - dilation[0] * (weight.shape[2] - 1) - 1) // stride[0] + 1
    total = 0
    for tap in range(weight.shape[2]):
        slabs = x[:, :, tap * dilation[0] :: stride[0]][:, :, :size].movedim(2, 1).flatten(0, 1)
        total = total + dense_conv(
            slabs, weight[:, :, tap], stride[1:], padding[1:], dilation[1:], groups
        )
    return total.unflatten(0, (len(x), size)).movedim(1, 2)


def dense_conv_transpose(x, weight, shape, stride, padding, dilation, groups):
    """By its definition, the adjoint of the convolution from a grid of `shape`."""
    fine = x.new_zeros(len(x), weight.shape[1] * groups, *shape, requires_grad=True)
    coarse = dense_conv(fine, weight, stride, padding, dilation, groups)
    return torch.autograd.grad(coarse, fine, x, create_graph=True)[0]


@dataclass
class Layer:
    """A layer between two grids. It starts from the fine one unless it is transposed or inverse."""

    kind: str
    fine_shape: list
    kernel: list
    stride: list
    padding: list
    dilation: list
    inputs: int
    outputs: int
    groups: int = 1
    batch_size: int = 2
    density: float = 0.3
    bias: bool = True

    @staticmethod
    def random(kind, dimensions, seed):
        draw = random.Random(f"{kind} {dimensions} {seed}")

        def each(*choices):
            return [draw.choice(choices) for _ in range(dimensions)]

        wide = dimensions < 4
        kernel = each(1, 3, 3, 3 + 2 * wide) if kind == "submanifold" else each(1, 2, 3, 3 + wide)
        stride, padding, dilation = each(1, 2, 2, 3), each(0, 1, 1 + wide), each(1, 1, 1 + wide)
        if kind == "submanifold":
            stride, padding = each(1), [k // 2 * d for k, d in zip(kernel, dilation, strict=True)]
        room = {1: 300, 2: 20, 3: 6, 4: 3}[dimensions]
        shape = [d * (k - 1) + draw.randint(2, room) for k, d in zip(kernel, dilation, strict=True)]
        groups = draw.choice([1, 1, 2, 3])
        inputs, outputs = (groups * draw.choice([1, 2, 3, 7, 8, 17]) for _ in range(2))
        return Layer(
            kind, shape, kernel, stride, padding, dilation, inputs, outputs, groups,
            draw.randint(1, 3), draw.choice([0.05, 0.3, 1.0]), draw.random() < 0.7,
        )  # fmt: skip

    @property
    def upwards(self):
        return self.kind in ("transposed", "inverse")

    @property
    def window(self):
        return self.stride, self.padding, self.dilation

    def spans(self):
        """For each axis: the coarse size less one, and the fine cells left over."""
        axes = zip(self.fine_shape, self.kernel, *self.window, strict=True)
        return [divmod(n + 2 * p - d * (k - 1) - 1, s) for n, k, s, p, d in axes]

    def draw(self, dtype=torch.float32, device="cpu"):
        """Chooses the cells, and returns the features, weight and perhaps bias."""

        def cells(shape):
            rows = math.ceil(self.density * self.batch_size * math.prod(shape))
            return random_indices(shape, self.batch_size, rows)

        self.fine = cells(self.fine_shape)
        self.shape = [n + 1 for n, _ in self.spans()] if self.upwards else self.fine_shape
        self.indices = cells(self.shape) if self.upwards else self.fine
        first, second = (self.inputs, self.outputs) if self.upwards else (self.outputs, self.inputs)
        shapes = [(len(self.indices), self.inputs), (first, second // self.groups, *self.kernel)]
        shapes += [(self.outputs,)] * self.bias
        return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]

    def sparse(self, features, *parameters, algorithm=None):
        x = SparseTensor(features, self.indices.to(features.device), self.shape, self.batch_size)
        options = {"dilation": self.dilation, "groups": self.groups, "algorithm": algorithm}
        if self.kind == "submanifold":
            return functional.submanifold_conv(x, *parameters, **options)
        options |= {"stride": self.stride, "padding": self.padding}
        if self.kind == "strided":
            return functional.conv(x, *parameters, **options)
        if self.kind == "transposed":
            extra = [rest for _, rest in self.spans()]
            return functional.conv_transpose(x, *parameters, output_padding=extra, **options)
        fine = self.fine.to(features.device)
        like = SparseTensor(fine.float(), fine, self.fine_shape, self.batch_size)
        return functional.inverse_conv(x, like, *parameters, **options)

    def reference(self, features, weight, bias=0):
        """The output's features, indices and spatial shape."""

        def run(features, weight, groups):
            x = to_dense(features, self.indices, self.shape, self.batch_size)
            if self.upwards:
                return dense_conv_transpose(x, weight, self.fine_shape, *self.window, groups)
            return dense_conv(x, weight, *self.window, groups)

        output = run(features, weight, self.groups).movedim(1, -1)
        indices = self.fine
        if self.kind in ("strided", "transposed"):
            reached = run(torch.ones(len(features), 1), torch.ones(1, 1, *self.kernel), 1)
            indices = (reached[:, 0] > 0.5).nonzero().int()
        return output[tuple(indices.long().T)] + bias, indices, output.shape[1:-1]

    def check(self, dtype=torch.float32, tolerance=1e-5, algorithms=ALGORITHMS, device="cpu"):
        """Compares the cells, the output and every gradient with the reference."""
        tensors = self.draw(dtype, device)
        exact = [each.detach().cpu().double().requires_grad_() for each in tensors]
        features, indices, shape = self.reference(*exact)
        grad = torch.randn(features.shape).to(dtype)
        expected = [features, *torch.autograd.grad(features, exact, grad.double())]
        grad = grad.to(device)
        for algorithm in algorithms:
            output = self.sparse(*tensors, algorithm=algorithm)
            assert output.spatial_shape == shape
            assert torch.equal(output.indices.cpu(), indices)
            actual = [output.features, *torch.autograd.grad(output.features, tensors, grad)]
            assert {each.dtype for each in actual} == {dtype}
            errors = list(map(relative_error, actual, expected))
            assert all(error <= tolerance for error in errors), (algorithm, errors)
