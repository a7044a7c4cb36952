"""`nn.LSTM`, `nn.GRU` and `nn.RNN` as loops. The inputs of all steps go through one product."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from aot.trace.eager.loops import Tensors, recur
from aot.trace.refusal import refuse

# From the input's share of the gates, the hidden state's share, and the state, to the next state.
Cell = Callable[..., Tensors]


def _lstm(given: Tensor, hidden: Tensor, _: Tensor, memory: Tensor) -> Tensors:
    admit, keep, new, emit = (given + hidden).chunk(4, -1)
    memory = keep.sigmoid() * memory + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def _gru(given: Tensor, hidden: Tensor, state: Tensor) -> Tensors:
    (reset, keep, new), (old_reset, old_keep, old) = given.chunk(3, -1), hidden.chunk(3, -1)
    new = (new + (reset + old_reset).sigmoid() * old).tanh()
    return ((state - new) * (keep + old_keep).sigmoid() + new,)


def _plain(activation: Callable[[Tensor], Tensor]) -> Cell:
    return lambda given, hidden, _: (activation(given + hidden),)


def _layers(
    cell: Cell, x: Tensor, first: Any, weights: Sequence[Tensor], *settings: Any
) -> Tensors:
    if len(settings) != 6 or torch.is_tensor(weights):  # the overload that also takes batch sizes
        raise refuse(
            "packed sequences have shapes that depend on the data",
            "Pass padded ones, and gather each row's output at its length.",
        )
    has_biases, layers, dropout, is_training, is_bidirectional, is_batch_first = settings
    starts = [first] if torch.is_tensor(first) else first
    x = x.transpose(0, 1) if is_batch_first else x
    torch._check(x.shape[0] > 0, lambda: "the sequence is empty")
    directions = 1 + is_bidirectional
    each = len(weights) // (layers * directions)
    ends = []
    for layer in range(layers):
        x = F.dropout(x, dropout, is_training) if layer else x
        outputs = []
        for at in range(layer * directions, (layer + 1) * directions):
            own, state = weights[at * each : (at + 1) * each], tuple(s[at] for s in starts)
            state, output = _layer(cell, x, state, own, has_biases, bool(at % directions))
            ends.append(state)
            outputs.append(output)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*ends, strict=True))


def _layer(
    cell: Cell,
    x: Tensor,
    state: Tensors,
    weights: Sequence[Tensor],
    has_biases: bool,
    reverse: bool,
) -> tuple[Tensors, Tensor]:
    of_input, of_hidden, *rest = weights
    input_bias, hidden_bias, *projection = rest if has_biases else (None, None, *rest)

    def step(state: Tensors, given: Tensors) -> tuple[Tensors, Tensors]:
        hidden, *others = cell(*given, F.linear(state[0], of_hidden, hidden_bias), *state)
        hidden = functools.reduce(F.linear, projection, hidden)  # type: ignore[arg-type]
        return (hidden, *others), (hidden,)

    given = F.linear(x, of_input, input_bias)
    if torch.is_grad_enabled() and type(x.shape[0]) is int:  # written out, it has a gradient
        outputs = []
        for row in given.flip(0) if reverse else given:
            state, (output,) = step(state, (row,))
            outputs.append(output)
        return state, torch.stack(outputs[::-1] if reverse else outputs)
    state, (output,) = recur(step, state, (given,), 0, reverse)
    return state, output


def _one_step(
    cell: Cell,
    x: Tensor,
    state: Any,
    of_input: Tensor,
    of_hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Any:
    states = (state,) if torch.is_tensor(state) else state
    for each in states:  # which would otherwise broadcast
        torch._check(each.shape[0] == x.shape[0], lambda: "the state has another batch size")
        torch._check(each.shape[1] == of_hidden.shape[1], lambda: "the state has another width")
    hidden = F.linear(states[0], of_hidden, hidden_bias)
    new = cell(F.linear(x, of_input, input_bias), hidden, *states)
    return new[0] if torch.is_tensor(state) else new


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": _plain(torch.tanh),
    "rnn_relu": _plain(torch.relu),
}

RECURRENT: dict[object, Callable[..., Any]] = {
    getattr(torch, name + ending): functools.partial(form, cell)
    for name, cell in _CELLS.items()
    for ending, form in (("", _layers), ("_cell", _one_step))
}
