import enum
from typing import Any

from torch import Tensor

class Trust(enum.Enum):
    none = 0
    lamb = 1
    lars = 2
    clip = 3

class GradientEncoding(enum.Enum):
    plain = 0
    e4m3 = 1
    e5m2 = 2
    tapered = 3

class TableTask(enum.Enum):
    decode = 0
    encode = 1
    measure_and_encode = 2

# It also has the fields that `option_fields` lists in src/optim/rules/table.h.
class StepOptions:
    trust: Trust
    beta1: float
    beta2: float
    eps: float
    @property
    def rule(self) -> int:
        """Equal for rules that share a formula, as Adam and LAMB do."""

class MomentKind:
    """One running statistic of a rule. An unsigned one is a divisor, and is never negative."""

    @property
    def name(self) -> str: ...
    @property
    def signed(self) -> bool: ...

class UpdateRule:
    """A row of the rule table in src/optim/rules/table.h."""

    @property
    def name(self) -> str: ...
    @property
    def defaults(self) -> dict[str, float | bool]:
        """The fields of `StepOptions` that are this rule's to set. Betas are beta1, beta2, ..."""
    @property
    def moments(self) -> list[MomentKind]:
        """Every moment that the rule can have, whatever its settings."""
    @property
    def needs_step(self) -> bool:
        """False if a checkpoint may lack the step count, as that of torch's SGD does."""
    def options(self) -> StepOptions:
        """A new object with the rule's formula, trust ratio, kind of decay and defaults."""

class StateFormat:
    """A row of the format table in src/optim/engine/state_formats.h."""

    @property
    def name(self) -> str: ...
    @property
    def is_relative(self) -> bool:
        """Whether a signed moment is stored over the square root of the rule's first divisor."""
    @property
    def smallest_count(self) -> int:
        """A tensor of fewer elements keeps float32 state."""
    @property
    def block_size(self) -> int:
        """The number of elements that share a scale, or 0 if the format has no scales."""
    @property
    def has_table(self) -> bool:
        """Whether codes are indices into one of bitsandbytes' tables, and may have wider blocks."""
    def codec(self, signed: bool, /) -> int:
        """The first item of a moment's tuple."""
    def dtype(self, signed: bool, /) -> str:
        """The name that torch has for the dtype of the stored values."""
    def value_count(self, count: int, /) -> int:
        """The number of stored values for a tensor of `count` elements."""
    def scale_count(self, count: int, /) -> int:
        """The number of float32 scales for it, at the format's own block size."""

class PreparedStep:
    def workspace_bytes(self) -> int: ...
    def measure(self, trust_sums: Tensor, workspace: Tensor, /) -> None: ...
    def run(self, workspace: Tensor, trust_sums: Tensor | None = None, /) -> None: ...

class PreparedGradients:
    def workspace_bytes(self) -> int: ...
    def sum_squares(self, sums: Tensor, workspace: Tensor, /) -> None: ...
    def scale(self, factor: Tensor, workspace: Tensor, /) -> None: ...

def update_rules() -> dict[str, UpdateRule]:
    """Adam, AdamW, SGD, RMSprop, Adagrad, Lion, LAMB, LARS, AdEMAMix and Adamax, by name."""

def active_moments(options: StepOptions, /) -> list[MomentKind]:
    """The moments that a step with these options takes, in the order in which it takes them."""

def state_formats() -> dict[str, StateFormat]:
    """The rows by name."""

def state_bits_choices() -> list[int]: ...
def format_for(
    op: str, options: StepOptions, moment: str, state_bits: int, count: int, /
) -> StateFormat:
    """The format of a tensor of `count` elements. Raises if no format has those `state_bits`."""

# A moment is given as to `prepare_step`: float32 values alone, (codec, values, scales or None), or
# (codec, values, scales or None, block_size, paged). `values` is contiguous, and is
# float32, bfloat16 or float16.
def encode_moment(op: str, values: Tensor, moment: Tensor | tuple[Any, ...], /) -> None:
    """Writes the moment, rounding stochastically. A format with scales stores inf and NaN as 0."""

def decode_moment(op: str, moment: Tensor | tuple[Any, ...], values: Tensor, /) -> None:
    """Writes `values`."""

def pack_gradient(
    op: str, gradient: Tensor, codes: Tensor, scales: Tensor, adds: bool, noise_key: int, /
) -> None:
    """Writes the gradient, or adds it, to int8 codes and a scale for every 256 of them.

    The result is a gradient `(codes, GradientEncoding.tapered, scales)`, and a "tapered" moment.
    """

def split_weight(op: str, weight: Tensor, remainders: Tensor, values: Tensor, /) -> None:
    """Writes the 16-bit weight and its int8 remainders, from contiguous float32 values."""

def join_weight(op: str, weight: Tensor, remainders: Tensor, values: Tensor, /) -> None:
    """Writes `values`."""

def check_step_options(op: str, options: StepOptions, /) -> None: ...

# An entry is (weight, gradient, identity, step, [moment, ...], squared_update_norm or None), and
# goes on with a 16-bit weight's remainders, or with the scale and amax of a scaled weight.
# A gradient may be (payload, encoding, scale).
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
