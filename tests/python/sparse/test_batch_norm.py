import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from accuracy import relative_error
from operator_uses import USES
from pumice import sparse
from pumice.sparse.functional import batch_norm
from sparse.devices import on_cpu_and_cuda, on_cuda, on_every_backend, on_hardware

TOLERANCES = {torch.float32: 2e-6, torch.bfloat16: 4e-3, torch.float16: 5e-4}


def new_norm(channels, **options):
    norm = nn.BatchNorm1d(channels, **options)
    with torch.no_grad():
        for name, tensor in norm.state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(0.5 if name == "running_var" else -2, 2)
    return norm


def fused(x, norm, residual=None, relu=True):
    return batch_norm(x, norm, residual=residual, activation=nn.ReLU() if relu else None)


def plain(x, norm, residual=None, relu=True):
    y = norm(x) if residual is None else norm(x) + residual
    return y.relu() if relu else y


def results(function, norm, x, residual, relu, grad, dtype=None):
    """The output, every gradient and the state, from copies of the arguments."""
    norm = copy.deepcopy(norm).to(dtype)
    x, residual = (
        None if each is None else each.detach().to(dtype).requires_grad_() for each in (x, residual)
    )
    y = function(x, norm, residual, relu)
    assert (y.grad_fn.name() == "BatchNormBackward") == (function is fused)
    y.backward(grad.to(y.dtype))
    leaves = [each for each in (x, residual, *norm.parameters()) if each is not None]
    return [y.detach(), *(each.grad for each in leaves if each.requires_grad), *norm.buffers()]


def check(norm, x, residual=None, relu=True, tolerance=None):
    grad = torch.randn_like(x) + 0.5
    expected = results(plain, norm, x, residual, relu, grad, torch.float64)
    for ours, exact in zip(results(fused, norm, x, residual, relu, grad), expected, strict=True):
        if ours.is_floating_point():
            assert relative_error(ours, exact) < (tolerance or TOLERANCES[ours.dtype])
        else:
            assert ours == exact


@on_every_backend
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_values_gradients_and_statistics_match_float64(dtype):
    for rows, channels, training, adds, relu in [
        (1100, 16, True, False, True),
        (130, 48, True, True, True),
        (77, 5, True, True, False),
        (9, 260, False, False, True),
        (40, 33, False, True, True),
        (3, 32, True, False, False),
    ]:
        x, residual = torch.randn(2, rows, channels).to(dtype)
        check(new_norm(channels).train(training), x, residual if adds else None, relu)


@on_cuda
def test_blocks_that_take_several_tiles():
    check(new_norm(129), torch.randn(4200, 129), relu=False)


@on_cpu_and_cuda
def test_strided_unaligned_and_negated_views():
    norm, grad = new_norm(8), torch.randn(50, 8)
    for x in torch.randn(8, 50).T, torch.randn(401)[1:].view(50, 8), torch._neg_view(grad + 1):
        ours, theirs = (
            results(f, norm, x, x, True, grad[:1].expand(50, 8)) for f in (fused, plain)
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@on_every_backend
def test_variance_survives_a_large_mean_an_outlier_and_a_drift():
    x = torch.randn(5000, 4) + 1e5
    x[0, 1] = -1e9
    x[:, 2] += torch.arange(5000) // 600 * 50
    x[:, 3] = 12345.678
    norm = nn.BatchNorm1d(4, momentum=1.0)
    y = batch_norm(x, norm)
    torch.testing.assert_close(norm.running_var.double(), x.double().var(0), rtol=1e-5, atol=1e-12)
    assert not y[:, 3].any()


@on_hardware
def test_bits_do_not_depend_on_the_thread_count():
    norm, (x, residual, grad) = new_norm(24), torch.randn(3, 9000, 24)
    before, found = torch.get_num_threads(), []
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            found.append(results(fused, norm, x, residual, True, grad))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options",
    [{"momentum": None}, {"momentum": 0}, {"track_running_stats": False}, {"affine": False}],
    ids=str,
)
def test_options_are_torchs_over_several_batches(options, training):
    ours = new_norm(6, **options).train(training)
    theirs = copy.deepcopy(ours)
    for rows in 20, 0, 31, 2:
        x = torch.randn(rows, 6) * 3 + 1
        torch.testing.assert_close(fused(x, ours), plain(x, theirs))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    check(ours, torch.randn(30, 6))


def test_frozen_parameters_and_statistics():
    norm = new_norm(6).requires_grad_(False)
    check(norm, torch.randn(30, 6))
    check(norm.eval(), torch.randn(30, 6))
    norm.train().track_running_stats = False
    check(norm, torch.randn(30, 6))
    norm.bias.requires_grad_()
    x = torch.randn(30, 6)
    grads = (torch.autograd.grad(f(x, norm).sum(), norm.bias) for f in (fused, plain))
    torch.testing.assert_close(*grads)


def test_one_row_is_refused_only_in_training():
    ours, x = new_norm(4), torch.randn(1, 4)
    theirs = copy.deepcopy(ours)
    for function, norm in (fused, ours), (plain, theirs):
        with pytest.raises(ValueError, match=r"more than 1 value .* torch.Size\(\[1, 4\]\)"):
            function(x, norm)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    check(ours.eval(), x)


@on_cpu_and_cuda
@pytest.mark.parametrize("training", [True, False])
def test_nan_and_infinity_go_where_torchs_do(training):
    norm, (x, residual, grad) = new_norm(8).train(training), torch.randn(3, 40, 8)
    x[0, 0], x[7, 1], x[0, 2], x[9, 3] = torch.nan, torch.inf, -torch.inf, torch.nan
    residual[3, 4], grad[5, 5], grad[6, 6] = torch.nan, torch.nan, torch.inf
    for added in None, residual:
        ours, theirs = (results(f, norm, x, added, True, grad) for f in (fused, plain))
        for mine, expected in zip(ours, theirs, strict=True):
            assert torch.equal(mine.isfinite(), expected.isfinite())
            torch.testing.assert_close(mine[mine.isfinite()], expected[mine.isfinite()])
        torch.testing.assert_close(ours[0], theirs[0], equal_nan=True)


@pytest.mark.parametrize("autocast", [False, True])
def test_dtypes_and_broadcasting_are_torchs(autocast):
    half, single, double = torch.bfloat16, torch.float32, torch.float64
    for features, parameters, added in [
        (half, single, half),
        (half, single, single),
        (half, half, half),
        (single, single, half),
        (double, double, double),
    ]:
        for shape in (20, 4), (4,), (1, 4):
            norm = new_norm(4, dtype=parameters)
            x, residual = torch.randn(20, 4, dtype=features), torch.randn(shape, dtype=added)
            with torch.autocast("cpu", enabled=autocast):
                ours, theirs = (f(x, copy.deepcopy(norm), residual) for f in (fused, plain))
            torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.04)


@pytest.mark.parametrize(
    ("norm", "x"),
    [
        (nn.BatchNorm1d(4), torch.ones(5, 3)),
        (nn.BatchNorm1d(4), torch.ones(4)),
        (nn.BatchNorm1d(4), torch.ones(5, 4, dtype=torch.float64)),
        (nn.BatchNorm1d(4, dtype=torch.bfloat16), torch.ones(5, 4)),
    ],
)
def test_errors_are_torchs(norm, x):
    with pytest.raises((RuntimeError, ValueError)) as theirs:
        plain(x, norm)
    with pytest.raises(theirs.type) as ours:
        fused(x, norm)
    assert str(ours.value) == str(theirs.value)


def test_a_sparse_tensor_is_refused():
    x = sparse.SparseTensor.from_dense(torch.ones(1, 4, 3))
    with pytest.raises(TypeError, match=r"residual to be a tensor, got a SparseTensor"):
        batch_norm(x.features, nn.BatchNorm1d(4), residual=x)


def test_other_modules_are_called():
    x, residual = torch.randn(2, 20, 4)
    for norm, activation in (new_norm(4), nn.GELU()), (nn.LayerNorm(4), nn.ReLU()):
        ours = batch_norm(x, norm, residual=residual, activation=activation)
        torch.testing.assert_close(ours, activation(norm(x) + residual))


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_second_derivatives(training, adds):
    norm, given = new_norm(6).train(training), torch.randn(2, 30, 6)

    def derivatives(function, dtype):
        own = copy.deepcopy(norm).to(dtype)
        x, residual = (each.to(dtype).requires_grad_() for each in given)
        leaves = [x, *own.parameters(), *[residual] * adds]
        y = function(x, own, residual if adds else None)
        first = torch.autograd.grad(y.pow(3).sum(), leaves, create_graph=True)
        return *first, *torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    pairs = zip(derivatives(fused, torch.float32), derivatives(plain, torch.float64), strict=True)
    assert max(relative_error(*pair) for pair in pairs) < 1e-5


@pytest.mark.parametrize("use", sorted(USES.keys() - {"compiled"}))
def test_each_of_torchs_ways_to_run_it(use, monkeypatch):
    # FlopCounterMode registers global hooks, and would so be given the modules.
    monkeypatch.setattr(sparse._plain, "has_hooks", lambda _: False)
    norm, x = new_norm(3, track_running_stats=False), torch.randn(6, 3)
    ours = USES[use](lambda x: fused(x, norm), x)
    theirs = USES[use](lambda x: plain(x, norm).clone(), x)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_a_traced_graph_updates_the_running_statistics():
    ours, x = new_norm(3), torch.randn(6, 3)
    graph = make_fx(lambda x: fused(x, ours))(x)
    theirs = copy.deepcopy(ours)
    torch.testing.assert_close(graph(x + 1), plain(x + 1, theirs))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_only_the_input_is_saved():
    x = torch.randn(100, 8, requires_grad=True)
    y = fused(x, new_norm(8))
    matrices = [each for each in y.grad_fn.saved_tensors if each is not None and len(each) == 100]
    assert [each is x for each in matrices] == [True]


def test_a_norm_may_be_shared_with_torchs_own_call():
    norm, x = new_norm(4), torch.randn(9, 4, requires_grad=True)
    theirs = copy.deepcopy(norm)
    ours, expected = (
        torch.autograd.grad((plain(x, own) * function(2 * x, own)).sum(), x)
        for function, own in ((fused, norm), (plain, theirs))
    )
    torch.testing.assert_close(ours, expected)


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.norm, self.relu, self.fuses = nn.BatchNorm1d(8), nn.ReLU(), function is fused

    def forward(self, x):
        x = x[x[:, 0] > -1]
        if not self.training:
            torch._check(x.shape[0] > 0)  # Torch's own BatchNorm needs to know.
        if self.fuses:
            return batch_norm(x.sin(), self.norm, residual=x, activation=self.relu)
        return plain(x.sin(), self.norm, x)


def test_one_graph_serves_every_row_count():
    ours, theirs, graphs = Block(fused), Block(plain), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(ours, backend=backend, fullgraph=True)
    for rows, offset in (30, 0), (41, 0), (20, -100):
        x = (torch.randn(rows, 8) + offset).requires_grad_()
        torch._dynamo.mark_dynamic(x, 0)
        found = []
        for run, model in (compiled, ours), (theirs, theirs):
            y = run(x)
            grads = torch.autograd.grad(y.square().sum(), [x, *model.parameters()])
            found.append([y, grads, model.state_dict()])
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert ["pumice.batch_norm_forward" in code for code in graphs] == [True]


def test_an_exported_graph_is_torchs_own_for_any_row_count():
    model = Block(fused).eval()
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(model, (torch.randn(30, 8),), dynamic_shapes=[rows])
    assert "pumice" not in program.graph_module.code
    x = torch.randn(45, 8)
    torch.testing.assert_close(program.module()(x), model(x))
