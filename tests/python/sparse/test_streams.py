"""What a cached map asks of CUDA's streams, with stand-ins. test_card.py has real ones."""

import gc
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch

from compat.spconv_adapter.support import scene
from pumice import sparse
from pumice.compat._spconv import pytorch as spconv
from pumice.sparse import _maps, _streams
from sparse.conv_reference import random_tensor


class Stream:
    def __init__(self):
        self.awaited, self.recorded = [], set()

    def wait_stream(self, other):
        self.awaited.append(other)

    def __reduce__(self):
        raise TypeError("torch's streams cannot be pickled")


@pytest.fixture
def cuda(monkeypatch):
    state = SimpleNamespace(stream=Stream(), capturing=False)
    monkeypatch.setattr(_streams, "_current_stream", lambda _: state.stream)
    monkeypatch.setattr(_streams, "_captured", set())
    monkeypatch.setattr(_streams, "_is_capturing", lambda: state.capturing)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, s: s.recorded.add(t.data_ptr()))
    return state


def test_a_second_stream_waits_once_for_the_stream_that_made_a_map(cuda):
    layer = sparse.SubmanifoldConv3d(4, 4, 3, algorithm="implicit_gemm")
    loader, first, second = cuda.stream, Stream(), Stream()
    x = random_tensor()
    sites = x._sites()
    cuda.stream = first
    layer(x)
    route = _maps.submanifold_map(sites, _maps.Window.of("", 3, 3)).route("implicit_gemm")
    cuda.stream = second
    layer(x)
    assert (loader.awaited, first.awaited, set(second.awaited)) == ([], [loader], {loader, first})
    kept = sites.indices, sites.keys, sites.order, *route.tables, *route.orders
    assert second.recorded >= {each.data_ptr() for each in kept}
    second.awaited.clear()
    layer(x)
    assert second.awaited == []


@pytest.mark.parametrize("use", [sparse.SparseTensor.to_dense, lambda x: x.indices])
def test_a_layers_new_cells_follow_its_result_to_another_stream(cuda, use):
    maker, y = cuda.stream, sparse.MaxPool3d(2)(random_tensor())
    cuda.stream = Stream()
    use(y)
    assert cuda.stream.awaited == [maker]


def test_the_maps_that_a_capture_read_outlive_their_sparse_tensor(cuda):
    x, layer = random_tensor(), sparse.SubmanifoldConv3d(4, 4, 3, algorithm="implicit_gemm")
    layer(x)
    route = _maps.submanifold_map(x._sites(), _maps.Window.of("", 3, 3)).route("implicit_gemm")
    kept = [weakref.ref(each) for each in (x._sites().indices, *route.tables, *route.orders)]
    cuda.capturing = True
    layer(x)
    del x, route
    gc.collect()
    assert all(each() is not None for each in kept)


def test_a_capture_reuses_maps_and_makes_none(cuda):
    x, layer, other = random_tensor(), *(sparse.SubmanifoldConv3d(4, 4, k) for k in (3, 5))
    layer(x)
    cuda.stream, cuda.capturing = Stream(), True
    layer(x)
    assert cuda.stream.awaited == []
    for _ in range(2):
        with pytest.raises(RuntimeError, match="once before the capture"):
            other(x)


@pytest.mark.usefixtures("cuda")
def test_a_pickle_holds_no_stream():
    y, up = spconv.SparseMaxPool3d(2, indice_key=0)(scene()), spconv.SparseInverseConv3d(3, 3, 2, 0)
    assert torch.equal(up(pickle.loads(pickle.dumps(y))).features, up(y).features)
