"""How the native optimizers keep a moment in a parameter's state.

With 32 bits, `state[name]` is float32 in the parameter's shape, under torch's own name. With 8,
`state[name + "_codes"]` is int8 or uint8 in that shape, and `state[name + "_scales"]` has a float32
for every 256 of them. The keys differ so that torch's optimizers cannot mistake codes for values.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pumice import _C
from pumice.optim import _engine

BLOCK_SIZE = 256
# Smaller tensors are biases and norm weights: sensitive, and too few to cost memory.
SMALLEST_CODED = 4096

FLOAT32 = int(_C.Codec.float32)


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_cpu:
        _C.advise_huge_pages(tensor)
    return tensor.zero_()


def block_count(count: int, block_size: int = BLOCK_SIZE) -> int:
    return -(-count // block_size)


def encode(op: str, values: Tensor, moment: tuple[Any, ...]) -> None:
    """Stores float32 `values` in an engine's moment of any codec, rounding stochastically."""
    # The rule subtracts zero from its weight, for which the values serve.
    values = values.detach().clone()
    entry: _engine.Entry = (values, values, 0, 1, [moment], None)
    options = _engine.step_options(rule=_C.Rule.assign)
    _engine.run_step(op, [_engine.Batch(options, values.device, [entry])])


def decode(op: str, codes: Tensor, scales: Tensor, table: Tensor, block_size: int) -> Tensor:
    """float32 values of any 8-bit code, given its 256 levels."""
    values = torch.empty(codes.shape, dtype=torch.float32, device=codes.device)
    codes = codes.contiguous().view(torch.uint8)
    _C.run_table_task(op, _C.TableTask.decode, values, codes, scales, table, block_size)
    return values


class Moment:
    """One running statistic of a rule. An unsigned one is a divisor, and is never negative."""

    def __init__(self, name: str, *, signed: bool) -> None:
        self.name = name
        self.signed = signed
        self.codes_key = f"{name}_codes"
        self.scales_key = f"{name}_scales"
        self.keys = (name, self.codes_key, self.scales_key)
        self.codec = int(_C.Codec.tapered_signed if signed else _C.Codec.tapered_unsigned)
        self.code_dtype = torch.int8 if signed else torch.uint8

    def is_in(self, state: Mapping[str, Any]) -> bool:
        return self.name in state or self.codes_key in state

    def operand(self, state: Mapping[str, Tensor]) -> tuple[Any, ...]:
        """The coded moment as the engine takes it."""
        return self.codec, state[self.codes_key], state[self.scales_key]

    def zeros(self, parameter: Tensor, coded: bool) -> dict[str, Tensor]:
        shape, device = parameter.shape, parameter.device
        if not coded:
            return {self.name: zeros(shape, torch.float32, device)}
        return {
            self.codes_key: zeros(shape, self.code_dtype, device),
            self.scales_key: zeros((block_count(parameter.numel()),), torch.float32, device),
        }

    def filled(self, parameter: Tensor, coded: bool, value: float) -> dict[str, Tensor]:
        """`value`, which is positive, in every element."""
        result = self.zeros(parameter, coded)
        if coded:
            top = torch.iinfo(self.code_dtype).max
            result[self.codes_key].fill_(top)
            result[self.scales_key].fill_(value / _C.tapered_levels(self.signed)[top])
        else:
            result[self.name].fill_(value)
        return result

    def values(self, op: str, state: Mapping[str, Tensor]) -> Tensor:
        """In float32: the state's own tensor if it holds one."""
        if self.name in state:
            return state[self.name]
        codes = state[self.codes_key]
        levels = _C.tapered_levels(self.signed)
        table = torch.tensor(levels, dtype=torch.float32, device=codes.device)
        return decode(op, codes, state[self.scales_key], table, BLOCK_SIZE)

    def stored(
        self, op: str, parameter: Tensor, state: Mapping[str, Tensor], coded: bool
    ) -> dict[str, Tensor]:
        """A copy of this moment of `state`, on the parameter's device, in the wanted form."""
        count = state[self.name if self.name in state else self.codes_key].numel()
        if count != parameter.numel():
            raise ValueError(
                f"{op}: expected a parameter's state to be {parameter.numel()} elements, "
                f"got {count}"
            )
        result = self.zeros(parameter, coded)
        if result.keys() <= state.keys():
            return {key: tensor.copy_(state[key]) for key, tensor in result.items()}
        here = {key: state[key].to(parameter.device) for key in self.keys if key in state}
        values = self.values(op, here).float()
        if not coded:
            return {self.name: result[self.name].copy_(values)}
        if not values.isfinite().all():
            raise ValueError(f"{op}: {self.name} holds inf or NaN, which 8-bit state cannot hold")
        encode(op, values, self.operand(result))
        return result


def is_coded(parameter: Tensor, state_bits: int) -> bool:
    return state_bits == 8 and parameter.numel() >= SMALLEST_CODED
