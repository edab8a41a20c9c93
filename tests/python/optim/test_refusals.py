"""Bad settings and tensors get an error that names the cause, before anything changes."""

import math

import pytest
import torch

import pumice.optim
from optim.support import ADAMW, CLASSES, Case, each, refused, set_gradients, train, weights

BAD_SETTINGS = [
    *(Case(case.name, lr=-1.0) for case in CLASSES),
    *(Case(case.name, weight_decay=-1) for case in CLASSES),
    Case("AdamW", lr=math.nan),
    Case("AdamW", lr="fast"),
    Case("AdamW", lr=torch.tensor(-1.0)),
    Case("AdamW", lr=torch.ones(2)),
    Case("AdamW", eps=-1),
    Case("AdamW", betas=(0.9, 1.0)),
    Case("AdamW", betas=0.9),
    Case("AdamW", differentiable=True),
    Case("AdamW", state_bits=16),
    Case("AdamW", max_grad_norm=0),
    Case("AdamW", max_grad_norm=math.nan),
    Case("AdamW", percentile_clipping=101),
    Case("AdamW", percentile_clipping=0.5),
    Case("SGD", momentum=-0.1),
    Case("SGD", nesterov=True),
    Case("SGD", dampening=0.1, nesterov=True, momentum=0.9),
    Case("RMSprop", alpha=1.5),
    Case("Adagrad", lr_decay=-1),
    Case("Adagrad", initial_accumulator_value=-1),
    Case("Adagrad", initial_accumulator_value=math.inf),
    Case("Lion", betas=(-0.1, 0.9)),
    Case("LARS", trust_coefficient=0),
    Case("AdEMAMix", betas=(0.9, 0.999)),
    Case("AdEMAMix", t_alpha=-1),
    Case("AdEMAMix", t_beta3=10, betas=(0, 0.9, 0.9)),
]


def two_groups(case, parameters, **settings):
    groups = [{"params": [each]} for each in parameters]
    return getattr(pumice.optim, case.name)(groups, **settings)


@each(BAD_SETTINGS)
def test_a_bad_setting_is_refused_whenever_it_comes(case):
    cause = case.label.split("-")[1]
    with pytest.raises(ValueError, match=f"^{case.name}: .*{cause}"):
        case.build(weights())

    optimizer = train(two_groups(case, weights(), percentile_clipping=5), 1)
    with refused(optimizer, cause):
        optimizer.add_param_group({"params": weights([(3,)]), **case.settings})

    optimizer.param_groups[1].update(case.settings)
    with refused(optimizer, cause):
        optimizer.step()


def test_an_option_of_another_rule_is_refused_by_name():
    for name, option in [("AdamW", "nesterov"), ("SGD", "amsgrad"), ("LAMB", "max_unorm")]:
        with pytest.raises(TypeError, match=option):
            Case(name, **{option: True}).build(weights())


class Wrapper(torch.Tensor):
    """Has a shape but no memory, as DTensor has."""

    @staticmethod
    def __new__(cls, like):
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        raise NotImplementedError(function)


def ones(dtype=torch.float32, device="cpu"):
    return torch.ones(4, 1024, dtype=dtype, device=device)


BAD_TENSORS = {
    "sparse gradient": ("sparse", lambda: (ones(), ones().to_sparse())),
    "integer": ("int32", lambda: (ones(torch.int32), ones(torch.int32))),
    "float64": ("float64", lambda: (ones(torch.float64), ones(torch.float64))),
    "float64 gradient": ("gradient.*float64", lambda: (ones(), ones(torch.float64))),
    "integer gradient": ("gradient.*int64", lambda: (ones(), ones(torch.int64))),
    "float8 gradient": ("gradient.*float8", lambda: (ones(), ones(torch.float8_e5m2))),
    "complex": ("complex64", lambda: (ones(torch.complex64), ones(torch.complex64))),
    "meta": ("meta", lambda: (ones(device="meta"), ones(device="meta"))),
    "wrapped weight": ("Wrapper", lambda: (Wrapper(ones()), ones())),
    "wrapped gradient": ("Wrapper", lambda: (ones(), Wrapper(ones()))),
    "expanded weight": ("expanded", lambda: (torch.ones(1024).expand(4, 1024), ones())),
    "negated view": ("negated", lambda: (ones(), ones(torch.complex64).conj().imag)),
}


@pytest.mark.parametrize(("cause", "make"), BAD_TENSORS.values(), ids=BAD_TENSORS)
@pytest.mark.parametrize("first_step", [True, False])
@pytest.mark.parametrize("clipping", [{}, {"percentile_clipping": 5}], ids=["plain", "clipped"])
def test_a_bad_tensor_in_the_last_group_is_refused(cause, make, first_step, clipping):
    good = weights()
    optimizer = train(two_groups(ADAMW, good, **clipping), 0 if first_step else 1)
    weight, gradient = make()
    weight.grad_dtype = None
    weight.grad = gradient
    optimizer.add_param_group({"params": [weight]})
    set_gradients(good, 1)
    with refused(optimizer, cause):
        optimizer.step()


@pytest.mark.parametrize(("old", "new"), [(30, 40), (5000, 6000), (1, 5000), (5000, 30)])
def test_a_parameter_that_changed_size_is_refused(old, new):
    parameters = weights([(37,), (old,)])
    optimizer = train(ADAMW.build(parameters), 1)
    parameters[1].data = torch.ones(new)
    with refused(optimizer, f"state.*{new}.*{old}"):
        train(optimizer, 1)


def test_a_gradient_of_another_shape_is_refused():
    parameters = weights()
    optimizer = train(ADAMW.build(parameters), 1)
    parameters[0].grad.data = torch.ones(243, 17)
    with refused(optimizer, "gradient.*shape"):
        optimizer.step()
