"""How bitsandbytes lays out a parameter's state, and what each rule keeps there.

Moment N is `stateN`, in float32 or as uint8 indices into the table `qmapN`. Indices come with
`absmaxN`, a scale for each block of 256 or 2,048, or with `maxN`, one scale for the tensor.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from pumice import _C
from pumice._engine import formats
from pumice._engine.formats import MomentReader, State

BLOCK_SIZE, OLD_BLOCK_SIZE, WHOLE_TENSOR = 256, 2048, 0
NORM_HISTORY, UPDATE_NORM = "gnorm_vec", "unorm_vec"
_FLOAT32 = _C.state_formats()[formats.FLOAT32].codec(True)


@functools.cache
def dynamic_table(signed: bool, device: torch.device) -> Tensor:
    """The 256 levels that src/formats/dynamic.h describes. Shared, so never to be written."""
    with torch.inference_mode(False):
        parts = [torch.tensor([0, 1], dtype=torch.float32, device="cpu")]
        for decade in range(7):
            count = 2 ** (decade if signed else decade + 1)
            edges = torch.linspace(0.1, 1, count + 1, dtype=torch.float32, device="cpu")
            centres = edges.unfold(0, 2, 1).mean(dim=1) * 10.0 ** (decade - 6)
            parts += [centres, -centres] if signed else [centres]
        return torch.cat(parts).sort().values.to(device)


class MomentKeys:
    """The keys of one moment, or of several stacked along a new first dimension.

    `names` are the native optimizers' names for them.
    """

    def __init__(self, number: int, *names: str, is_divisor: bool = False) -> None:
        # The first moment has the signed table, even if it is never negative.
        self.signed, self.is_divisor = number == 1 or not is_divisor, is_divisor
        format = "dynamic_one_table" if self.signed else "dynamic"
        self.codec = _C.state_formats()[format].codec(not is_divisor)
        self.names = names
        self.stack = (len(names),) if len(names) > 1 else ()
        self.keys = tuple(f"{key}{number}" for key in ("state", "qmap", "absmax", "max", "new_max"))
        self.values, self.table, self.block_scales, self.tensor_scale, self.scratch = self.keys

    def rows(self, tensor: Tensor) -> tuple[Tensor, ...]:
        return tensor.unbind() if self.stack else (tensor,)

    def scales_key(self, state: Mapping[str, Any]) -> str:
        return self.tensor_scale if self.tensor_scale in state else self.block_scales

    def block_size(self, state: Mapping[str, Any]) -> int | None:
        """None for float32 state."""
        values = state[self.values]
        if values.dtype is not torch.uint8:
            return None
        if self.tensor_scale in state:
            return WHOLE_TENSOR
        rows = len(self.names)
        blocks = rows * formats.block_count(values.numel() // rows, BLOCK_SIZE)
        return BLOCK_SIZE if state[self.block_scales].numel() == blocks else OLD_BLOCK_SIZE

    def without(self, state: State) -> State:
        return {key: value for key, value in state.items() if key not in self.keys}

    def engine_moments(self, state: Mapping[str, Any], paged: bool) -> list[tuple[Any, ...]]:
        rows = self.rows(state[self.values])
        size = self.block_size(state)
        if size is None:
            return [(_FLOAT32, row, None, BLOCK_SIZE, paged) for row in rows]
        pairs = zip(rows, self.rows(state[self.scales_key(state)]), strict=True)
        return [(self.codec, row, scales, size, paged) for row, scales in pairs]

    def zeros(self, shape: tuple[int, ...], block_size: int | None, device: torch.device) -> State:
        stacked = (*self.stack, *shape)
        if block_size is None:
            return {self.values: formats.zeros(stacked, torch.float32, device)}
        state = {
            self.values: formats.zeros(stacked, torch.uint8, device),
            self.table: dynamic_table(self.signed, device),
        }
        if block_size == WHOLE_TENSOR:
            keys, count = [self.tensor_scale, self.scratch], 1
        else:
            keys = [self.block_scales]
            count = formats.block_count(torch.Size(shape).numel(), block_size)
        shape = (*self.stack, count)
        return state | {key: torch.zeros(shape, dtype=torch.float32, device=device) for key in keys}

    def decoded(self, op: str, state: Mapping[str, Any], device: torch.device) -> Tensor:
        """In float32, which may be the state's own tensor."""
        values: Tensor = state[self.values].to(device)
        size = self.block_size(state)
        if size is None:
            return values.float()
        table, scales = state[self.table].to(device), state[self.scales_key(state)].to(device)
        result = values.new_empty(values.shape, dtype=torch.float32)
        rows = map(self.rows, (result, values.contiguous(), scales))
        for row, codes, row_scales in zip(*rows, strict=True):
            _C.run_table_task(op, _C.TableTask.decode, row, codes, row_scales, table, size)
        return result

    def encoded(self, op: str, values: Tensor, block_size: int | None) -> State:
        state = self.zeros(values.shape[len(self.stack) :], block_size, values.device)
        if block_size is None:
            state[self.values].copy_(values)
        else:
            for row, moment in zip(
                self.rows(values), self.engine_moments(state, False), strict=True
            ):
                _C.encode_moment(op, row.contiguous(), moment)
        return state


@dataclass(frozen=True, eq=False)
class Family:
    """The optimizers that share a rule, and so the meaning of their state.

    Attributes:
        name: That of the rule.
        betas: The fields of `_C.StepOptions` that a group's `betas` stand for.
        moments: The moments, in the engine's order.
        extra: The moment of an ignored option, which an earlier adapter honoured and saved.
        settings: A group's other keys, with their defaults.
        ignored: Options that bitsandbytes ignores, with the values that ask for nothing.
    """

    name: str
    betas: tuple[str, ...]
    moments: tuple[MomentKeys, ...]
    extra: tuple[MomentKeys, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    ignored: Mapping[str, Any] = field(default_factory=dict)

    def reader(self, block_size: int | None, paged: bool) -> MomentReader:
        """For states of one form. Tensors can be thousands, so the common forms have short ways."""
        moments = self.moments
        if paged or moments[0].stack or block_size == WHOLE_TENSOR:
            return lambda state: [row for m in moments for row in m.engine_moments(state, paged)]
        if block_size is None:
            return itemgetter("state1", "state2") if moments[1:] else lambda s: (s["state1"],)
        keys = [(each.codec, each.values, each.block_scales) for each in moments]
        return lambda s: [(codec, s[key], s[of], block_size, False) for codec, key, of in keys]

    def named_betas(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """torch's own name for a beta, as in {"params": ..., "momentum": 0.5}, comes first."""
        pairs = zip(self.betas, group["betas"], strict=False)
        return {name: group.get(name, beta) for name, beta in pairs}


_MEAN = MomentKeys(1, "exp_avg")
_SQUARE = MomentKeys(2, "exp_avg_sq", is_divisor=True)
_WARM_UPS = {"alpha": 0.0, "t_alpha": None, "t_beta3": None}

ADAM = Family(
    "Adam",
    ("beta1", "beta2"),
    (_MEAN, _SQUARE),
    extra=(MomentKeys(3, "max_exp_avg_sq", is_divisor=True),),
    settings=_WARM_UPS,
    ignored={"amsgrad": False, "bias_correction": True, "adam_w_mode": True},
)
ADEMAMIX = Family(
    "AdEMAMix",
    ("beta1", "beta2", "beta3"),
    (MomentKeys(1, "exp_avg", "exp_avg_slow"), _SQUARE),
    settings=_WARM_UPS,
)
SGD = Family(
    "SGD",
    ("momentum", "dampening"),
    (MomentKeys(1, "momentum_buffer"),),
    ignored={"momentum": 0, "dampening": 0, "nesterov": False},
)
RMSPROP = Family(
    "RMSprop",
    ("alpha", "momentum"),
    (MomentKeys(1, "square_avg", is_divisor=True),),
    extra=(MomentKeys(3, "momentum_buffer"),),
    ignored={"alpha": 0, "momentum": 0, "centered": False},
)
ADAGRAD = Family(
    "Adagrad",
    (),
    (MomentKeys(1, "sum", is_divisor=True),),
    ignored={"lr_decay": 0, "initial_accumulator_value": 0},
)
LION = Family("Lion", ("beta1", "beta2"), (_MEAN,))

FAMILIES = (ADAM, ADEMAMIX, SGD, RMSPROP, ADAGRAD, LION)
TENSOR_KEYS = frozenset(
    [
        NORM_HISTORY,
        UPDATE_NORM,
        *(key for moment in ADAM.moments + ADAM.extra for key in moment.keys),
    ]
)
