"""Gives back their own tensors to the weights that an exporter merged for being equal.

The older exporter of torch leaves an Identity in the place of each, and other tools let several
nodes read one initializer. A weight that the model really shares can look the same.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field

import torch
from onnx import ModelProto, NodeProto, helper
from torch import Tensor

from pumice.graph._load.check import defined
from pumice.graph._load.protos import nested_graphs
from pumice.graph._load.provenance import Provenance
from pumice.graph._tensors import declare


@dataclass(frozen=True, eq=False)
class _Use:
    node: NodeProto
    slot: int
    position: int

    @property
    def is_statistic(self) -> bool:
        return self.node.op_type == "BatchNormalization" and self.slot in (3, 4)


@dataclass(frozen=True)
class Addition:
    """A tensor that the file lacks.

    Attributes:
        origin: What it is a copy of. None for a bias of zeros.
        former_name: Its name in checkpoints of version 1, where those had split it.
    """

    origin: str | None
    former_name: str


@dataclass
class Findings:
    """What the file leaves open or lacks.

    Attributes:
        undecided: A phrase for each tensor that may be one weight or several. It cannot train
            until the user says which.
        guesses: A phrase for each that was treated as is most likely right.
    """

    undecided: dict[str, str] = field(default_factory=dict)
    guesses: dict[str, str] = field(default_factory=dict)
    additions: dict[str, Addition] = field(default_factory=dict)


def is_flat(tensor: Tensor) -> bool:
    """Weights that start from one number are equal by chance."""
    values = tensor.reshape(-1)
    return bool((values[-64:] == values[:1]).all() and (values == values[:1]).all())


class Splitter:
    """Edits a hollow model and its stored tensors.

    `choice` answers the question for the undecided tensors, or names all that are to be split.
    """

    def __init__(
        self, model: ModelProto, stored: dict[str, Tensor], choice: bool | Collection[str] | None
    ) -> None:
        self.graph, self.stored, self.choice = model.graph, stored, choice
        self.provenance, self.findings = Provenance(model), Findings()
        self.nested = list(nested_graphs(self.graph.node))
        self.taken = {name for each in (self.graph, *self.nested) for name in defined(each)}

    def run(self) -> Findings:
        if self.choice is None or isinstance(self.choice, bool):
            self._restore_biases()
            self._unfold_expansions()
        had_aliases = self._split_aliases()
        self._split_readers(trusted=had_aliases and self.provenance.from_torch)
        self._note_lost_parameters()
        return self.findings

    def _uses(self) -> defaultdict[str, list[_Use]]:
        nodes = [node for node in self.graph.node if self.stored.keys().isdisjoint(node.output)]
        uses = defaultdict(list)
        for position, node in enumerate([*nodes, *(n for each in self.nested for n in each.node)]):
            for slot, name in enumerate(node.input if node.op_type != "Shape" else ()):
                uses[name].append(_Use(node, slot, position))
        return uses

    def _store(self, name: str, tensor: Tensor) -> None:
        self.stored[name] = tensor.clone()
        self.graph.initializer.append(declare(tensor, name))

    def _unused(self, name: str, suffix: object) -> str:
        while name in self.taken:
            name += f"_{suffix}"
        self.taken.add(name)
        return name

    def _splits(self, origin: str, surely: bool, doubt: str) -> bool:
        if self.choice is not None and not isinstance(self.choice, bool):
            return origin in self.choice
        if not surely and self.choice is None:
            self.findings.undecided[origin] = doubt
        return surely or bool(self.choice)

    def _restore_biases(self) -> None:
        """The newer exporter drops a bias that is still zero."""
        missing, made = set(self.provenance.missing()), dict[str, str]()
        for node in filter(self.provenance.lost_its_bias, self.graph.node):
            names = [n for n in self.provenance.arguments(node) if n in missing and "bias" in n]
            weight = self.stored.get(node.input[-1]) if len(node.input) == 2 else None
            if names and weight is not None and weight.ndim > 1:
                numbers = {each.name: each.i for each in node.attribute}
                is_first = node.op_type == "Conv" or numbers.get("transB")
                size = len(weight) if is_first else weight.shape[1] * numbers.get("group", 1)
                if names[0] not in made:
                    made[names[0]] = bias = self._unused(names[0], 0)
                    self._store(bias, weight.new_zeros(size))
                    self.findings.additions[bias] = Addition(None, bias)
                node.input.append(made[names[0]])

    def _unfold_expansions(self) -> None:
        """A class token that was repeated for a fixed batch would train apart for each row."""
        for index, each in reversed(list(enumerate(self.graph.initializer))):
            name, sources = each.name, self.provenance.sources(each.name) or []
            tensor = self.stored[name]
            if (
                any(map(self.provenance.members.get, sources))
                and re.fullmatch(r"(expand|repeat)(_\d+)?", name)
                and tensor.ndim > 1
                and len(tensor) > 1
                and bool((tensor == tensor[:1]).all())
            ):
                del self.graph.initializer[index], self.stored[name]
                row, shape = self._unused(sources[0], 0), self._unused(name, "shape")
                self._store(row, tensor[:1])
                self._store(shape, torch.tensor(tensor.shape, device="cpu"))
                self.provenance.record(row, sources)
                self.graph.node.insert(0, helper.make_node("Expand", [row, shape], [name]))

    def _split_aliases(self) -> bool:
        """Returns whether there were any."""
        identities, origins = {}, {name: name for name in self.stored}
        for node in self.graph.node:
            is_alias = node.op_type == "Identity" and len(node.input) == len(node.output) == 1
            origin = origins.get(node.input[0]) if is_alias else None
            if origin and self.stored[origin].is_floating_point():
                identities[node.output[0]], origins[node.output[0]] = node, origin
        uses = {
            name: [use for use in found if identities.keys().isdisjoint(use.node.output)]
            for name, found in self._uses().items()
        }
        handles = defaultdict(list)
        for name, origin in origins.items():
            if uses.get(name):
                handles[origin].append(name)
        calls = {
            n: self.provenance.call(uses[n][0].node) for each in handles.values() for n in each
        }

        def is_member(name: str) -> bool:
            return self.provenance.has_own_name(name) and not self.provenance.members

        # A module that has its own copy of a random tensor is a copy of another module.
        copies = {
            self.provenance.call(use.node)
            for name in identities
            if is_member(name) and not is_flat(self.stored[origins[name]])
            for use in uses.get(name, ())
        } - {None, ""}
        replaced = set()
        for origin, names in handles.items():
            groups: dict[Hashable, list[str]] = defaultdict(list)
            is_statistic = any(use.is_statistic for name in names for use in uses[name])
            for name, owner in zip(names, _owners([calls[name] for name in names]), strict=True):
                groups[name if is_member(name) or is_statistic else owner].append(name)
            per_call = Counter(calls[name] for name in names if not is_member(name))
            for index, (first, *others) in enumerate(groups.values()):
                if first == origin or not (index or is_statistic):
                    continue
                call = calls[first]
                is_alone = call is not None and per_call[call] == 1
                likely = call in copies or (is_alone and is_flat(self.stored[origin]))
                surely = is_member(first) or likely
                if is_statistic or self._splits(origin, surely, f"also serves as {first!r}"):
                    if self.choice is None and not is_statistic and not is_member(first):
                        self.findings.guesses[first] = f"taken for a copy of {origin!r}, not a tie"
                    self._store(first, self.stored[origin])
                    self.findings.additions[first] = Addition(origin, first)
                    replaced.add(first)
                    for name in others:
                        identities[name].input[0] = first
        for index, node in reversed(list(enumerate(self.graph.node))):
            if not replaced.isdisjoint(node.output):
                del self.graph.node[index]
        return bool(identities)

    def _split_readers(self, trusted: bool) -> None:
        """`trusted` says that merges show as aliases in this file, so these uses are ties."""
        uses, missing = self._uses(), set(self.provenance.missing())
        initializers = {each.name for each in self.graph.initializer}
        shared = {
            name: self._grouped(name, uses[name], missing)
            for name, tensor in self.stored.items()
            if len(uses[name]) > 1 and tensor.is_floating_point()
        }
        # After a tool that removes aliases, any tensor of several modules may be a merge.
        simplified = self.provenance.from_torch and any(
            len(groups) > 1 and self.stored[name].ndim == 1 and is_flat(self.stored[name])
            for name, groups in shared.items()
            if name in initializers and self.stored[name].numel() > 1
        )
        for origin, groups in shared.items():
            tensor, known = self.stored[origin], self.provenance.sources(origin) is not None
            may_be_merged = (
                origin in initializers
                and not trusted
                and (tensor.numel() > 1 or self.provenance.has_own_name(origin))
                and (simplified or is_flat(tensor))
            )
            if not isinstance(self.choice, bool | None):
                may_be_merged = origin in initializers
            # Running statistics are updated in place, so any other use keeps the tensor.
            _, *apart = sorted(groups.items(), key=lambda group: group[1][0].is_statistic)
            for member, (first, *others) in apart:
                doubt = f"is read by {len(uses[origin])} nodes"
                if first.is_statistic or (
                    (known or may_be_merged)
                    and self._splits(origin, isinstance(member, str), doubt)
                ):
                    name = self._copy(origin, member if isinstance(member, str) else None, first)
                    for use in (first, *others):
                        use.node.input[use.slot] = name

    def _copy(self, origin: str, member: str | None, use: _Use) -> str:
        """Stores what `use` stands for: a member, "" for a constant, or None if that is unknown."""
        wish = member if member and origin in self.provenance.members else origin
        name = self._unused(wish, use.position)
        self._store(name, self.stored[origin])
        self.findings.additions[name] = Addition(origin, f"{origin}_{use.position}")
        if member is not None:
            self.provenance.record(name, [member] if member else [])
            if not member:
                self.findings.guesses[name] = f"taken for a constant, not for {origin!r}"
            elif member not in self.provenance.arguments(use.node):
                self.findings.guesses[name] = f"taken for a copy of {origin!r}, not a tie"
        return name

    def _grouped(
        self, origin: str, uses: list[_Use], missing: set[str]
    ) -> dict[Hashable, list[_Use]]:
        """The uses that surely mean one tensor. Those that mean `origin` itself come first."""
        groups: dict[Hashable, list[_Use]] = {None: []}
        sources = self.provenance.sources(origin)
        calls = [self.provenance.call(use.node) for use in uses]
        for use, call in zip(uses, calls, strict=True):
            key: Hashable = use
            if sources == [] and not use.is_statistic:
                key = None
            elif call is not None and not use.is_statistic:
                module = (module_of(call, calls),)
                key = self._member(origin, sources, use, missing) if sources else module
            groups.setdefault(key, []).append(use)
        return {key: each for key, each in groups.items() if each}

    def _member(self, origin: str, sources: list[str], use: _Use, missing: set[str]) -> str | None:
        """The member that a use stands for: None for `origin` itself, and "" for a constant."""
        arguments = self.provenance.arguments(use.node)
        members = [name for name in arguments if name in self.provenance.members]
        slots = [slot for slot, name in enumerate(use.node.input) if name in self.stored]
        if len(members) == len(slots):
            members = [members[slots.index(use.slot)]]
        elif use.node.op_type in ("MatMul", "Gemm", "Conv", "Add"):
            members = members[-1:] if use.node.op_type == "Add" or use.slot == 2 else members[:1]
        is_folded_here = origin in arguments and origin not in self.provenance.members
        if is_folded_here or not set(members).isdisjoint(sources):
            return None
        # If the member was folded before the call, the module's own of that name is meant.
        own = f"{self.provenance.call(use.node)}.{sources[0].rpartition('.')[2]}".lstrip(".")
        if found := [name for name in (*members, own) if name in missing]:
            return found[0]
        tensor = self.stored[origin]
        return "" if is_flat(tensor) and (own not in sources or tensor.numel() == 1) else None

    def _note_lost_parameters(self) -> None:
        provenance, missing = self.provenance, self.provenance.missing()
        calls, arguments, harmless = set(), set(), set()
        for node in self.graph.node if missing else ():
            calls.add(call := provenance.call(node))
            members = provenance.members.keys() & provenance.arguments(node)
            arguments |= members
            # A tied parameter is listed under each of its names, but read under only one.
            harmless |= {f"{call}.{n.rpartition('.')[2]}" for n in members if n not in missing}
            # A BatchNorm that was folded into a layer trains as part of it.
            if any(name.endswith("running_var") for name in members):
                harmless |= members
        twins = {re.sub(r"\d+", "", n): n for n in reversed(self.stored) if n in provenance.members}
        for name in missing:
            if not provenance.members[name] or name in harmless:
                continue
            self.findings.guesses[name] = "the exporter left this parameter out, or folded it"
            # Equal layers on one input are computed only once, which cannot be undone.
            twin = twins.get(re.sub(r"\d+", "", name))
            is_merged = name not in arguments and name.rpartition(".")[0] in calls
            if twin and is_merged and self.choice in (None, True):
                self.findings.undecided[twin] = (
                    f"also serves as {name!r}; only an export with dynamo=False can part them"
                )


def module_of(call: str, calls: Collection[str | None]) -> str:
    first = re.sub(r"[_@]\d+$", "", call)
    return first if first in calls else call


def _owners(calls: list[str | None]) -> Iterator[Hashable]:
    """A key for each folded tensor of a list. Those that a module reads in each call share one."""
    counts = Counter[str | None]()
    for call in calls:
        counts[call] += 1
        yield (None if call is None else module_of(call, calls)), counts[call]
