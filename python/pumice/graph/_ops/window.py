"""The geometry that convolutions and pools share."""

from collections.abc import Sequence

from pumice.graph._ops.registry import Op, Unsupported


class Window:
    """A node's strides, dilations and pads. The rank may be known only from the input."""

    def __init__(self, op: Op) -> None:
        self._op = op
        self.auto_pad = op.choice("auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
        self.is_same = self.auto_pad.startswith("SAME")
        for name in ("kernel_shape", "strides", "dilations"):
            values = op.get(name, ())
            if len(values) > 3 or min(values, default=1) < 1:
                raise Unsupported(f"{name}={values}")

    def strides(self, rank: int) -> list[int]:
        return self._op.get("strides") or [1] * rank

    def dilations(self, rank: int) -> list[int]:
        return self._op.get("dilations") or [1] * rank

    def spans(self, kernel: Sequence[int]) -> list[int]:
        dilations = self.dilations(len(kernel))
        return [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]

    def stated_pads(self, rank: int) -> tuple[list[int], list[int]]:
        pads = (self.auto_pad != "VALID" and self._op.get("pads")) or [0] * (2 * rank)
        return pads[:rank], pads[rank:]

    def pads(self, sizes: Sequence[int], kernel: Sequence[int]) -> tuple[list[int], list[int]]:
        """The padding before and after each spatial dimension."""
        if not self.is_same:
            return self.stated_pads(len(sizes))
        geometry = zip(sizes, self.strides(len(sizes)), self.spans(kernel), strict=True)
        return self.share(
            [max((size - 1) // step * step + span - size, 0) for size, step, span in geometry]
        )

    def share(self, totals: list[int]) -> tuple[list[int], list[int]]:
        less, more = [each // 2 for each in totals], [each - each // 2 for each in totals]
        return (less, more) if self.auto_pad == "SAME_UPPER" else (more, less)
