from torch import Tensor

def rope(
    input: Tensor, cos: Tensor, sin: Tensor, output: Tensor, interleaved: bool, transposed: bool, /
) -> None: ...
