"""Makers of test data. For a given NumPy seed they draw what spconv's do."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def params_grid(*params: Sequence[Any]) -> list[list[Any]]:
    """Every combination, with the last argument varying fastest."""
    return [list(combination) for combination in itertools.product(*params)]


def generate_sparse_data(
    shape: Sequence[int],
    num_points: Sequence[int],
    num_channels: int,
    integer: bool = False,
    data_range: tuple[Any, Any] = (-1, 1),
    with_dense: bool = True,
    dtype: DTypeLike = np.float32,
    shape_scale: int = 1,
) -> dict[str, NDArray[Any]]:
    """Random `features`, their `indices` with the batch entry last, and `features_dense`."""
    axes = [np.arange(size // shape_scale) * shape_scale for size in shape]
    cells = np.column_stack([each.ravel() for each in np.meshgrid(*axes)])
    if max(num_points) > len(cells):
        raise ValueError(
            f"generate_sparse_data: expected num_points to be at most {len(cells)}, the number of "
            f"cells, got {max(num_points)}"
        )
    # Shuffling numbers takes the same draws as shuffling rows, and is far faster.
    order = np.arange(len(cells))
    chosen = []
    for count in num_points:
        np.random.shuffle(order)
        chosen.append(cells[order[:count]])
    coordinates = np.concatenate(chosen)
    entries = np.repeat(np.arange(len(num_points)), num_points)
    draw: Any = np.random.randint if integer else np.random.uniform
    features = draw(*data_range, size=(len(entries), num_channels)).astype(dtype)

    data = {
        "features": features,
        "indices": np.column_stack([coordinates, entries]).astype(np.int32),
    }
    if with_dense:
        data["features_dense"] = np.zeros((len(num_points), num_channels, *shape), dtype)
        np.moveaxis(data["features_dense"], 1, -1)[(entries, *coordinates.T)] = features
    return data
