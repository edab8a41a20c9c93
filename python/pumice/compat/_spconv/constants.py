"""spconv's switches. Only the first changes anything here."""

import os

# Lets float32 convolutions on CUDA use TF32, even where torch's setting for matmuls does not.
SPCONV_ALLOW_TF32 = False

# Frameworks read these to learn the layout of a weight.
ALL_WEIGHT_IS_KRSC = True
FILTER_HWIO = False
SAVED_WEIGHT_LAYOUT = os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT", "")

# These build, tune or debug spconv's own kernels.
PACKAGE_NAME = "spconv"
NDIM_DONT_CARE = 3
SPCONV_BWD_SPLITK = [2**power for power in range(7)]
SPCONV_DEBUG_SAVE_PATH = ""
SPCONV_DIRECT_TABLE_HASH_SIZE_SCALE = 1.1
SPCONV_CPP_GEMM = SPCONV_CPP_INDICE_PAIRS = SPCONV_DO_SORT = SPCONV_USE_DIRECT_TABLE = True
DISABLE_JIT = EDITABLE_INSTALLED = SPCONV_CPP_INDICE_PAIRS_IGEMM = SPCONV_FX_TRACE_MODE = False
SPCONV_DEBUG_CPP_ONLY = SPCONV_DEBUG_NVRTC_KERNELS = SPCONV_DEBUG_WEIGHT = SPCONV_INT8_DEBUG = False
