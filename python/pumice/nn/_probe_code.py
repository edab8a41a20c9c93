"""Whether a probe can speak for a function at all.

A probe records every use of a tensor, but runs only once, on small tensors. It cannot see that the
code would do something else with another global flag, in another mode of torch, with an attribute
that it asks for with `getattr`, or from some length on. The function's instructions show that.
"""

import builtins
import dis
import functools
import re
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

_BUILTINS = (int, len, list, range, tuple, zip)
_REFUSED_INSTRUCTIONS = frozenset({"COMPARE_OP", "IMPORT_NAME", "STORE_GLOBAL"})
_ASKS_FOR_STATE = re.compile(r"_*(is|are|get)_.*|.*autocast.*|backends|__.*")
# Dimensions and exponents are smaller. A larger integer is a size that a probe may not reach.
_LARGEST_INTEGER = 4


def is_constant(value: object) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


def depends_only_on_arguments(function: Any, callers: tuple[Any, ...] = ()) -> bool:
    """True also for torch's own functions, whose calls a probe records."""
    if isinstance(function, functools.partial):
        bound = (*function.args, *function.keywords.values())
        return all(map(is_constant, bound)) and depends_only_on_arguments(function.func, callers)
    if isinstance(function, ModuleType):
        return function.__name__.partition(".")[0] in ("torch", "math")
    if isinstance(function, BuiltinFunctionType) and function not in _BUILTINS:
        is_known = str(function.__module__).partition(".")[0] in ("torch", "math")
        return is_known and not _ASKS_FOR_STATE.fullmatch(function.__name__)
    if not isinstance(function, FunctionType):
        return any(function is each for each in _BUILTINS)
    if function in callers or function.__globals__.get("__name__") == "torch.nn.functional":
        return True
    used = [cell.cell_contents for cell in function.__closure__ or ()]
    for each in _instructions(function.__code__):
        if (
            each.opname in _REFUSED_INSTRUCTIONS
            or (each.opcode in dis.hasname and _ASKS_FOR_STATE.fullmatch(each.argval))
            or (each.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and _is_large(each.argval))
        ):
            return False
        if each.opname == "LOAD_GLOBAL":
            used.append(function.__globals__.get(each.argval, vars(builtins).get(each.argval)))
    return all(depends_only_on_arguments(each, (*callers, function)) for each in used)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_large(constant: object) -> bool:
    if isinstance(constant, slice):
        constant = (constant.start, constant.stop, constant.step)
    if isinstance(constant, tuple | frozenset):
        return any(map(_is_large, constant))
    return isinstance(constant, int) and abs(constant) > _LARGEST_INTEGER
