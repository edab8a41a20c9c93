"""Switches for spconv's GPU kernels. Frameworks set them; they change nothing here."""

SPCONV_ALLOW_TF32 = False
SPCONV_USE_DIRECT_TABLE = True
