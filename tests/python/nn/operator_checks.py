"""Looks at what autograd keeps and what it copies."""

import torch


def saved_by(function, *tensors, describe=torch.Tensor.data_ptr):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(describe(x)), id):
        function(*tensors)
    return saved


def assert_taken_without_a_copy(loss_of, weight):
    addresses = []
    weight.requires_grad_().register_hook(lambda grad: addresses.append(grad.data_ptr()))
    loss_of(weight).backward()
    assert addresses == [weight.grad.data_ptr()]
