"""What the DeepSpeed tests share. It runs in other processes, which have imported DeepSpeed."""

import torch
import torch.distributed as dist

from compat.msamp_adapter.support import BATCH, Network, loss_of, share, values_of

CLIP = 0.3
WARM_UP = {"warmup_max_lr": 5e-3, "warmup_num_steps": 22, "warmup_type": "linear"}
CONFIG = {
    "train_batch_size": BATCH,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": CLIP,
    "optimizer": {"type": "AdamW", "params": {"lr": 5e-3, "weight_decay": 0.1}},
    "scheduler": {"type": "WarmupLR", "params": WARM_UP},
    "fp16": {"initial_scale_power": 8, "loss_scale_window": 7},
    "msamp": {"enabled": True, "opt_level": "O3"},
}


def initialize(**arguments):
    from pumice.compat._msamp import deepspeed

    return deepspeed.initialize(**arguments)


def engine_at(stage, seed=0, **more):
    config = CONFIG | {"zero_optimization": {"stage": stage}} | more
    return initialize(model=Network(seed + dist.get_rank()), config=config)[0]


def train(engine, steps, factor=1, **options):
    rank, ranks = share()
    for step in steps:
        for half in range(2):
            engine.backward(loss_of(engine, step, 2 * rank + half, 2 * ranks, **options) * factor)
            engine.step()


def snapshot(model, optimizer):
    def plain(value):
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        if isinstance(value, list):
            return [plain(each) for each in value]
        return value.tolist() if isinstance(value, torch.Tensor) else value

    return values_of(model).tolist(), plain(optimizer.state_dict())
