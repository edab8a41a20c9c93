from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pumice import fp8
from pumice.compat._msamp.common.dtype import Dtypes, QType
from pumice.compat._msamp.nn import _ddp
from pumice.compat._msamp.nn.module import ScalingModule
from pumice.compat._msamp.nn.parameter import ScaledWeight, UnscaledWeight
from pumice.distributed._internal import rank_count
from pumice.fp8._internal import can_scale, scale_in_place

_RECIPES = {
    Dtypes.kfloat16: fp8.Recipe(weight_format="float16", scaling="delayed"),
    Dtypes.kfloat8_e4m3: fp8.Recipe(weight_format="e4m3", scaling="delayed"),
    Dtypes.kbfloat16: fp8.Recipe(weight_format=None, scaling="delayed"),
    Dtypes.kfloat32: fp8.Recipe(weight_format=None, scaling="delayed"),
}


def _recipe(op: str, weight_qtype: QType) -> fp8.Recipe:
    if weight_qtype not in _RECIPES:
        raise ValueError(
            f"{op}: expected weight_qtype to be kfloat16, kfloat8_e4m3, kbfloat16 or kfloat32, "
            f"got {weight_qtype!r}"
        )
    return _RECIPES[weight_qtype]


class FP8Linear(fp8.Linear, ScalingModule):
    """Its weight is a ScalingParameter from the start, whatever the optimizer."""

    _has_unscaled_weight = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        use_bias: bool = True,
        weight_qtype: QType = Dtypes.kfloat16,
        bias_type: torch.dtype = torch.float32,
    ) -> None:
        recipe = _recipe("FP8Linear", weight_qtype)
        super().__init__(in_features, out_features, use_bias, dtype=bias_type, recipe=recipe)
        self._store_as(weight_qtype)

    def _store_as(self, qtype: QType) -> None:
        self.recipe = _RECIPES[qtype]
        if qtype == Dtypes.kbfloat16:
            self.weight.data = self.weight.data.bfloat16()
        self._has_unscaled_weight = self.recipe.weight_format is None
        self._scale_weight()

    def _scale_weight(self) -> None:
        weight, format = self._parameters.get("weight"), self.recipe.weight_format
        if weight is not None and format is not None and can_scale(weight):
            scale_in_place(weight, format)
        self._mark_weight()

    def _mark_weight(self) -> None:
        weight: Any = self._parameters.get("weight")
        if type(weight) is fp8.ScaledTensor:
            weight.__class__ = ScaledWeight
        elif type(weight) is nn.Parameter and self._has_unscaled_weight:
            weight.__class__ = UnscaledWeight

    def _rounds_on_loading(self) -> bool:
        return True

    def _may_be_averaged(self) -> bool:
        """Without DDP, `all_reduce_grads` and the DeepSpeed engine send E4M3 anyway."""
        return False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_weight()


class LinearReplacer:
    @classmethod
    def replace(
        cls,
        model: nn.Module,
        weight_qtype: QType = Dtypes.kfloat16,
        src_rank: int = 0,
        group: dist.ProcessGroup | None = None,
    ) -> nn.Module:
        """Converts a container in place. A bare Linear gives a new layer."""
        op = "LinearReplacer.replace"
        if isinstance(model, DistributedDataParallel):
            raise ValueError(f"{op}: convert the model before wrapping it in DDP")
        _recipe(op, weight_qtype)
        if isinstance(model, nn.Linear) and _is_left_alone("", model):
            return model
        original, known = model, [each for each in model.modules() if type(each) is fp8.Linear]
        # This recipe changes no weight, and a layer whose weight is shared does not get it.
        default = _RECIPES[Dtypes.kfloat16]
        model = fp8.convert(model, default, skip=_is_left_alone)
        if model is not original:
            # Copying a parameter drops the attributes that a script gave it.
            for new, old in zip(model.parameters(), original.parameters(), strict=True):
                vars(new).update(vars(old) | vars(new))
        for module in model.modules():
            if type(module) is fp8.Linear:
                module.__class__ = FP8Linear
                if module.recipe == default and module not in known:
                    cast(FP8Linear, module)._store_as(weight_qtype)
        if rank_count(group) > 1:
            source = src_rank if group is None else dist.get_group_rank(group, src_rank)
            _ddp.broadcast_weights(model, source, group)
        _ddp.compress_under_ddp(model)
        return model


def _is_left_alone(name: str, module: nn.Module) -> bool:
    return not isinstance(module, nn.Linear) or bool(getattr(module, "use_fp32_linear", False))
