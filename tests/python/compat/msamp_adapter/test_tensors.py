import copy
import io
import math

import pytest
import torch
import torch.distributed as dist

import ranks
from pumice import fp8
from pumice.compat._msamp.common.dtype import Dtypes, Floating
from pumice.compat._msamp.common.tensor import ScalingMeta, ScalingTensor, TypeCast
from pumice.compat._msamp.nn import ScalingParameter, clip_grad_norm_

E4M3, E5M2, HALF = Dtypes.kfloat8_e4m3, Dtypes.kfloat8_e5m2, Dtypes.kfloat16
TORCH_TYPES = {
    E4M3: torch.float8_e4m3fn,
    E5M2: torch.float8_e5m2,
    HALF: torch.float16,
    Dtypes.kbfloat16: torch.bfloat16,
    Dtypes.kfloat32: torch.float32,
}


def scale_of(x, qtype):
    if qtype in (Dtypes.kbfloat16, Dtypes.kfloat32):
        return 1
    return 2.0 ** math.floor(math.log2(Floating.qfp_max[qtype] / x.abs().max()))


@pytest.mark.parametrize("qtype", TORCH_TYPES, ids=lambda qtype: qtype.name)
@pytest.mark.parametrize("with_meta", [False, True])
def test_cast_rounds_the_scaled_values(qtype, with_meta, device):
    x = torch.randn(5, 7, device=device) * 1e-3
    scale, meta = scale_of(x, qtype), ScalingMeta(qtype)
    result = x.cast(qtype, meta if with_meta else None)
    assert isinstance(result, ScalingTensor)
    assert not isinstance(x, ScalingTensor)
    assert result.qtype == qtype
    assert result.value.dtype == Dtypes.get_dtype_from_qtype(qtype)
    assert torch.equal(result.float(), (x * scale).to(TORCH_TYPES[qtype]).float() / scale)
    assert result.cast(qtype) is result
    for each in [result.meta, meta][: 1 + with_meta]:
        assert (each.scale, each.scale_inv) == (scale, 1 / scale)
        assert float(each.amax[0]) == pytest.approx(float(x.abs().max()), rel=2**-8)


@pytest.mark.parametrize("qtype", TORCH_TYPES, ids=lambda qtype: qtype.name)
def test_a_tensor_is_built_from_its_parts(qtype):
    x, meta = torch.randn(4, 4), ScalingMeta(qtype)
    value = TypeCast.cast_to_fp8(x, meta)
    expected = x.cast(qtype).float()
    assert torch.equal(ScalingTensor(value, meta).float(), expected)
    assert torch.equal(TypeCast.cast_from_fp8(value, meta, Dtypes.kfloat32), expected)
    with pytest.raises(TypeError, match="int64"):
        ScalingTensor(value.long(), meta)


def test_a_meta_made_by_hand_needs_no_amax():
    meta = ScalingMeta(HALF, scale_inv=torch.tensor(4.0))
    tensor = ScalingTensor(torch.tensor([1000.0, -2.0]).half(), meta)
    assert tensor.cast(E4M3).float().tolist() == [4096, -8]


@pytest.mark.parametrize("qtype", TORCH_TYPES, ids=lambda qtype: qtype.name)
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_overflow_is_reported(qtype, bad):
    assert torch.tensor([1, bad]).cast(qtype).has_inf_or_nan()
    assert not torch.tensor([1, 1e30]).cast(qtype).has_inf_or_nan()


@pytest.mark.parametrize("qtype", [E4M3, HALF], ids=lambda qtype: qtype.name)
def test_a_weight_that_a_step_spoilt_is_reported(qtype):
    weight = ScalingParameter(torch.ones(2).cast(qtype))
    weight.grad = torch.tensor([1, math.nan])
    fp8.AdamW([weight]).step()
    assert weight.has_inf_or_nan()


@pytest.mark.parametrize("amax", [0.0, math.inf, math.nan])
def test_an_unusable_amax_keeps_the_scale(amax):
    meta = ScalingMeta(E4M3)
    torch.ones(2).cast(E4M3, meta)
    torch.tensor([amax]).cast(E4M3, meta)
    assert meta.scale == 256


@pytest.mark.parametrize("amax", [1e-44, 3e38])
def test_scales_stay_finite(amax):
    meta = ScalingMeta(HALF)
    assert torch.tensor([amax]).cast(HALF, meta).float().isfinite().all()
    assert 0 < meta.scale < math.inf
    assert meta.scale * meta.scale_inv == 1


def test_a_full_window_delays_the_scale():
    meta, scales = ScalingMeta(E4M3, window_size=2), []
    for amax in (8.0, 2.0, 1.0, 1.0, math.inf, 4.0):
        torch.tensor([amax]).cast(E4M3, meta)
        scales.append(float(meta.scale))
    assert scales == [32, 128, 32, 128, 256, 64]


def test_a_given_scale_is_used_outside_in_time_scaling():
    with ScalingMeta.in_time_scaling_context(False):
        result = torch.tensor([1.0, 500]).cast(E4M3, ScalingMeta(E4M3, scale=torch.tensor(2.0)))
    assert result.float().tolist() == [1, 224]


def test_multiplying_changes_only_the_scale():
    tensor = torch.randn(8).cast(E4M3)
    values, payload = tensor.float(), tensor.value.clone()
    tensor.mul_(6.0).div_(torch.tensor([2.0]))
    assert torch.equal(tensor.value, payload)
    assert torch.equal(tensor.float(), values * 3)


def test_transposed_casts():
    x = torch.randn(3, 5)
    expected = x.cast(E5M2).float()
    for result, transposed in (
        x.fused_cast_transpose(E5M2),
        x.fused_cast_transpose(E5M2, ScalingMeta(E5M2)),
        (x.cast(E5M2), x.cast(E5M2).fp8_transpose()),
    ):
        assert torch.equal(result.float(), expected)
        assert torch.equal(transposed.float(), expected.t())
        assert transposed.value.is_contiguous()


def test_parameters_are_saved_and_copied():
    parameter = ScalingParameter(torch.randn(3, 3).cast(HALF))
    assert isinstance(parameter, ScalingParameter)
    assert parameter.requires_grad
    assert not isinstance(parameter.detach(), ScalingParameter)
    file = io.BytesIO()
    torch.save(parameter, file)
    file.seek(0)
    for other in (torch.load(file, weights_only=True), copy.deepcopy(parameter)):
        assert other.qtype == HALF
        assert torch.equal(other.float(), parameter.float())


@pytest.mark.parametrize(("max_norm", "factor"), [(1.0, 0.2), (9.0, 1), (0, 1), (-1, 1)])
def test_clipping(max_norm, factor):
    scaled, plain = ScalingParameter(torch.ones(1).cast(HALF)), torch.ones(1, requires_grad=True)
    scaled.grad, plain.grad = torch.tensor([3.0]).cast(E4M3), torch.tensor([4.0])
    assert clip_grad_norm_([scaled, plain], max_norm) == 5
    assert [float(scaled.grad.float()), float(plain.grad)] == pytest.approx(
        [3 * factor, 4 * factor], rel=1e-5
    )


def synced():
    rank = dist.get_rank()
    scale = torch.tensor([[1.0], [100.0]][rank]).cast(E4M3, sync=True).meta.scale
    bad = torch.tensor([[1.0], [math.nan]][rank]).cast(E4M3, sync=True)
    return float(scale), bad.has_inf_or_nan()


def test_sync_shares_the_largest_amax():
    assert ranks.run(synced, 2) == [(4.0, True)] * 2


def test_bad_types_are_named():
    with pytest.raises(TypeError, match="kInt32"):
        torch.ones(1).cast(Dtypes.kint32)
    with pytest.raises(TypeError, match="kFloat16"):
        torch.ones(1).cast(E4M3, ScalingMeta(HALF))
