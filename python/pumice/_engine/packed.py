"""A gradient in a byte an element, which torch sees as an ordinary `.grad`.

Adding to it, scaling it, zeroing it and taking its norm work on the codes. Any other operator is
given ordinary values, and if it writes to them they are the gradient from then on.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pumice import _C, _memory, _torch
from pumice._engine import clipping, formats
from pumice._engine.slots import WEIGHT_DTYPES

aten = torch.ops.aten
_OP = "gradient_bits=8"
_FORMAT = "tapered"


@functools.cache
def _format() -> tuple[int, int]:
    row = _C.state_formats()[_FORMAT]
    return row.codec(True), row.block_size


class Store:
    """What a packed gradient and its detached twins share."""

    def __init__(self, like: Tensor, key: Callable[[], int]) -> None:
        count = like.numel()
        self.layout = torch.empty_like(like, device="meta")
        # The pool, where activations have just made room, holds only floats.
        memory = _memory.empty(like, (-(-count // 2),), torch.bfloat16)
        self.codes = memory.view(torch.int8)[:count].view(like.shape)
        self.scales = like.new_empty(formats.block_count(count, _format()[1]), dtype=torch.float32)
        # Differs by parameter and by step.
        self.key = key
        # Replicas make equally many copies, but under DDP's `no_sync` not equally many sums.
        self.copies = self.sums = 0
        # The ordinary values that some operator was given to view or to write.
        self.lent: Tensor | None = None

    def pack(self, values: Tensor, adds: bool = False) -> None:
        noise_key = hash((self.key(), self.copies, self.sums)) % 2**64
        _C.pack_gradient(_OP, values, self.codes, self.scales, adds, noise_key)
        self.sums += 1
        self.publish()

    def replace(self, values: Tensor) -> None:
        self.copies, self.sums = self.copies + 1, 0
        self.pack(values)

    def decoded(self) -> Tensor:
        values = self.codes.new_empty(self.codes.shape, dtype=self.layout.dtype)
        _C.decode_moment(_OP, (_format()[0], self.codes, self.scales), values)
        if self.layout.is_contiguous():
            return values
        return torch.empty_like(self.layout, device=values.device).copy_(values)

    def values(self) -> Tensor:
        return self.decoded() if self.lent is None else self.lent

    def lend(self) -> Tensor:
        with torch.inference_mode(False):
            self.lent = self.values()
            # An alias, so that `is_packed` sees who still holds it.
            return self.lent.detach()

    def publish(self) -> None:
        """Shows changed codes to whoever holds a view."""
        if self.lent is not None:
            self.lent.copy_(self.decoded())

    def is_packed(self) -> bool:
        """Whether the codes are the gradient. To look at a view must not change a step."""
        if self.lent is None:
            return True
        if not torch.equal(self.lent, self.decoded()):
            return False
        if not _torch.has_aliases(self.lent):
            self.lent = None
        return True

    def operand(self) -> Any:
        if not self.is_packed():
            return self.lent
        return formats.ScaledGradient(self.codes, _C.GradientEncoding.tapered, self.scales)


class PackedGradient(Tensor):
    store: Store

    __torch_function__ = _torch.call_without_overrides

    @classmethod
    def of(cls, store: Store) -> "PackedGradient":
        gradient: PackedGradient = _torch.make_wrapper(cls, store.layout, store.codes.device)
        gradient.store = store
        return gradient

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if getattr(values, "store", None) is self.store:
            return
        values = _lent(values).detach()
        if not _is_dense_float(values):
            raise RuntimeError(
                f"{_OP}: a packed gradient cannot become {values.dtype} on {values.device}; call "
                "zero_grad() first"
            )
        # `Module.to` comes this way, with another dtype or device.
        store = Store(values, self.store.key)
        store.pack(values)
        vars(Tensor.__base__)["data"].__set__(self, PackedGradient.of(store))
        self.store, store.lent = store, values

    def numpy(self, *, force: bool = False) -> Any:
        return self.store.lend().numpy(force=force)

    def tolist(self) -> Any:
        return self.store.values().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedGradient({self.store.values()!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.store.values().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _dispatch(func, *args, **(kwargs or {}))


@formats.gradient_operand.register
def _operand(gradient: PackedGradient) -> Any:
    return gradient.store.operand()


def packed(gradient: Tensor, key: Callable[[], int], is_copy: bool = False) -> Tensor:
    """The gradient in codes, if they can stand for it. `is_copy` rounds it as `copy_` would."""
    if isinstance(gradient, PackedGradient):
        store = gradient.store
        store.key = key
        if store.is_packed() or _torch.has_aliases(store.values()):
            return gradient
        values, store.lent = store.values(), None
        store.pack(values)
        return gradient
    if not _is_dense_float(gradient) or gradient.requires_grad:
        return gradient
    store = Store(gradient, key)
    (store.replace if is_copy else store.pack)(gradient)
    return PackedGradient.of(store)


def _is_dense_float(value: object) -> bool:
    return (
        type(value) is Tensor
        and value.layout is torch.strided
        and value.dtype in WEIGHT_DTYPES
        and (value.is_cpu or value.is_cuda)
        and not value.is_neg()
    )


def _dispatch(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    if func in (aten.detach.default, aten.alias.default):
        with torch.inference_mode(args[0].is_inference()):
            return PackedGradient.of(args[0].store)
    if handler := _OF_LISTS.get(func):
        return handler(*args, **kwargs)
    handler = _ON_CODES.get(func)
    if handler and isinstance(args[0], PackedGradient) and args[0].store.is_packed():
        result = handler(*args, **kwargs)
        if result is not None:
            return result
    if torch.Tag.inplace_view in func.tags:
        raise RuntimeError(f"{_OP}: {func} cannot reshape a packed gradient; clone it first")
    # The schemas of collectives do not say what they write.
    aliased = {
        each.name: each.alias_info or func.namespace != "aten" for each in func._schema.arguments
    }

    def ordinary(name: str, value: Any) -> Any:
        return _torch.map_instances(PackedGradient, _lent if aliased[name] else _read, value)

    return func(*map(ordinary, aliased, args), **{k: ordinary(k, v) for k, v in kwargs.items()})


def _read(gradient: PackedGradient) -> Tensor:
    return gradient.store.values()


def _lent(value: Tensor) -> Tensor:
    return value.store.lend() if isinstance(value, PackedGradient) else value


# These give None for arguments that the codes cannot take.


def _fits(gradient: Tensor, other: Any) -> bool:
    return _is_dense_float(other) and (other.shape, other.device) == (
        gradient.shape,
        gradient.device,
    )


def _add(gradient: PackedGradient, other: Any, alpha: Any = 1) -> Tensor | None:
    if alpha != 1 or not _fits(gradient, other):
        return None
    gradient.store.pack(other, adds=True)
    return gradient


def _copy(gradient: PackedGradient, other: Any, non_blocking: bool = False) -> Tensor | None:
    if not _fits(gradient, other):
        return None
    gradient.store.replace(other)
    return gradient


def _zero(gradient: PackedGradient) -> Tensor:
    store = gradient.store
    store.codes.zero_()
    store.scales.zero_()
    store.copies = store.sums = 0
    store.publish()
    return gradient


def _rescale(operator: Any, gradient: PackedGradient, number: Any) -> Tensor | None:
    if isinstance(number, Tensor) and number.ndim:
        return None
    operator(gradient.store.scales, number)
    gradient.store.publish()
    return gradient


def _norm(
    gradient: PackedGradient,
    ord: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor | None:
    if ord != 2 or dim is not None or keepdim:
        return None
    squares = clipping.sum_squares(_OP, [gradient.store.operand()])
    return squares[0].sqrt().to(dtype or gradient.dtype)


def _check_and_unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """GradScaler's. A block's scale is not finite just where one of its values was not."""
    for each in gradients:
        is_packed = isinstance(each, PackedGradient) and each.store.is_packed()
        store = each.store if isinstance(each, PackedGradient) and is_packed else None
        checked = [store.scales if store else _lent(each)]
        aten._amp_foreach_non_finite_check_and_unscale_(checked, found_inf, inverse_scale)
        if store:
            store.publish()


def _on_each(operator: Any, tensors: list[Tensor], *args: Any) -> None:
    for each in tensors:
        operator(each, *args)


def norm_of_each(tensors: list[Tensor], ord: Any = 2, dtype: Any = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(each, ord, dtype=dtype) for each in tensors]


_ON_CODES: dict[Any, Callable[..., Tensor | None]] = {
    aten.add_.Tensor: _add,
    aten.copy_.default: _copy,
    aten.zero_.default: _zero,
    aten.mul_.Tensor: functools.partial(_rescale, Tensor.mul_),
    aten.mul_.Scalar: functools.partial(_rescale, Tensor.mul_),
    aten.div_.Tensor: functools.partial(_rescale, Tensor.div_),
    aten.div_.Scalar: functools.partial(_rescale, Tensor.div_),
    aten.linalg_vector_norm.default: _norm,
}
# These would otherwise unpack all of a model's gradients at once.
_OF_LISTS: dict[Any, Callable[..., Any]] = {
    aten._foreach_zero_.default: functools.partial(_on_each, Tensor.zero_),
    aten._foreach_mul_.Tensor: functools.partial(_on_each, Tensor.mul_),
    aten._foreach_mul_.Scalar: functools.partial(_on_each, Tensor.mul_),
    aten._foreach_div_.Tensor: functools.partial(_on_each, Tensor.div_),
    aten._foreach_div_.Scalar: functools.partial(_on_each, Tensor.div_),
    aten._foreach_norm.Scalar: norm_of_each,
    aten._amp_foreach_non_finite_check_and_unscale_.default: _check_and_unscale,
}
