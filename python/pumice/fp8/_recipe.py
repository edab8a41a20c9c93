from dataclasses import dataclass
from typing import Literal

from pumice.fp8._kernels import Format, check_format


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a layer stores its weight and scales its operands.

    Attributes:
        weight_format: "float16" is what a float32 weight becomes when `AdamW` takes it; a 16-bit
            weight stays as it is. "e4m3" applies at once, and is for frozen weights or for `AdamW`,
            which keeps a master copy. None keeps weights and gradients ordinary.
        grad_format: Of the gradient, if the weight is scaled or `AdamW` has taken it. None
            keeps it ordinary.
        accumulation_format: What a scaled gradient becomes when another is added to it. A sum in
            E4M3 stops growing after 16 equal terms.
        scaling: "current" measures each operand before casting it. "delayed" scales inputs and
            output gradients by the largest of their last `window` amaxes, which saves a pass but
            saturates after a sudden rise. "row" gives each row of each operand its own scale.
    """

    weight_format: Literal["float16", "e4m3"] | None = "float16"
    grad_format: Format | None = "e4m3"
    accumulation_format: Format = "float16"
    scaling: Literal["current", "delayed", "row"] = "current"
    window: int = 16

    def __post_init__(self) -> None:
        choices = {
            "weight_format": ("float16", "e4m3", None),
            "scaling": ("current", "delayed", "row"),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(
                    f"Recipe: expected {name} to be one of {allowed}, got {getattr(self, name)!r}"
                )
        if self.grad_format is not None:
            check_format("Recipe", "grad_format", self.grad_format)
        check_format("Recipe", "accumulation_format", self.accumulation_format)
        if type(self.window) is not int or self.window < 1:
            raise ValueError(
                f"Recipe: expected window to be a positive integer, got {self.window!r}"
            )
        if self.window != Recipe.window and self.scaling != "delayed":
            raise ValueError(f"Recipe: window needs scaling='delayed', got {self.scaling!r}")


DEFAULT_RECIPE = Recipe()
