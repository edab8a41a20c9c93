import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ranks
from prepare.support import assert_close, batch, counting, gradients, twins

PRELOAD = ("transformers.models.llama.modeling_llama", "transformers.models.bert.modeling_bert")


def own_batch():
    torch.manual_seed(dist.get_rank())
    return batch()


def losses(output):
    """The model's own, and one that also needs the logits."""
    return [lambda: output.loss, lambda: output.loss + output.logits.square().mean()]


def replicated():
    for options in {}, {"find_unused_parameters": True}:
        torch.manual_seed(0)
        models = [DistributedDataParallel(each, **options) for each in twins()]
        inputs = own_batch()
        for kind in 0, 1:
            found = []
            with counting() as calls:
                for model in models:
                    losses(model(**inputs))[kind]().backward()
                    found.append(gradients(model))
            assert (calls["linear_cross_entropy"], calls["logits"]) == (1, kind)
            assert_close(*found)


@pytest.mark.slow
def test_ddp():
    ranks.run(replicated, 2, preload=PRELOAD)


def sharded():
    cases = [
        ("llama", lambda model: model.model.layers, True),
        ("qwen3", lambda model: [*model.model.layers, model.lm_head], False),
        ("bert", lambda model: [model.cls], False),
    ]
    for family, units, is_fused in cases:
        torch.manual_seed(0)
        models = twins(family, tie_word_embeddings=family == "llama")
        inputs, found = own_batch(), []
        for model in models:
            for unit in *units(model), model:
                fully_shard(unit, reshard_after_forward=True)
            optimizer, results = torch.optim.SGD(model.parameters(), lr=0.1), []
            for kind in 0, 1:
                with counting() as calls:
                    output = model(**inputs)
                    losses(output)[kind]().backward()
                if model is models[0] and is_fused:
                    assert (calls["linear_cross_entropy"], calls["logits"]) == (1, kind)
                grads = [each.grad for each in model.parameters() if each.grad is not None]
                grads = [each.full_tensor().flatten() for each in grads]
                optimizer.step()
                optimizer.zero_grad()
                results += [output.loss, torch.cat(grads), output.logits]
            found.append(results)
        assert_close(*found)


@pytest.mark.slow
def test_fsdp2():
    ranks.run(sharded, 2, preload=PRELOAD)
