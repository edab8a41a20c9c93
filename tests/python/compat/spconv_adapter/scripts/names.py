"""Compares the adapter's names, pairs and hash table with the real spconv's. For beside_real.py."""

import importlib
import inspect

import spconv.pytorch as real
import torch

from pumice.compat._spconv import pytorch as ours

# For each module, what the adapter lacks of the names that the module defines.
MISSING = {
    "constants": "AllocKeys BOOST_ROOT PACKAGE_ROOT SPCONV_NVRTC_MODE",
    "pytorch.constants": "",
    "pytorch.conv": "SparseConvolutionBase",
    "pytorch.core": "ImplicitGemmIndiceData ThrustSortAllocator",
    "pytorch.hash": "main",
    "pytorch.modules": "PrintCurrentTime PrintTensorMeta",
    "pytorch.pool": "SparseGlobalMaxOrAvgPool",
    "pytorch.tables": "",
    "pytorch.utils": "",
    "tools": "",
}


def public(value):
    return {name for name in dir(value) if not name.startswith("_")}


def arguments(function):
    return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]


def compare_modules():
    for path, missing in MISSING.items():
        first, second = (
            importlib.import_module(f"{root}.{path}")
            for root in ("spconv", "pumice.compat._spconv")
        )
        constants = {name for name in public(first) if name.isupper() and "constants" in path}
        own = {
            name
            for name in public(first)
            if getattr(getattr(first, name), "__module__", None) == first.__name__
        }
        assert (own | constants) - public(second) == set(missing.split()), path
        for name in constants & public(second):
            assert getattr(first, name) == getattr(second, name), name
    for name in "SparseMaxPool", "SparseAvgPool":
        first, second = (arguments(getattr(x.pool, name).__init__) for x in (real, ours))
        assert first == second, name
    assert arguments(real.ops.get_indice_pairs) == arguments(ours.ops.get_indice_pairs)


def compare_attributes(features, indices, shape):
    first, second = (x.SparseConvTensor(features, indices, shape, 2) for x in (real, ours))
    assert {*public(first), *vars(first)} <= set(dir(second))
    for name in "thrust_allocator", "int8_scale", "voxel_num", "is_quantized", "spatial_size":
        assert getattr(first, name) == getattr(second, name), name
    assert torch.equal(first.grid, second.grid)
    assert public(first._timer) - public(second._timer) == {"collect_by_name"}

    layers = [x.SubMConv3d(3, 2, 3, indice_key="key") for x in (real, ours)]
    for library, layer in zip((real, ours), layers, strict=True):
        modules = layer, library.SparseMaxPool3d(2), library.SparseSequential(layer)
        assert list(map(library.modules.is_sparse_conv, modules)) == [True, False, False]
    for_int8 = {"act_alpha", "act_beta", "act_type", "scale", "zero_point"}
    assert public(layers[0]) - public(layers[1]) == for_int8
    keys = [layer(x).indice_dict["key"] for layer, x in zip(layers, (first, second), strict=True)]
    assert public(keys[0]) <= public(keys[1])
    torch.testing.assert_close(*[(key.indice_pairs, key.indice_pair_num) for key in keys])


def pairs_by_cell(cells, pairs):
    """The order of new rows is free, so each is named by its cell."""
    return pairs[0], cells[pairs[1].long()].masked_fill(pairs[1, ..., None] < 0, -1)


def compare_pairs(features, indices, shape):
    n = len(shape)
    for kernel, stride, padding, dilation, extra, subm, transpose in [
        ([3, 5, 1, 3], 1, 0, 2, 0, True, False),
        ([3, 2, 1, 2], 2, 1, 1, 0, False, False),
        ([2, 3, 2, 2], 2, 0, 1, 1, False, True),
    ]:
        sizes = [kernel[:n], *([each] * n for each in (stride, padding, dilation, extra))]
        results = []
        for library in real, ours:
            cells, pairs, counts = library.ops.get_indice_pairs(
                indices, 2, shape, library.ConvAlgo.Native, *sizes, subm, transpose
            )
            results.append((cells.unique(dim=0), *pairs_by_cell(cells, pairs), counts))
        torch.testing.assert_close(*results)

    results = []
    for library in real, ours:
        x = library.SparseConvTensor(features, indices, shape, 2)
        key = library.pool.SparseMaxPool(n, 2, 2, indice_key="key")(x).indice_dict["key"]
        parts = (features[:30], indices[:30]), (features[20:], indices[20:])
        total = library.functional.sparse_add(
            *(library.SparseConvTensor(*part, shape, 2) for part in parts)
        )
        pairs = pairs_by_cell(key.out_indices, key.indice_pairs)
        results.append((*pairs, key.indice_pair_num, total.indices, total.features))
    torch.testing.assert_close(*results)


class Finished:
    """In the CPU build, each method of the table does its work, and then raises."""

    def __init__(self, table):
        self.table = table

    def __getattr__(self, name):
        def call(*arguments):
            try:
                return getattr(self.table, name)(*arguments)
            except RuntimeError as error:
                if "not compiled with cuda" not in str(error):
                    raise

        return call


def compare_hash_tables():
    for key_type, value_type in (torch.int32, torch.int64), (torch.int64, torch.float32):
        keys = (torch.randperm(90) * 7 - 100).to(key_type)
        values, results = torch.randint(99, (90,)).to(value_type), []
        for library in real, ours:
            table = library.hash.HashTable(torch.device("cpu"), key_type, value_type)
            if library is real:
                table._table = Finished(table._table)
            table.insert(keys[:40], values[:40])
            table.insert(keys[30:60])
            failed = table.insert_exist_keys(keys[50:], values[50:])
            found = table.query(keys, torch.full_like(values, -5))
            held, their_values, count = table.items()
            results.append(
                [failed, *found, held.sort().values, their_values[held.argsort()], count]
            )
            if value_type == torch.int64:
                results[-1] += [table.assign_arange_(), table.query(keys[:60])[0].sort().values]
        torch.testing.assert_close(*results)
