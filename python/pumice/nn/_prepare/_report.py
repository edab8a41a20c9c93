"""Says what `prepare` replaced, and what it left and why. Only here do class names matter."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from pumice._swap import changes_of
from pumice.nn._convert import is_converted
from pumice.nn._prepare._attention import Attention, has_other_rotation
from pumice.nn._prepare._gated import Gated
from pumice.nn._prepare._head import Head, output_layer
from pumice.nn._prepare._obstacles import obstacle
from pumice.nn._prepare._projections import Linear, Lora
from pumice.nn._prepare._routed import Routed

_LINEAR, _LORA, _NORM, _MLP = "linear layer", "LoRA layer", "norm", "gated MLP"
_ROTARY, _ATTENTION, _HEAD = "rotary embedding", "attention layer", "loss head"
_ORDER = (_LINEAR, _LORA, _NORM, _MLP, _ROTARY, _ATTENTION, _HEAD)
_MOST_NAMES = 4


def describe(model: torch.nn.Module) -> str:
    replaced: Counter[str] = Counter()
    routed: Counter[str] = Counter()
    left: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for module in model.modules():
        name, parts = type(module).__name__, list(_replaced(module))
        replaced.update(parts)
        if Routed() in changes_of(module) and not isinstance(module, torch.nn.Embedding):
            routed[name] += 1
        for reason in _left(module, parts):
            left[reason][name] += 1
    counts = [f"{replaced[n]} {n}{'s' * (replaced[n] > 1)}" for n in _ORDER if replaced[n]]
    lines = [f"pumice.prepare replaced {', '.join(counts) or 'no layer'}."]
    if any(each.is_cuda for each in model.parameters()):
        lines.append("  On a GPU, the matrix products and the attention stay torch's.")
    elif routed:
        lines.append(f"  It also takes 16-bit products and any attention in {_list(routed)}.")
    lines += [f"  Left {_list(names)}: {reason}." for reason, names in left.items()]
    return "\n".join(lines)


def _list(names: Counter[str]) -> str:
    shown = [f"{count} {name}" for name, count in names.most_common(_MOST_NAMES)]
    return ", ".join(shown) + (" and others" if len(names) > _MOST_NAMES else "")


def _implementation(module: Any) -> str:
    return getattr(getattr(module, "config", None), "_attn_implementation", "sdpa") or "eager"


def _replaced(module: torch.nn.Module) -> Iterator[str]:
    if is_converted(module):
        yield _NORM
    for change in changes_of(module):
        if isinstance(change, Attention):
            if change.rotates:
                yield _ROTARY
            if change.attends and _implementation(module) == "sdpa":
                yield _ATTENTION
        elif isinstance(change, Head):
            if any(isinstance(each, Linear) for each in changes_of(output_layer(module))):
                yield _HEAD
        elif part := {Linear: _LINEAR, Lora: _LORA, Gated: _MLP}.get(type(change)):
            yield part


def _left(module: torch.nn.Module, parts: list[str]) -> Iterator[str]:
    name, changes = type(module).__name__, changes_of(module)
    if not changes and not parts and (reason := obstacle(module)):
        # A wrapper, such as torch.compile's, has nothing of its own to replace.
        if list(module.parameters(recurse=False)) or _has_projection(module):
            yield reason
        return
    # MultiheadAttention only takes the weights of that subclass.
    is_taken = bool(parts) or Routed() in changes or name.startswith("NonDynamically")
    if isinstance(module, torch.nn.Linear) and not is_taken:
        yield "a subclass of Linear may compute something else"
    if re.search("Norm(Gated)?$", name) and not parts:
        yield "it was not shown to be a plain LayerNorm or RMSNorm"
    is_gated = any(re.fullmatch("gate_(up_)?proj|wi_0|w3", each) for each in module._modules)
    if is_gated and not parts and not name.endswith("Attention"):
        yield "it was not shown to be only a SiLU or GELU gate between linear layers"
    if has_other_rotation(module):
        yield "it has a rotary embedding that was not shown to be a plain rotation"
    if any(isinstance(each, Attention) and each.attends for each in changes):
        if _ATTENTION not in parts:
            yield f"its attention is {_implementation(module)!r}, and only 'sdpa' is replaced"
    elif name.endswith("Attention") and Routed() not in changes and _has_projection(module):
        yield "no attention function was found in it"
    if Head() in changes and _HEAD not in parts:
        yield "its output layer is not a plain linear layer, so the loss needs all logits"


def _has_projection(module: torch.nn.Module) -> bool:
    return any(isinstance(each, torch.nn.Linear) for each in module.children())
