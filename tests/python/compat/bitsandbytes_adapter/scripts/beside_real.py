"""Uses the real quantized layers with the adapter's optimizers. ORDER: install-first or not."""

import sys
import warnings

import torch

import pumice.compat

if sys.argv[1] == "install-first":
    pumice.compat.install("bitsandbytes")
import bitsandbytes as bnb

torch.manual_seed(0)
early = bnb.nn.StableEmbedding(80, 64)
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    pumice.compat.install("bitsandbytes")
late = bnb.nn.Embedding(80, 64)

dense = torch.nn.Linear(64, 64, bias=False)
four = bnb.nn.Linear4bit(64, 64, bias=False, compress_statistics=True, quant_type="nf4")
eight = bnb.nn.Linear8bitLt(64, 64, bias=False, has_fp16_weights=False)
for layer, tolerance in ((four, 0.15), (eight, 0.03)):
    layer.load_state_dict(dense.state_dict())
    layer.to("cpu")
    assert layer.weight.element_size() == 1
    x = torch.randn(5, 64)
    assert (layer(x) - dense(x)).norm() < tolerance * dense(x).norm()
assert four.weight.quant_state.nested
assert bnb.functional.quantize_blockwise.__module__ == "bitsandbytes.functional"

trained = [early.weight, late.weight, dense.weight]
optimizer = bnb.optim.adamw.AdamW8bit(trained, lr=0.01, percentile_clipping=95)
tokens, losses = torch.arange(80), []
for _ in range(5):
    optimizer.zero_grad()
    loss = eight(four(dense(early(tokens) + late(tokens)))).float().square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 2
dtypes = [optimizer.state[weight]["state1"].dtype for weight in trained]
assert dtypes == [torch.float32, torch.float32, torch.uint8]
assert (bnb.functional.dequantize(*bnb.functional.quantize(x)) - x).norm() < 0.03 * x.norm()
print(type(optimizer).__module__)
