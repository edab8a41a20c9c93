import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pumice import _C, sparse
from pumice.compat._spconv import pytorch as spconv
from sparse.devices import on_cpu_and_cuda, on_hardware
from sparse.networks import SHAPE, Adapted, Native, Points, assert_close, leaves, scan

pytestmark = [
    pytest.mark.filterwarnings("ignore:SparseAvgPool", "ignore:.*lie in the cell"),
    pytest.mark.usefixtures("collector_off"),
]
# The compiler of torch 2.10 cannot copy an object's attributes, as `replace_feature` must.
ADAPTER_IS_WHOLE = torch.__version__ >= "2.11"
KINDS = [sparse.SparseTensor, spconv.SparseConvTensor]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def maps_built(monkeypatch):
    built, link = [], _C.sparse_link
    monkeypatch.setattr(_C, "sparse_link", lambda *each: built.append(link(*each)))
    return built


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


def results(run, model, *inputs):
    outputs = leaves(run(*inputs))
    loss = sum(each.float().sin().sum() for each in outputs if each.is_floating_point())
    wanted = [each for each in (*model.parameters(), *leaves(inputs)) if each.requires_grad]
    return outputs, torch.autograd.grad(loss, wanted)


def afresh(x):
    return type(x)(x.features, x.indices.clone(), x.spatial_shape, x.batch_size)


def open_rows(x):
    for each in leaves(x):
        torch._dynamo.mark_dynamic(each, 0)
    return x


@on_hardware
@pytest.mark.parametrize(
    ("network", "compiler"),
    [(Native, "aot_eager"), pytest.param(Adapted, "inductor", marks=pytest.mark.slow)],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_one_graph_trains_on_any_point_count_with_the_maps_of_eager_mode(
    network, compiler, maps_built
):
    model = network()
    whole = network is Native or ADAPTER_IS_WHOLE
    run = compiled(model, backend=compiler, fullgraph=whole)
    for rows in 300, 211, 1500:
        x = scan(network.tensor, rows)
        maps_built.clear()
        expected, maps = results(model, model, afresh(x)), len(maps_built)
        with torch.compiler.set_stance("fail_on_recompile" if whole and rows != 300 else "default"):
            assert_close(results(run, model, open_rows(x)), expected, 1e-4)
        assert len(maps_built) == 2 * maps


@on_hardware
def test_sparse_tensors_are_made_inside_a_graph():
    model = Points()
    run = compiled(model, dynamic=True)
    for rows in 300, 77:
        inputs = torch.rand(rows, 3), torch.randn(rows, 3, requires_grad=True)
        with torch.compiler.set_stance("default" if rows == 300 else "fail_on_recompile"):
            assert_close(results(run, model, *inputs), results(model, model, *inputs), 1e-5)


@on_hardware
def test_a_graph_that_may_break_does_not_at_a_strided_layer_and_takes_a_single_row():
    graphs = []
    model = nn.Sequential(
        sparse.Conv3d(3, 4, 2, 2), sparse.SubmanifoldConv3d(4, 4, 3), sparse.MaxPool3d(2)
    )
    run = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for cells in [[0, 0, 0, 0], [1, 5, 5, 5]], [[0, 0, 0, 0], [0, 1, 1, 1]], [[0, 0, 12, 0]] * 2:
        indices = torch.tensor(cells) + torch.tensor([[0, 0, 0, 0], [0, 0, 0, 2]])
        x = sparse.SparseTensor(torch.randn(2, 3), indices, SHAPE, 2)
        assert_close(results(run, model, x), results(model, model, x), 0)
    assert len(graphs) == 1


@on_cpu_and_cuda
def test_maps_pass_between_graphs_and_eager_layers_and_are_freed(maps_built):
    down, middle = spconv.SparseConv3d(3, 3, 2, 2, indice_key="a"), spconv.SubMConv3d(3, 3, 3)
    up = spconv.SparseInverseConv3d(3, 3, 2, "a")
    model = nn.Sequential(middle, down, middle, middle, up, middle)
    x = scan(spconv.SparseConvTensor, 100)
    expected = results(model, model, afresh(x))
    for inside in slice(0, 3), slice(3, 6):
        mixed = nn.Sequential(
            *model[: inside.start],
            compiled(model[inside], fullgraph=ADAPTER_IS_WHOLE),
            *model[inside.stop :],
        )
        maps_built.clear()
        assert_close(results(mixed, model, afresh(x)), expected, 1e-6)
        assert len(maps_built) == 3
    y = mixed(afresh(x))
    sites = weakref.ref(y._sites())
    del y
    gc.collect()
    assert sites() is None


@on_hardware
@pytest.mark.parametrize("kind", KINDS)
def test_indices_changed_inside_or_before_a_graph_get_new_maps(kind):
    layer = (sparse.SubmanifoldConv3d if kind is KINDS[0] else spconv.SubMConv3d)(3, 3, 3)

    def shrink(x):
        y = layer(x)
        y.indices[:, 1:] //= 2
        return layer(y)

    run, x = (
        compiled(shrink, fullgraph=kind is KINDS[0] or ADAPTER_IS_WHOLE),
        scan(kind, 150, (6, 6, 7)),
    )
    first, second = (kind(x.features, x.indices.clone(), SHAPE, 2) for _ in range(2))
    with torch.no_grad():
        for each in first, second:
            each.indices[:, 1:] *= 2
        assert_close(run(first), shrink(second), 0)
        first.indices[5, 3] = 14
        with pytest.raises(ValueError, match="axis 2 of row 5"):
            run(first)


@on_hardware
def test_rows_that_share_a_cell_under_autocast_and_checkpointing():
    model = spconv.SparseSequential(
        spconv.SubMConv3d(3, 4, 3),
        spconv.SparseConv3d(4, 4, 2, 2, indice_key="a"),
        spconv.SparseInverseConv3d(4, 4, 2, "a"),
    )

    def forward(features, indices):
        with torch.autocast(features.device.type, torch.bfloat16):
            y = model(spconv.SparseConvTensor(features, indices, SHAPE, 2))
        assert "replace_feature" in y.__dir__()  # As OpenPCDet's and mmdetection3d's blocks ask.
        return y.features, y.dense()

    x = scan(spconv.SparseConvTensor, 200)
    inputs = x.features, torch.cat([x.indices[:150], x.indices[100:150]])
    run = compiled(
        lambda *each: checkpoint(forward, *each, use_reentrant=False), fullgraph=ADAPTER_IS_WHOLE
    )
    assert_close(results(run, model, *inputs), results(forward, model, *inputs), 0)


@on_hardware
def test_a_graph_refuses_what_eager_mode_refuses():
    layer, x = sparse.Conv3d(3, 3, 2, 2), scan(sparse.SparseTensor, 2)

    @compiled
    def add(features, indices):
        return layer(x + sparse.SparseTensor(features, indices, SHAPE, 2)).features

    with pytest.raises(ValueError, match="same indices in the same order"):
        add(x.features, x.indices.flip(0))
    with pytest.raises(ValueError, match="rows 0 and 1 both at"):
        add(x.features, x.indices[[0, 0]])
    x.indices.copy_(torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]]))
    with pytest.raises(ValueError, match=r"at least 2 occupied cells .* without fullgraph"):
        add(x.features, x.indices.clone())
