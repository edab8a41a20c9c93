"""MS-AMP's import paths, with no launcher. DeepSpeed probes for apex, which is an adapter too."""

import torch

import pumice.compat

pumice.compat.install()


def main():
    import msamp

    assert callable(msamp.deepspeed.initialize)
    from msamp import deepspeed
    from msamp.common.dtype.dtypes import Dtypes
    from msamp.common.tensor import ScalingTensor
    from msamp.deepspeed.runtime.fp8.fused_optimizer import FP8Optimizer
    from msamp.nn.linear import FP8Linear

    model = msamp.nn.LinearReplacer.replace(torch.nn.Linear(8, 8), Dtypes.kfloat16)
    optimizer = msamp.optim.LBAdamW(model.parameters(), lr=0.02)
    assert isinstance(model, FP8Linear)
    assert callable(deepspeed.add_config_arguments)
    config = {"train_batch_size": 8}
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    assert isinstance(optimizer, FP8Optimizer)
    assert isinstance(engine.weight, ScalingTensor)
    losses = []
    for _ in range(20):
        losses.append(engine(torch.eye(8, device=engine.device)).square().mean())
        engine.backward(losses[-1])
        engine.step()
    assert losses[-1] < losses[0] / 4
    print("trained")


main()
