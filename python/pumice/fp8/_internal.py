"""What the rest of Pumice may use from this package, beyond its public names."""

from pumice.fp8._kernels import LARGEST, Format, cast, decode, decode_sum
from pumice.fp8._linear import Layer, layers_by_weight
from pumice.fp8._weight import can_scale, scale_in_place, scaled_parameter
