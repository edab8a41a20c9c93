"""RNN, GRU and LSTM. The usual forms run in torch's own kernels, and the others step by step."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pumice.graph._ops.indexing import reverse_prefixes
from pumice.graph._ops.registry import Kernel, Op, Unsupported, operator

_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_ACTIVATIONS: dict[str, Kernel] = {
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "Tanh": torch.tanh,
}
# Where each of torch's gates lies among ONNX's.
_TORCH_GATES = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}

State = tuple[Tensor, ...]


@dataclass(frozen=True)
class _Cell:
    """One direction's weights."""

    op: Op
    activations: list[str]
    weight: Tensor
    recurrence: Tensor
    input_bias: Tensor
    hidden_bias: Tensor
    peepholes: Tensor | None

    def activate(self, index: int, x: Tensor) -> Tensor:
        bound = self.op.get("clip")
        clipped = x if bound is None or index == 2 else x.clamp(-bound, bound)
        output: Tensor = _ACTIVATIONS[self.activations[index]](clipped)
        return output

    def rnn(self, x: Tensor, state: State) -> State:
        hidden = functional.linear(state[0], self.recurrence, self.hidden_bias)
        return (self.activate(0, x + hidden),)

    def gru(self, x: Tensor, state: State) -> State:
        (h,), size = state, state[0].shape[-1]
        hidden = functional.linear(h, self.recurrence, self.hidden_bias)
        update, reset = self.activate(0, (x + hidden)[:, :-size]).chunk(2, -1)
        if self.op.get("linear_before_reset"):
            new = reset * hidden[:, -size:]
        else:
            new = functional.linear(reset * h, self.recurrence[-size:], self.hidden_bias[-size:])
        return ((1 - update) * self.activate(1, x[:, -size:] + new) + update * h,)

    def lstm(self, x: Tensor, state: State) -> State:
        h, c = state
        i, o, f, new = (x + functional.linear(h, self.recurrence, self.hidden_bias)).chunk(4, -1)
        peep_i, peep_o, peep_f = (0, 0, 0) if self.peepholes is None else self.peepholes.chunk(3)
        i = self.activate(0, i + peep_i * c)
        f = 1 - i if self.op.get("input_forget") else self.activate(0, f + peep_f * c)
        c = f * c + i * self.activate(1, new)
        return self.activate(0, o + peep_o * c) * self.activate(2, c), c

    def is_standard(self) -> bool:
        op, kind = self.op, self.op.node.op_type
        return (
            self.activations == _DEFAULTS[kind]
            and self.peepholes is None
            and op.get("clip") is None
            and not op.get("input_forget")
            and (kind != "GRU" or bool(op.get("linear_before_reset")))
        )

    def run_in_torch(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        kind = self.op.node.op_type
        order = _TORCH_GATES[kind]
        weights = [
            torch.cat([each.chunk(len(order))[gate] for gate in order])
            for each in (self.weight, self.recurrence, self.input_bias, self.hidden_bias)
        ]
        first = [each.unsqueeze(0).contiguous() for each in state]
        function = getattr(torch, {"RNN": "rnn_tanh", "GRU": "gru", "LSTM": "lstm"}[kind])
        options = (True, 1, 0.0, torch.is_grad_enabled(), False, False)
        output, *last = function(x, first if kind == "LSTM" else first[0], weights, *options)
        return output, tuple(each[0] for each in last)

    def run(self, x: Tensor, state: State, lengths: Tensor | None) -> tuple[Tensor, State]:
        if not len(x):
            return x.new_zeros(0, *state[0].shape), state
        if lengths is None and self.is_standard():
            return self.run_in_torch(x, state)
        step: Callable[[Tensor, State], State] = getattr(self, self.op.node.op_type.lower())
        outputs = []
        for index, projected in enumerate(functional.linear(x, self.weight, self.input_bias)):
            new = step(projected, state)
            if lengths is None:
                state, output = new, new[0]
            else:
                going = (index < lengths).unsqueeze(1)
                state = tuple(torch.where(going, a, b) for a, b in zip(new, state, strict=True))
                output = torch.where(going, new[0], 0)
            outputs.append(output)
        return torch.stack(outputs), state


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    return x.flip(0) if lengths is None else reverse_prefixes(x, lengths)


@operator(*_DEFAULTS, weights=(1, 2, 3, 7), fixed=(4,), folds=False)
def recurrent(op: Op) -> Kernel:
    kind, batch_first = op.node.op_type, op.choice("layout", 0, 1)
    direction = op.choice("direction", "forward", "reverse", "bidirectional")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    count = len(_DEFAULTS[kind])
    names = op.get("activations", _DEFAULTS[kind] * 2)
    if not set(names) <= set(_ACTIVATIONS) or len(names) < count * len(backwards):
        raise Unsupported(f"activations={names}")

    def run(
        x: Tensor,
        weight: Tensor,
        recurrence: Tensor,
        bias: Tensor | None = None,
        lengths: Tensor | None = None,
        hidden: Tensor | None = None,
        cell: Tensor | None = None,
        peepholes: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        x = x.transpose(0, batch_first)
        bias = weight.new_zeros(len(weight), 2 * weight.shape[1]) if bias is None else bias
        zeros = x.new_zeros(len(weight), x.shape[1], recurrence.shape[2])
        given = [hidden, cell] if kind == "LSTM" else [hidden]
        first = [zeros if each is None else each.transpose(0, batch_first) for each in given]
        outputs, states = [], []
        for i, is_backward in enumerate(backwards):
            input_bias, hidden_bias = bias[i].chunk(2)
            own = names[i * count : (i + 1) * count]
            peeps = None if peepholes is None else peepholes[i]
            side = _Cell(op, own, weight[i], recurrence[i], input_bias, hidden_bias, peeps)
            steps = _reversed(x, lengths) if is_backward else x
            output, state = side.run(steps, tuple(each[i] for each in first), lengths)
            outputs.append(_reversed(output, lengths) if is_backward else output)
            states.append(state)
        output = torch.stack(outputs, 1)
        last = (torch.stack(each, batch_first) for each in zip(*states, strict=True))
        return output.permute(2, 0, 1, 3) if batch_first else output, *last

    return run
