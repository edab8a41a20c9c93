"""Switches for spconv's GPU kernels."""

# Lets float32 convolutions on CUDA use TF32, even where torch's setting for matmuls does not.
SPCONV_ALLOW_TF32 = False
# Frameworks set this. There is one kind of table here, so it changes nothing.
SPCONV_USE_DIRECT_TABLE = True
