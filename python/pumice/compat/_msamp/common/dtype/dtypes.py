from dataclasses import dataclass
from typing import ClassVar

import torch

from pumice.fp8._internal import LARGEST, Format


@dataclass(frozen=True)
class QType:
    name: str
    value: int

    def __int__(self) -> int:
        return self.value


class Dtypes:
    kbyte = QType("kByte", 0)
    kint32 = QType("kInt32", 1)
    kfloat32 = QType("kFloat32", 2)
    kfloat16 = QType("kFloat16", 3)
    kbfloat16 = QType("kBFloat16", 4)
    kfloat8_e4m3 = QType("kFloat8E4M3", 5)
    kfloat8_e5m2 = QType("kFloat8E5M2", 6)

    # As bytes, the two FP8 types are told apart by the integer's sign.
    dtype_to_qtype: ClassVar[dict[torch.dtype, QType]] = {
        torch.float32: kfloat32,
        torch.float16: kfloat16,
        torch.bfloat16: kbfloat16,
        torch.uint8: kfloat8_e4m3,
        torch.int8: kfloat8_e5m2,
    }
    qtype_to_dtype: ClassVar[dict[QType, torch.dtype]] = {
        qtype: torch.uint8 if dtype.itemsize == 1 else dtype
        for dtype, qtype in dtype_to_qtype.items()
    }

    @classmethod
    def is_fp8_qtype(cls, qtype: QType) -> bool:
        return qtype in (cls.kfloat8_e4m3, cls.kfloat8_e5m2)

    @classmethod
    def get_dtype_from_qtype(cls, qtype: QType) -> torch.dtype:
        if qtype not in cls.qtype_to_dtype:
            raise TypeError(f"expected qtype to be a floating type of Dtypes, got {qtype!r}")
        return cls.qtype_to_dtype[qtype]


# The other floating types need no scale.
FORMATS: dict[QType, Format] = {
    Dtypes.kfloat8_e4m3: "e4m3",
    Dtypes.kfloat8_e5m2: "e5m2",
    Dtypes.kfloat16: "float16",
}
QTYPES = {name: qtype for qtype, name in FORMATS.items()}


class Floating:
    qfp_max: ClassVar[dict[QType, float]] = {
        qtype: LARGEST[FORMATS[qtype]] if qtype in FORMATS else torch.finfo(dtype).max
        for qtype, dtype in Dtypes.qtype_to_dtype.items()
    }
