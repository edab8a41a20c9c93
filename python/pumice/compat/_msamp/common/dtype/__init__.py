from pumice.compat._msamp.common.dtype.dtypes import Dtypes, Floating, QType

__all__ = ["Dtypes", "Floating", "QType"]
