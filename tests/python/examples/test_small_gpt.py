import torch

from small_gpt import SmallGPT


def test_a_prediction_depends_only_on_earlier_bytes():
    model = SmallGPT(context=8)
    tokens = torch.randint(255, (2, 8))
    changed = tokens.clone()
    changed[:, 5] += 1
    differs = (model(tokens) != model(changed)).any(-1)
    assert differs.tolist() == [[False] * 5 + [True] * 3] * 2
