"""What only a card can show. No default device is set, so a tensor left on the CPU fails."""

import subprocess
import sys

import pytest
import torch

from accuracy import relative_error
from compat.spconv_adapter.support import results, scene, small_unet
from pumice import _C, sparse
from pumice.compat._spconv import pytorch as spconv

pytestmark = pytest.mark.cuda


@pytest.fixture
def torch_must_not_wait():
    yield lambda: torch.cuda.set_sync_debug_mode("error")
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:.*rows lie in the cell")
def test_the_only_waits_are_the_counted_ones(torch_must_not_wait):
    x, network = scene(), small_unet().cuda()
    indices = x.indices.cuda().repeat(2, 1)
    features = torch.randn(len(indices), 3, device="cuda", requires_grad=True)
    x = spconv.SparseConvTensor(features, indices, x.spatial_shape, 2)
    torch_must_not_wait()
    for expected in 3, 0:
        before = _C.count_of_device_reads()
        y = network(x)
        (y.dense().sum() + spconv.SparseGlobalMaxPool()(y).sum()).backward()
        assert _C.count_of_device_reads() - before == expected
    y = sparse.SparseTensor(features, indices, x.spatial_shape, 2, duplicates="mean")
    y.to_dense().sum().backward()
    sparse.voxelize(features, features, 0.5, origin=[-4] * 3, spatial_shape=[16] * 3)


def test_a_network_agrees_with_the_cpu():
    network, x = small_unet(), scene()
    expected = results(network, x)
    features = x.features.detach().cuda().requires_grad_()
    x = spconv.SparseConvTensor(features, x.indices.cuda(), x.spatial_shape, 2)
    assert max(map(relative_error, results(network.cuda(), x), expected)) < 1e-5


def test_points_go_to_voxels_and_back_as_on_the_cpu():
    def run(points):
        x, voxel_of_point = sparse.voxelize(points, points, 0.3)
        x = sparse.SparseTensor.from_dense(x.to_dense())
        generator = spconv.utils.PointToVoxel(
            [0.5] * 3, [-2] * 3 + [2] * 3, 3, 99, 4, points.device
        )
        return [x.indices, sparse.devoxelize(x.features, voxel_of_point), *generator(points)]

    points = torch.randn(5000, 3)
    for ours, theirs in zip(run(points.cuda()), run(points), strict=True):
        assert torch.equal(ours.cpu(), theirs)


def test_a_map_that_a_busy_stream_makes_serves_another():
    layer, x = sparse.SubmanifoldConv3d(3, 3, 3, device="cuda"), scene()
    parts = x.features.detach().cuda(), x.indices.cuda(), x.spatial_shape, 2
    # It stays alive, or the new map could be given memory that already holds the right one.
    twin = sparse.SparseTensor(*parts)
    expected, x = layer(twin).features, sparse.SparseTensor(*parts)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        layer(x)
    assert torch.equal(layer(x).features, expected)


@torch.no_grad()
def test_a_cuda_graph_replays_layers_whose_maps_exist():
    layer, x = sparse.Conv3d(3, 3, 3, 2, device="cuda"), scene()
    x = sparse.SparseTensor(x.features.cuda(), x.indices.cuda(), x.spatial_shape, 2)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    x.features.normal_()
    graph.replay()
    assert torch.equal(y.features, layer(x).features)


def test_indices_overwritten_behind_torchs_back_stop_the_card():
    script = """
import torch
from pumice import sparse
indices = torch.tensor([[0, 1], [0, 2]], device="cuda")
x = sparse.SparseTensor(torch.ones(2, 1, device="cuda"), indices, [8], 1)
indices.data[1, 1] = 5
print("stale:", sparse.SubmanifoldConv1d(1, 1, 3, device="cuda")(x).features.tolist())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode != 0
    assert "stale:" not in done.stdout
    assert "indices were overwritten" in done.stdout + done.stderr
