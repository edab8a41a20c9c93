"""Uses spconv as OpenPCDet, mmdetection3d and Pointcept do."""

import importlib.metadata
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import pumice.compat

pumice.compat.install("spconv")


def openpcdet():
    import cumm.tensorview as tv
    import spconv

    assert float(spconv.__version__[2:]) >= 2.2
    assert importlib.metadata.version("spconv") == spconv.__version__
    spconv.constants.SPCONV_USE_DIRECT_TABLE = False
    with pytest.raises(ImportError):
        from spconv.utils import VoxelGeneratorV2  # noqa: F401
    with pytest.raises(ImportError):
        from spconv.utils import VoxelGenerator  # noqa: F401
    import spconv.pytorch as spconv
    from spconv.utils import Point2VoxelCPU3d

    generator = Point2VoxelCPU3d(
        vsize_xyz=[0.5, 0.5, 1.0],
        coors_range_xyz=np.array([0, -4, -1, 8, 4, 1], dtype=np.float32),
        num_point_features=4,
        max_num_points_per_voxel=5,
        max_num_voxels=100,
    )
    generator = pickle.loads(pickle.dumps(generator))  # for a data loader's workers
    points = np.array([[7.9, -4, 0.5, 9]], dtype=np.float32)
    voxels, cells, counts = (x.numpy() for x in generator.point_to_voxel(tv.from_numpy(points)))
    assert (voxels.shape, cells.tolist(), counts.tolist()) == ((1, 5, 4), [[1, 0, 15]], [1])

    layer = spconv.SparseConv3d(4, 8, (3, 1, 1), stride=(2, 1, 1), bias=False, indice_key="out")
    assert isinstance(layer, spconv.conv.SparseConvolution)
    indices = torch.from_numpy(np.pad(cells, ((0, 0), (1, 0))))
    x = spconv.SparseConvTensor(torch.from_numpy(voxels.sum(1)), indices, np.array([3, 16, 16]), 1)
    assert "replace_feature" in x.__dir__()
    assert layer(x).dense().shape == (1, 8, 1, 16, 16)


def mmdetection3d():
    import spconv
    from spconv.pytorch import SparseConv4d, SparseModule, SubMConv4d

    assert spconv.__version__ >= "2.0.0"

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = SubMConv4d(2, 2, 3), SparseConv4d(2, 2, 3)

    class SparseBlock(Block, SparseModule):
        def __init__(self):
            SparseModule.__init__(self)
            Block.__init__(self)

    loaded = []

    def load(self, state, prefix, metadata, *rest):
        loaded.append((prefix, metadata["version"]))
        nn.Module._load_from_state_dict(self, state, prefix, metadata, *rest)

    SparseModule._version, SparseModule._load_from_state_dict = 2, load
    block = SparseBlock()
    block.load_state_dict(SparseBlock().state_dict())
    assert loaded == [("", 2), ("first.", 2), ("second.", 2)]
    assert not list(block.buffers())


def pointcept():
    import spconv.pytorch as spconv
    from spconv import ConvAlgo, core

    assert spconv.ConvAlgo is spconv.ops.ConvAlgo is ConvAlgo is core.ConvAlgo
    stem = spconv.SubMConv3d(6, 4, kernel_size=5, padding=1, bias=False, indice_key="stem")
    final = spconv.SubMConv3d(4, 2, kernel_size=1, padding=1, bias=True)
    assert spconv.modules.is_spconv_module(stem)
    x = spconv.SparseConvTensor(
        features=torch.ones(1, 6),
        indices=torch.zeros(1, 4).int(),
        spatial_shape=[96] * 3,
        batch_size=1,
    )
    assert final(stem(x)).features.shape == (1, 2)


openpcdet()
mmdetection3d()
pointcept()
print("done")
