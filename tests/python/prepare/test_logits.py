import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import convert_to_fp32

from prepare.support import WORDS, assert_close, batch, counting, gradients, step, twins
from pumice.nn._prepare._logits import Operands


def saved_and_loaded(logits):
    file = io.BytesIO()
    torch.save(logits, file)
    return torch.load(io.BytesIO(file.getvalue()))


def written_through_a_view(logits):
    before, view = logits * 2, logits.view(-1, WORDS)
    view[:, 0] = 5
    logits /= 3
    return torch.stack([before, logits, view.view_as(logits)])


def as_data_of_another(logits):
    other = torch.zeros(1)
    other.data = logits.data
    return other


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + x)


READERS = {
    "argmax": lambda x: x.argmax(-1),
    "slice": lambda x: x[:, 1:-1, 3:].contiguous(),
    "numpy": lambda x: torch.from_numpy(x.detach().float().cpu().numpy()),
    "list": lambda x: torch.tensor(x[:1].tolist()),
    "dlpack": lambda x: torch.from_dlpack(x.detach()),
    "save": saved_and_loaded,
    "deepcopy": lambda x: torch.stack(copy.deepcopy([x.detach() * i for i in range(1, 5)])),
    "data": lambda x: x.data,
    "another's data": as_data_of_another,
    "cat": lambda x: torch.cat([x, 1 + x]),
    "double": lambda x: x.double().tanh(),
    "text": lambda x: torch.tensor(float(f"{x[0, 0, 0]:.3f}") + repr(x).startswith("tensor([[[")),
    "in place": written_through_a_view,
    "reshaped in place": lambda x: x.detach().transpose_(0, 2).unsqueeze_(0),
    "own function": Doubled.apply,
}


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    return twins()


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_logits_can_be_read_like_any_tensor(pair, reader, mode):
    inputs = batch()
    with mode():
        with counting() as calls:
            outputs = [each(**inputs) for each in pair]
        assert (calls["logits"], calls["linear_cross_entropy"]) == (0, 1)
        assert_close(*(READERS[reader](each[1]) for each in outputs))


def test_logits_may_be_read_in_another_mode_than_they_were_made_in(pair):
    inputs = batch()
    with torch.inference_mode():
        inferred = [each(**inputs).logits for each in pair]
    assert_close(*(each[:, 1:].float().view(2, -1) for each in inferred))
    trained = [each(**inputs).logits for each in pair]
    with torch.inference_mode():
        assert_close(*(each[:, 1:].float() for each in trained))
    assert_close(*(each[1] * each[0] for each in trained))


@pytest.mark.parametrize("family", ["llama", "gemma2", "bart"])
def test_logits_are_those_of_the_forward_pass_after_a_step(family):
    inputs, logits = batch(), []
    for model in twins(family):
        output = model(**inputs)
        output.loss.backward()
        torch.optim.SGD(model.parameters(), lr=10).step()
        for buffer in model.buffers():
            buffer.zero_()
        logits.append(output.logits)
    assert_close(*logits)


@pytest.mark.parametrize("family", ["llama", "gemma2", "bert", "gpt2"])
@pytest.mark.parametrize("own_share", [0, 1])
def test_a_custom_loss_has_gradients_through_the_logits(family, own_share):
    inputs, found = batch(), []
    for model in twins(family):
        output = model(**inputs)
        loss = output.logits.logsumexp(-1).square().mean()
        (loss + output.loss if own_share else loss).backward()
        found.append(gradients(model))
    assert_close(*found)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_gradient_of_the_logits_can_be_read_and_changed(family):
    inputs, found = batch(), []
    for model in twins(family):
        output = model(**inputs)
        (asked,) = torch.autograd.grad(output.loss, output.logits)
        output = model(**inputs)
        output.logits.register_hook(lambda grad: grad.clamp(min=-0.01))
        output.logits.retain_grad()
        output.loss.backward()
        found.append([asked, output.logits.grad, gradients(model)])
    assert_close(*found)


def test_second_derivatives():
    inputs, found = batch(), []
    for model in twins(attn_implementation="eager"):
        first = torch.autograd.grad(model(**inputs).loss, [*model.parameters()], create_graph=True)
        sum(each.square().sum() for each in first).backward()
        found.append(gradients(model))
    assert_close(*found, tolerance=1e-4)


def test_accelerates_widening_does_not_compute_them():
    prepared, model = twins()
    inputs = batch()
    with counting() as calls, torch.autocast("cpu"):
        output = convert_to_fp32(prepared(**inputs))
        output.loss.backward()
        assert calls["logits"] == 0
        expected = convert_to_fp32(model(**inputs)).logits
    assert_close(output.logits, expected, tolerance=0.02)
    assert torch.equal(output.logits, output.logits.bfloat16().float())


def test_the_copy_of_the_head_goes_with_the_logits(pair, monkeypatch):
    closed, close = [], Operands.close
    monkeypatch.setattr(Operands, "close", lambda x: closed.append(weakref.ref(x)) or close(x))
    gc.disable()
    try:
        losses = [pair[0](**batch()).loss]
        last = pair[0](**batch()).logits.detach()[:, -1:].clone()
        output = pair[0](**batch())
        assert [each() is None for each in closed] == [True, True, False]
    finally:
        gc.enable()
    assert losses[0].requires_grad
    assert last.shape == output.logits[:, -1:].shape


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": torch.tensor(50)},
        {"ignore_index": 7, "labels": torch.arange(24).view(2, 12) % 9},
        {"shift_labels": torch.arange(24).view(2, 12)},
        {"logits_to_keep": 6, "labels": torch.arange(12).view(2, 6)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_loss_takes_the_models_options(pair, options):
    inputs = batch() | options
    with counting() as calls:
        actual = step(pair[0], inputs)
    assert (calls["logits"], calls["linear_cross_entropy"]) == (0, 1)
    assert_close(actual, step(pair[1], inputs))


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, WORDS), labels.flatten(), **options)


def without_gradient(logits):
    with torch.no_grad():
        return logits * 2


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


def checkpointed(z, y):
    return torch.utils.checkpoint.checkpoint(cross_entropy, z, y, use_reentrant=False)


# Each has the number of fused losses that it should make.
LOSSES = {
    "smoothed": (1, lambda z, y: cross_entropy(z, y, label_smoothing=0.2)),
    "each token": (1, lambda z, y: cross_entropy(z, y, reduction="none").square().mean()),
    "shifted": (1, lambda z, y: cross_entropy(z[..., :-1, :].contiguous(), y[:, 1:])),
    "capped": (1, lambda z, y: cross_entropy(3 * torch.tanh(z * 2 / 5) / 7, y)),
    "twice": (2, lambda z, y: cross_entropy(z, y) + cross_entropy(z / 2, y.flip(0))),
    "capped twice": (0, lambda z, y: cross_entropy(z.tanh().tanh(), y)),
    "negated": (0, lambda z, y: cross_entropy(z.tanh() * -2, y)),
    "floored": (0, lambda z, y: cross_entropy(z + z.div(2, rounding_mode="floor"), y)),
    "bias after scale": (0, lambda z, y: cross_entropy(z * 2 + torch.arange(WORDS) / 9, y)),
    "weighted": (0, lambda z, y: cross_entropy(z, y, weight=torch.arange(WORDS) / 9)),
    "some words": (0, lambda z, y: F.cross_entropy(z[..., :50].flatten(0, 1), y.flatten() % 50)),
    "in place": (0, lambda z, y: cross_entropy(z.mul_(3), y)),
    "detached": (1, lambda z, y: cross_entropy(z, y) * cross_entropy(z.detach(), y)),
    "no_grad": (1, lambda z, y: cross_entropy(z, y) * cross_entropy(without_gradient(z), y)),
    "reversed": (0, lambda z, y: cross_entropy(Reversed.apply(z), y)),
    "checkpointed": (0, checkpointed),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_custom_loss_function_is_fused_only_where_that_is_the_same(pair, name):
    fused, loss = LOSSES[name]
    inputs, found = batch(), []
    with counting() as calls:
        for model in copy.deepcopy(pair):
            model.loss_function = lambda logits, labels, **_: loss(logits, labels)
            found.append(step(model, inputs))
    assert calls["linear_cross_entropy"] == fused
    assert_close(*found)


def test_a_hook_on_the_head_sees_and_changes_real_logits(pair):
    inputs, found, seen = batch(), [], []
    for model in copy.deepcopy(pair):
        model.lm_head.register_forward_hook(lambda _, x, z: seen.append(type(z)) or z.square())
        found.append(step(model, inputs))
    assert seen == [torch.Tensor] * 2
    assert_close(*found)


def test_what_would_miss_their_values_is_refused(pair):
    logits = pair[0](**batch()).logits
    with pytest.raises(NotImplementedError, match="without labels"):
        logits.data = torch.zeros(logits.shape)
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(logits.detach())


def test_bad_labels_are_refused(pair):
    tokens = batch()["input_ids"]
    with pytest.raises((IndexError, ValueError), match=f"{WORDS + 5}"):
        pair[0](tokens, labels=torch.full_like(tokens, WORDS + 5))
    with pytest.raises(ValueError, match="batch_size"):
        pair[0](tokens, labels=tokens[:, 1:])
    assert type(pair[0](tokens).logits) is torch.Tensor
