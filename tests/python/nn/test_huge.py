import mmap

import pytest
import torch

from nn.norm_reference import BF16, assert_accurate, assert_same_bits, draw, ours, reference


@pytest.mark.slow
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_more_than_2_to_the_32_elements(place):
    """Takes 9 GB on the CPU, where x is mostly unwritten pages. x is the output's gradient too."""
    width, tail, spacing = 4096, 3, 4093
    rows = 2**32 // width + tail
    last, weight, bias = draw("layer", (tail, width), BF16, torch.float32, place)
    first = torch.randn_like(last[:1])
    if place == "cpu":
        memory = mmap.mmap(-1, rows * width * BF16.itemsize, flags=mmap.MAP_PRIVATE)
        x = torch.frombuffer(memory, dtype=BF16).view(rows, width)
    else:
        x = torch.zeros(rows, width, dtype=BF16, device=place)
    repeats = x[:-tail:spacing].copy_(first)
    x[-tail:] = last

    def run(x):
        leaves = [each.detach().requires_grad_() for each in (x, weight, bias)]
        output = ours("layer", *leaves)
        ends = output[-tail:].detach().clone()
        edge = torch.autograd.graph.get_gradient_edge(output)
        del output
        grad_x, grad_weight, _ = torch.autograd.grad(edge, leaves, x)
        return ends, grad_x[-tail:].clone(), grad_weight

    def exact_grad_weight(x):
        return (x.double() * reference("layer", x.double())).sum(0)

    *ends, grad_weight = run(x)
    assert_same_bits(ends, run(last)[:2])
    expected = len(repeats) * exact_grad_weight(first) + exact_grad_weight(last)
    assert_accurate([grad_weight], [expected])
