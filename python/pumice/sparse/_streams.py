"""Lets tensors that Pumice keeps pass from one CUDA stream to another.

Users order and record the tensors that they can see. They cannot do that for a map, which one
stream's layer makes and another's may find in the cache.
"""

import torch
from torch import Tensor

# A CUDA graph reads these at every replay, and torch does not say when a graph is freed.
_captured: set["StreamGuard"] = set()


class StreamGuard:
    """For tensors of one device that the current stream fills, and that then never change."""

    def __init__(self, *tensors: Tensor | None) -> None:
        self._tensors = [each for each in tensors if each is not None]
        self._maker = _current_stream(self._tensors[0])
        self._readers = {self._maker}
        if self._maker is not None and _is_capturing():
            # A capture runs nothing, so the cache would hold a map that was never filled.
            raise RuntimeError(
                "sparse map: none can be made while a CUDA graph is captured; run the same layers "
                "on the same sparse tensor once before the capture"
            )

    def before_reading(self) -> None:
        """Puts the current stream after their filling, and their memory's reuse after its work."""
        if self._maker is None:
            return
        stream = _current_stream(self._tensors[0])
        if _is_capturing():
            # It may not wait for work outside it, and torch finishes all such work first.
            _captured.add(self)
            return
        if stream is None or stream in self._readers:
            return
        stream.wait_stream(self._maker)
        for tensor in self._tensors:
            tensor.record_stream(stream)
        self._readers.add(stream)


def _current_stream(tensor: Tensor) -> torch.Stream | None:
    return torch.accelerator.current_stream(tensor.get_device()) if tensor.is_cuda else None


def _is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()
