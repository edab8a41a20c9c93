"""A tensor whose values are computed when something first needs them.

It stands below autograd, which records its operations as it would any tensor's. Views, casts and
arithmetic with constants give another lazy tensor. Every other operation gets the real values.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pumice._torch import call_without_overrides, change_metadata, make_wrapper, map_instances

_aten = torch.ops.aten
_VIEWS = {_aten.view.default, _aten.slice.Tensor, _aten.alias.default, _aten.detach.default}
_COPIES = {
    *(_aten._to_copy.default, _aten.clone.default, _aten.tanh.default),
    *(_aten.mul.Tensor, _aten.div.Tensor, _aten.add.Tensor),
}
# In inference mode these arrive whole, and may or may not be views.
_COMPOSITES = {_aten.to.dtype, _aten.reshape.default, _aten.flatten.using_ints}
# These reach for a tensor's memory without an operator.
_NEED_MEMORY = {
    *("numpy", "tolist", "__array__", "__dlpack__", "__reduce_ex__", "__repr__"),
    *("data_ptr", "untyped_storage", "storage", "share_memory_", "is_shared", "apply_", "map_"),
}


class Values:
    """The memory of a lazy tensor and its views. `compute` gives a new, contiguous tensor."""

    def __init__(self, compute: Callable[[], Tensor], size: int) -> None:
        self.compute: Callable[[], Tensor] | None = compute
        self.size = size
        self._tensor: Tensor | None = None

    def get(self) -> Tensor:
        if self.compute is not None:
            with torch.inference_mode(False), torch.no_grad():
                self._tensor, self.compute = self.compute(), None
        assert self._tensor is not None
        return self._tensor


class LazyTensor(Tensor):
    _memory: Values

    @classmethod
    def of(
        cls, compute: Callable[[], Tensor], shape: Sequence[int], dtype: Any, device: torch.device
    ) -> Any:
        layout = torch.empty(shape, dtype=dtype, device="meta")
        return cls._over(Values(compute, layout.numel()), layout, device)

    @classmethod
    def _over(cls, values: Values, layout: Tensor, device: torch.device) -> Any:
        tensor = make_wrapper(cls, layout, device)
        tensor._memory = values
        return tensor

    def is_computed(self) -> bool:
        """From then on it may have been changed in place."""
        return self._memory.compute is None

    def _may_copy_lazily(self) -> bool:
        """A lazy copy keeps all that `compute` holds, which a copy of a small part should not."""
        return self.numel() == self._memory.size

    def _place(self) -> tuple[Any, ...]:
        return self.shape, self.stride(), self.storage_offset()

    def _ordinary(self) -> Tensor:
        """The real values, with this tensor's place in the graph."""
        return self.as_strided(*self._place())

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self._ordinary(), memo)

    def _real(self) -> Tensor:
        return self._memory.get().as_strided(*self._place())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _NEED_MEMORY:
            return func(args[0]._ordinary(), *args[1:], **(kwargs or {}))
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0]._ordinary().data
        if func == Tensor.data.__set__ and isinstance(args[0], cls):  # type: ignore[attr-defined]
            raise _needs_clone("Assigning to .data")
        return call_without_overrides(func, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls):
            if func in _COMPOSITES:
                return func.decompose(*args, **kwargs)
            if torch.Tag.inplace_view in func.tags:
                if func.overloadpacket in (_aten.set_, _aten.resize_, _aten.resize_as_):
                    raise _needs_clone(func)
                return change_metadata(func, *args, **kwargs)
            if func in _VIEWS and not first.is_computed():
                return first._view(func, *args[1:], **kwargs)
            if func in _COPIES and first._can_defer(args[1:], kwargs):
                return first._copy(func, *args[1:], **kwargs)
        args, kwargs = map_instances(LazyTensor, LazyTensor._real, (args, kwargs))
        return func(*args, **kwargs)

    def _view(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        # A view is an inference tensor if its base is one, whatever the mode is now.
        with torch.inference_mode(self.is_inference()):
            memory = torch.empty(self._memory.size, dtype=self.dtype, device="meta")
            layout = func(memory.as_strided(*self._place()), *args, **kwargs)
            return self._over(self._memory, layout, self.device)

    def _can_defer(self, operands: Sequence[Any], options: dict[str, Any]) -> bool:
        for each in operands:
            if isinstance(each, Tensor):  # a bias
                if (
                    type(each) not in (Tensor, torch.nn.Parameter)
                    or (each.dtype, each.device) != (self.dtype, self.device)
                    or not (0 < each.dim() <= self.dim())
                    or not (each.numel() == each.shape[-1] == self.shape[-1])
                ):
                    return False
            elif not isinstance(each, int | float):
                return False
        return (
            not self.is_computed()
            and self._may_copy_lazily()
            and options.get("dtype", self.dtype).is_floating_point
            and options.get("device", self.device) == self.device
            and options.get("layout", self.layout) == self.layout
            and options.get("memory_format") not in (torch.channels_last, torch.channels_last_3d)
            and not options.get("pin_memory")
        )

    def _copy(self, func: Any, *operands: Any, **options: Any) -> Any:
        """The copy computes its values from the start, so a later write to `self` misses it."""
        operands = tuple(each.clone() if isinstance(each, Tensor) else each for each in operands)
        compute = functools.partial(
            _apply, self._memory.compute, self._place(), func, operands, options
        )
        return self.of(compute, self.shape, options.get("dtype", self.dtype), self.device)


def _needs_clone(operation: object) -> NotImplementedError:
    return NotImplementedError(
        f"{operation} would replace the memory of a prepared model's logits; "
        "use logits.data.clone(), or call the model without labels"
    )


def _apply(compute: Any, place: Any, func: Any, operands: Any, options: Any) -> Any:
    return func(compute().as_strided(*place), *operands, **options).contiguous()
