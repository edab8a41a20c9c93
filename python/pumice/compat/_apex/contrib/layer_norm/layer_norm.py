"""apex's FastLayerNorm, for any width."""

import torch
from torch import Tensor

from pumice.compat._apex._norm import apex_norm, as_function_class


def _fast_layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, memory_efficient: bool = False
) -> Tensor:
    return apex_norm(
        x, weight, bias, weight.shape, epsilon, memory_efficient,
        centered=True, like_weight=True,
    )  # fmt: skip


FastLayerNormFN = as_function_class(_fast_layer_norm)


class FastLayerNorm(torch.nn.Module):
    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False) -> None:
        super().__init__()
        self.epsilon = eps
        self.memory_efficient = memory_efficient
        self.weight = torch.nn.Parameter(torch.empty(hidden_size))
        self.bias = torch.nn.Parameter(torch.empty(hidden_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return _fast_layer_norm(x, self.weight, self.bias, self.epsilon, self.memory_efficient)
