import enum
from typing import Any

from torch import Tensor

class Rule(enum.Enum):
    sgd = 0
    adam = 1
    rmsprop = 2
    adagrad = 3
    lion = 4
    ademamix = 5
    assign = 6
    adamax = 7

class Trust(enum.Enum):
    none = 0
    lamb = 1
    lars = 2
    clip = 3

class Codec(enum.IntEnum):
    float32 = 0
    tapered_signed = 1
    tapered_unsigned = 2
    dynamic_signed = 3
    dynamic_unsigned = 4
    dynamic_positive = 5
    e4m3_signed = 6
    e4m3_positive = 7
    e5m2_signed = 8
    e5m2_positive = 9
    float16_signed = 10
    float16_positive = 11

class GradientEncoding(enum.Enum):
    plain = 0
    e4m3 = 1
    e5m2 = 2

class TableTask(enum.Enum):
    decode = 0
    encode = 1
    measure_and_encode = 2

# Its fields are those of src/optim/options.h.
class StepOptions:
    trust: Trust

class PreparedStep:
    def workspace_bytes(self) -> int: ...
    def measure(self, trust_sums: Tensor, workspace: Tensor, /) -> None: ...
    def run(self, workspace: Tensor, trust_sums: Tensor | None = None, /) -> None: ...

class PreparedGradients:
    def workspace_bytes(self) -> int: ...
    def sum_squares(self, sums: Tensor, workspace: Tensor, /) -> None: ...
    def scale(self, factor: Tensor, workspace: Tensor, /) -> None: ...

def check_step_options(op: str, options: StepOptions, /) -> None: ...
def prepare_step(
    op: str,
    options: StepOptions,
    entries: list[Any],
    lr: Tensor | None,
    loss_scale: Tensor | None,
    skip: Tensor | None,
    clip_factors: Tensor | None,
    /,
) -> PreparedStep: ...
def prepare_gradients(op: str, tensors: list[Any], writable: bool, /) -> PreparedGradients: ...
def run_table_task(
    op: str,
    task: TableTask,
    values: Tensor,
    codes: Tensor,
    scales: Tensor,
    table: Tensor,
    block_size: int,
    /,
) -> None: ...
def tapered_levels(is_signed: bool, /) -> list[float]: ...
