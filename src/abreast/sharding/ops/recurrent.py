"""Recurrent layers and cells. They are heavy, and are shared by sequences."""

import torch
from torch import Tensor

from abreast.sharding.call import Call
from abreast.sharding.operands import map_result
from abreast.sharding.ops.common import INPUT, batched, choose, distributed
from abreast.sharding.placement import DATA, Shard, divide, place
from abreast.sharding.rules import rule

_STATE = (1, "hx")


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", always=True)
def cell(call: Call) -> object:
    x = call.get(*INPUT)
    if x.dim() != 2 or (shard := choose(call.view, x, (0,))) is None or not all(shard.sizes):
        return NotImplemented
    return batched(call, {INPUT: shard, _STATE: shard}, shard)


def _is_packed(call: Call) -> bool:
    """Packed: (data, batch_sizes, hx, weights, has_biases, layers, dropout, train, bidirectional).

    Padded: (input, hx, weights, has_biases, layers, dropout, train, bidirectional, batch_first).
    """
    return isinstance(call.args[3], tuple | list)


def _drops(call: Call) -> bool:
    if len(call.args) != 9:
        return True
    layers, dropout, train = call.args[4 + _is_packed(call) :][:3]
    return bool(layers > 1 and dropout > 0 and train)


@rule("lstm gru rnn_tanh rnn_relu", always=True, draws=_drops)
def layers(call: Call) -> object:
    call.before_fused_dropout()
    if len(call.args) != 9:
        return NotImplemented
    if _is_packed(call):
        return _packed(call)
    shard = choose(call.view, call.args[0], (0 if call.args[8] else 1,))
    if shard is None or not all(shard.sizes):
        return NotImplemented
    states = [shard.with_dim(1)] * (2 if call.op.name == "lstm" else 1)
    if (arguments := distributed(call, {INPUT: shard, _STATE: states[0]})) is None:
        return NotImplemented
    args, kwargs = arguments
    # cuDNN takes only a contiguous state, which a part of a whole one is not.
    if args[1] is not call.args[1]:
        args[1] = map_result(args[1], lambda x: place(x.contiguous(), states[0]))
    return call.local([shard, *states], args, kwargs)


def _packed(call: Call) -> object:
    """Each replica takes every n-th sequence, so that its own are sorted by length too.

    No placement describes that, so the results are gathered and put back in order.
    """
    view, (data, batch_sizes, state, *rest) = call.view, call.args
    if view.unsharded_depth or (call.draws and call.draws_exactly()):
        return NotImplemented
    batch_sizes = view.gather(batch_sizes)
    if not len(batch_sizes) or (count := int(batch_sizes[0])) < view.size:
        return NotImplemented
    data, rest = view.gather(data), map_result(rest, view.gather)
    if len(data) != batch_sizes.sum():
        return NotImplemented
    view.nonlocal_events += 1
    view.note_sharding(Shard(0, 1, divide(count, view.rows)))
    sequences = torch.arange(count, device="cpu")
    is_running = sequences < batch_sizes[:, None]
    rows, row_order = _dealt(sequences.expand_as(is_running)[is_running], view.size, data.device)
    states, state_order = _dealt(sequences, view.size, data.device)
    own_sizes = is_running[:, view.rank :: view.size].sum(1)
    own_state = map_result(state, lambda x: view.gather(x)[:, view.rank :: view.size].contiguous())
    own_data = data[rows.take(row_order, view.rank)]
    if call.draws:
        view.draws.use_private_stream(data.device)
    output, *final = call.func(own_data, own_sizes[own_sizes > 0], own_state, *rest)

    def in_order(part: Tensor, shard: Shard, order: Tensor) -> Tensor:
        whole = view.gather(place(part, shard), fresh=True)
        return place(whole.index_select(shard.dim, order.argsort()), DATA)

    return (
        in_order(output, rows, row_order),
        *[in_order(each, states.with_dim(1), state_order) for each in final],
    )


def _dealt(sequences: Tensor, size: int, device: torch.device) -> tuple[Shard, Tensor]:
    """For rows that belong to these sequences: each replica's count, and all rows by replica."""
    owners = sequences % size
    counts = tuple(owners.bincount(minlength=size).tolist())
    return Shard(0, 1, counts), owners.argsort(stable=True).to(device)
