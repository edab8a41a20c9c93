"""What the rest of Pumice may use from this package, beyond its public names."""

from pumice.fp8._kernels import LARGEST, Format, cast, decode, decode_sum
from pumice.fp8._linear import Layer
from pumice.fp8._weight import scaled_parameter
