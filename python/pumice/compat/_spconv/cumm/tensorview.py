"""The wrapper around NumPy arrays that spconv's voxel generators take and return."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class Tensor:
    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    @property
    def shape(self) -> list[int]:
        return list(self._array.shape)

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def size(self) -> int:
        return self._array.size

    def dim(self, axis: int) -> int:
        return self.shape[axis]

    def cpu(self) -> "Tensor":
        return self

    def clone(self) -> "Tensor":
        return Tensor(self.numpy())

    def numpy(self) -> NDArray[Any]:
        """A copy."""
        return self._array.copy()

    def numpy_view(self) -> NDArray[Any]:
        return self._array


def from_numpy(arr: NDArray[Any]) -> Tensor:
    """Shares the array's memory."""
    if not isinstance(arr, np.ndarray):
        raise TypeError(f"from_numpy: expected a NumPy array, got {type(arr).__name__}")
    return Tensor(arr)
