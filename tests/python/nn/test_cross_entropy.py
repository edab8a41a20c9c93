import math
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from nn.norm_reference import BF16, DTYPES, F16, F32, assert_accurate, error, with_gradients
from nn.operator_checks import assert_taken_without_a_copy
from pumice import _C
from pumice.nn import _logit_tiles
from pumice.nn.functional import linear_cross_entropy

TOKENS, WORDS, WIDTH = 22, 45, 12
F64 = torch.float64
LEARNED = torch.tensor(0.5, requires_grad=True)
each_schedule = pytest.mark.parametrize("reduction", ["mean", "none"])


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    """Three tiles each way, of which the last is partial."""
    sizes = {"_WHOLE_ROW_LOGITS": 0, "_LEAST_WHOLE_ROWS": 8, "_SLICE_TOKENS": 8, "_SLICE_WORDS": 17}
    for name, size in sizes.items():
        monkeypatch.setattr(_logit_tiles, name, size)


@pytest.fixture(params=["dropped", "masked"])
def _ignored(request, monkeypatch):
    """Masked is what happens on CUDA."""
    if request.param == "masked":
        monkeypatch.setattr(_logit_tiles, "_can_read", lambda target: False)


def draw(dtype=F32, device="cpu"):
    shapes = [(2, TOKENS // 2, WIDTH), (WORDS, WIDTH), (WORDS,)]
    target = torch.randint(WORDS, (2, TOKENS // 2))
    target[0, :3] = torch.tensor([0, WORDS - 1, 17])
    target[1, 2:5] = -100
    return [torch.randn(shape).to(device, dtype) for shape in shapes], target.to(device)


def ours(x, head, bias=None, **options):
    return linear_cross_entropy(x, head, linear_bias=bias, **options)


def reference(x, head, bias=None, *, target, logit_scale=1, soft_cap=None, weight=None, **options):
    z = torch.nn.functional.linear(x, head, bias) * logit_scale
    z = soft_cap * torch.tanh(z / soft_cap) if soft_cap else z
    weight = None if weight is None else weight.to(z)
    return torch.nn.functional.cross_entropy(z.movedim(-1, 1), target, weight, **options)


def both(tensors, target, scale=0.7, **options):
    """Our loss and gradients, and the exact ones."""
    shape = target.shape if options.get("reduction") == "none" else ()
    grad = scale * (0.5 + torch.rand(shape, device=target.device))
    return [
        with_gradients(partial(function, target=target, **options), tensors, grad, dtype=dtype)
        for function, dtype in [(ours, None), (reference, F64)]
    ]


@each_schedule
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_everything_at_once(dtype, reduction, device):
    options = {"label_smoothing": 0.1, "logit_scale": 0.6, "soft_cap": 5.0, "reduction": reduction}
    actual, exact = both(*draw(dtype, device), weight=torch.rand(WORDS).to(device), **options)
    assert [each.dtype for each in actual] == [F32, dtype, dtype, dtype]
    assert_accurate(actual, exact, slack=2)


@pytest.mark.usefixtures("_ignored")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ignore_index": 17},
        {"label_smoothing": 0.2},
        {"label_smoothing": 1.0},
        {"logit_scale": -0.3},
        {"soft_cap": 2.0},
        {"weight": torch.linspace(0, 2, 2 * WORDS)[::2]},
    ],
    ids=lambda options: "-".join(options),
)
def test_each_option(options, reduction):
    tensors, target = draw()
    target[target == -100] = options.get("ignore_index", -100)
    assert_accurate(*both(tensors, target, reduction=reduction, **options), slack=2)


@each_schedule
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("trained", [0, 1, 2])
@pytest.mark.parametrize("ignoring", [False, True])
def test_one_gradient_of_strided_tensors(trained, dtype, reduction, ignoring):
    tensors, target = draw(dtype)
    target = (target if ignoring else target.clamp(min=0)).repeat_interleave(2, -1)[..., ::2]
    tensors = [each.repeat_interleave(2, -1)[..., ::2] for each in tensors]
    results = []
    for function, kind in (ours, dtype), (reference, F64):
        inputs = [each.detach().to(kind) for each in tensors]
        leaf = inputs[trained].requires_grad_()
        loss = function(*inputs, target=target, reduction=reduction)
        results.append([loss, *torch.autograd.grad(3 * loss.sum(), leaf)])
    assert_accurate(*results, slack=2)


def test_sixteen_bit_gradients_are_summed_in_float32():
    # Rounding after each of 150 tiles would be several times worse.
    x, head = torch.randn(1200, WIDTH).bfloat16(), torch.randn(5, WIDTH).bfloat16()
    actual, exact = both([x, head], torch.randint(5, (1200,)))
    assert error(actual[2], exact[2]) < 1.5 * error(exact[2].bfloat16(), exact[2])


@each_schedule
@pytest.mark.parametrize("low", [BF16, F16], ids=str)
def test_autocast(low, reduction):
    (x, head, _), target = draw(low)
    with torch.autocast("cpu", low):
        actual, exact = both([x, head.float()], target, reduction=reduction)
    assert [each.dtype for each in actual] == [F32, low, F32]
    assert_accurate(actual[:1], exact[:1], slack=20)
    assert_accurate([each.to(low) for each in actual[1:]], exact[1:])


def test_a_loss_scale_keeps_small_probabilities_in_float16():
    x, head = torch.ones(1, 1), torch.tensor([[0.0], [-18.0]])
    with torch.autocast("cpu", F16):
        actual, exact = both([x, head], torch.tensor([0]), scale=2.0**15)
    assert error(actual[2][1], exact[2][1]) < 1e-3


@pytest.mark.parametrize("count", [40, torch.tensor(40), torch.tensor([40.0], dtype=F64)])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_number_of_items_divides_the_sum(count, reduction):
    tensors, target = draw()
    loss = partial(ours, target=target, num_items_in_batch=count, reduction=reduction)
    total = partial(reference, target=target, reduction="sum")
    exact = with_gradients(lambda *x: total(*x) / 40, tensors, torch.ones(()), dtype=F64)
    assert_accurate(with_gradients(loss, tensors, torch.ones(())), exact, slack=2)


@pytest.mark.usefixtures("_ignored")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("tokens", [0, 9])
def test_no_token_counts(tokens, dtype, reduction):
    tensors = [torch.randn(tokens, WIDTH).to(dtype), *draw(dtype)[0][1:]]
    actual, exact = both(tensors, torch.full((tokens,), -100), reduction=reduction)
    torch.testing.assert_close(actual, exact, rtol=0, atol=0, equal_nan=True, check_dtype=False)


@each_schedule
def test_extreme_logits(reduction):
    (x, head, bias), target = draw()
    bias[1:17], bias[20] = -math.inf, 200
    target[(target > 0) & (target < 17)] = 20
    assert_accurate(*both([x, head, bias], target, reduction=reduction), slack=4)
    x[0, 0, 0] = math.nan
    assert ours(x, head, target=target, reduction=reduction).isnan().sum() == 1


@each_schedule
def test_a_retained_graph_gives_its_gradients_again(reduction):
    tensors, target = draw()
    leaves = [each.requires_grad_() for each in tensors]
    loss = ours(*leaves, target=target, reduction=reduction).sum()
    for scale, retain in (2, True), (3, True), (-1, False):
        (scale * loss).backward(retain_graph=retain)
    exact = reference(*(each.double() for each in leaves), target=target, reduction=reduction)
    expected = torch.autograd.grad(4 * exact.sum(), leaves)
    assert_accurate([each.grad for each in leaves], expected, slack=2)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_autograd_takes_the_weights_gradient(dtype):
    (x, head, _), target = draw(dtype)
    assert_taken_without_a_copy(lambda head: 2 * ours(x, head, target=target), head)


@pytest.mark.slow
def test_the_compiler_scales_the_weights_gradient_in_place():
    (x, head, _), target = draw()
    loss = torch.compile(ours, fullgraph=True)(x, head.requires_grad_(), target=target)
    saved = [each.data_ptr() for each in loss.grad_fn.saved_tensors]
    (grad,) = torch.autograd.grad(loss, head, torch.tensor(3.0))
    assert grad.data_ptr() in saved
    exact = reference(x.double(), head.double(), target=target)
    assert_accurate([grad], torch.autograd.grad(3 * exact, head), slack=2)


def test_a_gpu_takes_a_wide_model_in_fewer_tiles(monkeypatch):
    """Meta tensors take a GPU's branches, through torch's products."""
    tiles = []
    monkeypatch.setattr(_C, "cross_entropy_measure", lambda *_: None)
    monkeypatch.setattr(_C, "cross_entropy_gradient", lambda tile, *_: tiles.append(tile.shape))
    with torch.device("meta"):
        tensors = [torch.empty(shape, dtype=BF16) for shape in [(8, 2048), (WORDS, 2048), WORDS]]
        target, losses, statistics = torch.empty(8).long(), torch.empty(8), torch.empty(8, 4)
    logits = _logit_tiles.LogitTiles(*tensors, target, None, -100, 0.0, 1.0, 0.0, BF16)
    logits.measure(losses, statistics)
    logits.differentiate(losses, statistics, *map(torch.empty_like, tensors))
    assert tiles == [(8, 34), (8, 11)]


def test_a_recorded_graph_does_not_lose_a_gradient():
    (x, head, _), target = draw()
    graph = make_fx(lambda x, head: ours(x, head, target=target))(x.requires_grad_(), head)
    with pytest.raises(RuntimeError, match="record the graph again"):
        graph(x, head.requires_grad_()).backward()


def test_without_gradients_and_in_float64():
    tensors, target = draw()
    exact = reference(*(each.double() for each in tensors), target=target)
    with torch.inference_mode():
        assert_accurate([ours(*tensors, target=target, ignore_index=None)], [exact])
    assert error(ours(*(each.double() for each in tensors), target=target), exact) < 1e-14


def test_one_token_without_a_batch():
    (x, head, _), _ = draw()
    loss = ours(x[0, 0], head, target=torch.tensor(3), reduction="none")
    assert_accurate([loss], [-(head.double() @ x[0, 0].double()).log_softmax(0)[3]])


@pytest.mark.usefixtures("_ignored")
@pytest.mark.parametrize("word", [-1, WORDS])
def test_a_target_out_of_range_is_refused(word):
    tensors, target = draw()
    target[1, 7] = word
    with pytest.raises((IndexError, RuntimeError), match=r"from 0 to 44, or ignore_index \(-100\)"):
        ours(*tensors, target=target)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"reduction": "max"}, ValueError, "reduction to be 'mean', 'sum' or 'none', got 'max'"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing to be from 0 to 1"),
        ({"logit_scale": math.nan}, ValueError, "logit_scale to be finite"),
        ({"logit_scale": LEARNED}, TypeError, "logit_scale to be a number, got a tensor"),
        ({"soft_cap": LEARNED}, TypeError, "soft_cap to be a number, got a tensor"),
        ({"label_smoothing": LEARNED}, TypeError, "label_smoothing to be a number, got a tensor"),
        ({"soft_cap": 0}, ValueError, "soft_cap to be positive"),
        ({"num_items_in_batch": -1}, ValueError, "num_items_in_batch to be one number"),
        ({"num_items_in_batch": torch.ones(2)}, ValueError, "num_items_in_batch to be one number"),
        ({"num_items_in_batch": 3, "reduction": "none"}, ValueError, "None with reduction='none'"),
        ({"x": torch.ones(2, 11, 5)}, ValueError, r"input to be of shape \[2, 11, 12\]"),
        ({"x": torch.ones(2, 11, 12).long()}, TypeError, "input to be of a floating dtype"),
        ({"head": torch.ones(0, 12)}, ValueError, "at least one word"),
        ({"head": torch.ones(45, 12).half()}, TypeError, "linear_weight to be torch.float32"),
        ({"bias": torch.ones(1)}, ValueError, r"linear_bias to be of shape \[45\]"),
        ({"weight": torch.ones(44)}, ValueError, r"weight to be of shape \[45\]"),
        ({"weight": torch.ones(45, device="meta")}, ValueError, "weight to be on cpu"),
        ({"target": torch.ones(11, 2).long()}, ValueError, r"target to be of shape \[2, 11\]"),
        ({"target": torch.ones(2, 11, 45)}, TypeError, "target to be int64 indices"),
    ],
)
def test_bad_input_is_refused(change, kind, message):
    (x, head, _), target = draw()
    with pytest.raises(kind, match=f"linear_cross_entropy: expected .*{message}"):
        ours(**{"x": x, "head": head, "target": target, **change})


PEAK = """
import re, sys, torch
from pumice.nn.functional import linear_cross_entropy

def size(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024

def run(tokens, words):
    dtype = getattr(torch, sys.argv[1])
    x = torch.ones(tokens, 576, dtype=dtype, requires_grad=True)
    head = torch.ones(words, 576, dtype=dtype, requires_grad=sys.argv[2] == "trained")
    target = torch.arange(tokens) % words
    target[::100] = -100
    before = size("VmRSS")
    (linear_cross_entropy(x, head, target) / 2).backward()
    return size("VmHWM") - before - sum(each.nbytes for each in (x, head) if each.requires_grad)

run(8, 8)  # loads the code
print(run(4096, int(sys.argv[3])))
"""


# A trained 16-bit weight goes slice by slice, so four slices need the scratch of any number.
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "case", ["float32 trained 49152", "bfloat16 frozen 49152", "bfloat16 trained 7680"]
)
def test_the_scratch_is_under_64_megabytes(case):
    command = [sys.executable, "-c", PEAK, *case.split()]
    scratch = int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert 10e6 < scratch < 64e6
