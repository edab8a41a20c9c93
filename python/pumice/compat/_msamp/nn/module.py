from torch import nn


class ScalingModule(nn.Module):
    """MS-AMP's base of modules with a ScalingParameter, which here any module can hold."""

    scaling_metas = None
