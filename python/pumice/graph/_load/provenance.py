"""What torch's exporters leave in a file about the module that it came from.

The newer one lists the parameters and buffers, and notes which of them each node read and each
folded tensor was computed from. The older one leaves only the names of tensors and nodes.
"""

import re
from collections.abc import Iterable

from onnx import ModelProto, NodeProto, StringStringEntryProto

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_MADE_UP = re.compile(r"onnx::|/|\d+$|_?val_\d|_v_\d|scalar_tensor|ortshared")
_FARTHEST_READER = 4


def _entry(entries: Iterable[StringStringEntryProto], key: str) -> str:
    return next((str(each.value) for each in entries if each.key == key), "")


def _quoted(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)


class Provenance:
    """A member is a parameter, buffer or constant tensor of the torch module, by its name there.

    Attributes:
        members: Whether each is a parameter. Empty unless the file lists them.
    """

    def __init__(self, model: ModelProto) -> None:
        self._graph = model.graph
        self.from_torch: bool = model.producer_name == "pytorch"
        pattern = r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'"
        rows = re.findall(pattern, _entry(model.graph.metadata_props, _SIGNATURE), re.MULTILINE)
        self.members: dict[str, bool] = {name: kind == "PARAMETER" for _, kind, name in rows}
        self._placeholders: dict[str, str] = {placeholder: name for placeholder, _, name in rows}
        self._readers = {
            n: node for node in model.graph.node[::-1] for n in node.input if n and rows
        }
        self._folded = {
            each.name: [name for name in _quoted(text) if name in self.members]
            for each in (model.graph.value_info if rows else ())
            if (text := _entry(each.metadata_props, _FOLDED_FROM))
        }

    def sources(self, tensor: str) -> list[str] | None:
        """The members that a stored tensor is, or was computed from. None if that is not known."""
        return [tensor] if tensor in self.members else self._folded.get(tensor)

    def record(self, tensor: str, sources: list[str]) -> None:
        """Also in the file, so that a saved model still knows."""
        if tensor not in self.members:
            self._folded[tensor] = sources
            entries = self._graph.value_info.add(name=tensor).metadata_props
            entries.add(key=_FOLDED_FROM, value=repr(sources))

    def missing(self) -> list[str]:
        """The members of which the file has no tensor: merged, dropped, tied or never used."""
        stored = (each.name for each in self._graph.initializer)
        present = {name for tensor in stored for name in self.sources(tensor) or ()}
        return [name for name in self.members if name not in present]

    def arguments(self, node: NodeProto) -> list[str]:
        """What the torch call behind a node took: members, and the results of other calls."""
        call = _entry(node.metadata_props, "pkg.torch.onnx.fx_node").partition("args")[2]
        return [self._placeholders.get(each, each) for each in re.findall(r"%(\w+)", call)]

    def lost_its_bias(self, node: NodeProto) -> bool:
        return "RemoveOptionalBias" in _entry(
            node.metadata_props, "pkg.onnxscript.rewriter.rule_name"
        )

    def has_own_name(self, tensor: str) -> bool:
        """Whether a person named it, as the attribute of a torch module."""
        return self.from_torch and not _MADE_UP.match(tensor)

    def call(self, node: NodeProto) -> str | None:
        """The call of a module that made the node. Later calls may end in _1, _2 and so on."""
        reader: NodeProto | None = node
        # A node that the optimizer rewrote may have lost its notes. Its reader still has them.
        for _ in range(_FARTHEST_READER):
            if reader is None:
                break
            if scopes := _quoted(_entry(reader.metadata_props, "pkg.torch.onnx.name_scopes")):
                return scopes[-2] if len(scopes) > 1 else ""
            reader = next(filter(None, map(self._readers.get, reader.output)), None)
        name = str(node.name)
        return name.rpartition("/")[0] if self.from_torch and name.startswith("/") else None
