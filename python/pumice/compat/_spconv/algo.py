from pumice.compat._spconv.core import ConvAlgo

__all__ = ["ConvAlgo"]
