"""Tells a model's hidden matrices, which Muon steps, from the parameters that it gives to AdamW."""

import inspect
import re
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from pumice.optim.base import Group

# These must match a whole part of a dotted name.
_HEAD = re.compile(r"(\w+_)?head|classifier|score|cls|logits|qa_outputs|embed_out|unembed\w*")
_TOP_LEVEL_HEAD = re.compile(r"output|fc")
_EMBEDDING = re.compile(r"(\w+_)?emb(ed\w*)?(_\w+)?|wte|wpe|shared|relative_attention_bias")
_REMEDY = 'pass parameter groups that have "use_muon": True or False'


def model_behind(params: Any) -> nn.Module | None:
    """The module itself, or the one whose `parameters()` or `named_parameters()` this is."""
    owner = (
        inspect.getgeneratorlocals(params).get("self") if inspect.isgenerator(params) else params
    )
    return owner if isinstance(owner, nn.Module) else None


def tensor_of(entry: Any) -> Any:
    """A group lists tensors, or pairs of a name and a tensor."""
    return entry[1] if isinstance(entry, tuple) else entry


def hidden_among(
    op: str, groups: Sequence[Group], model: nn.Module | None, is_whole: bool
) -> set[Tensor]:
    """Decides for the groups that do not say. Unless `is_whole`, a program may have chosen them."""
    entries = [each for group in groups if "use_muon" not in group for each in group["params"]]
    tensors = list(map(tensor_of, entries))
    matrices = {each for each in tensors if getattr(each, "ndim", None) == 2}
    is_whole = is_whole or not matrices.issuperset(tensors)
    named = [each for each in entries if isinstance(each, tuple)]
    if model is not None:
        named = list(model.named_parameters(remove_duplicate=False))
    named = [(name, each) for name, each in named if each.ndim == 2]
    if matrices and is_whole and not matrices <= {each for _, each in named}:
        raise ValueError(
            f"{op}: without names, it cannot tell hidden matrices from embeddings and heads; "
            f"pass the model or its named_parameters(), or {_REMEDY}"
        )

    heads = {each for name, each in named if _is_head(name)}
    embeddings = {each for name, each in named if _matches(_EMBEDDING, name.split(".")[-2:])}
    for module in model.modules() if model is not None else ():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            embeddings.add(module.weight)
        if head := getattr(module, "get_output_embeddings", lambda: None)():
            heads.update(head.parameters())
    hidden = matrices - heads - embeddings
    if not named or not (is_whole or hidden != matrices):
        return hidden
    if not heads and _runs_last(model, named[-1][1]):
        heads = {named[-1][1]}
        hidden -= heads

    # A matrix that is no layer's weight may be a table of positions.
    unsure = [(name, each) for name, each in named if "weight" not in name.rpartition(".")[2]]
    unsure += [] if embeddings or model is not None else named[:1]
    unsure += [] if heads else named[-1:]
    if names := {name: each for name, each in unsure if each in hidden}:
        warnings.warn(
            f"{op}: {', '.join(names)} may be an embedding or a head, and so goes to AdamW; "
            f"to decide yourself, {_REMEDY}",
            stacklevel=4,
        )
    return hidden.difference(names.values())


def _runs_last(module: nn.Module | None, matrix: Tensor) -> bool:
    """Only a `Sequential` is known to run its layers in the order in which it lists them."""
    if isinstance(module, nn.Sequential):
        return any(_runs_last(each, matrix) for each in module)
    return isinstance(module, nn.Linear) and module.weight is matrix


def _is_head(name: str) -> bool:
    parts = name.split(".")
    is_in_layer = any(part.isdigit() for part in parts[:-2])
    return _matches(_TOP_LEVEL_HEAD, parts[:1]) or (_matches(_HEAD, parts) and not is_in_layer)


def _matches(pattern: re.Pattern[str], parts: Sequence[str]) -> bool:
    return any(map(pattern.fullmatch, parts))
