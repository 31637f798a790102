"""The state of an optimizer whose step is sharded, as the script sees it.

`optimizer.state[weight]` has its usual keys. Counters such as `step` are ordinary tensors on home,
and each tensor of the weight's shape is a `RemoteTensor`. One that the script has read or replaced
is on home until the next step, which sends its chunks out again.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast import torch_private
from abreast.optim import shards
from abreast.optim.remote_tensor import RemoteTensor, Slot, by_source, slot_of, slots_in
from abreast.optim.replicas import Replicas
from abreast.optim.update import State
from abreast.runtime.turns import exclusive
from abreast.transport.packing import dense_strides

_COUNTERS = frozenset(["step", "mu_product", "eta", "mu"])
"""The tensors in the state of torch's optimizers that have one value for a whole weight."""


def per_value(state: Mapping[str, object]) -> dict[str, Tensor]:
    """Pick the tensors that have one value for each of the weight's."""
    return {k: x for k, x in state.items() if isinstance(x, Tensor) and k not in _COUNTERS}


def can_be_sharded(state: State, weight: Tensor) -> bool:
    """Whether a weight's state has the usual form, and the script holds no view of it."""
    strides = dense_strides(weight, weight.shape)
    for tensor in per_value(state).values():
        slot = slot_of(tensor)
        if slot is None and (type(tensor) is not Tensor or tensor.is_sparse):
            return False
        if (tensor.shape, tensor.dtype) != (weight.shape, weight.dtype):
            return False
        # A weight that has changed its memory format would be cut into other chunks.
        if slot is not None and (slot.strides != strides or _is_viewed(slot)):
            return False
    return True


def _is_viewed(slot: Slot) -> bool:
    """Whether the script holds a view of a tensor that has come home. Steps must then reach it."""
    return slot.whole is not None and torch_private.storage_users(slot.whole) > slot.storage_users


def send_out(replicas: Replicas, weights: Sequence[Tensor], states: Sequence[State]) -> None:
    """Shard all tensors in these weights' states that are on home."""
    outgoing: dict[Slot, Tensor] = {}
    replaced: list[tuple[State, str, Slot]] = []
    for weight, state in zip(weights, states, strict=True):
        for name, tensor in per_value(state).items():
            if (slot := slot_of(tensor)) is None:
                slot = Slot(weight, is_gradient=False)
                outgoing[slot] = tensor
                replaced.append((state, name, slot))
            elif slot.whole is not None:
                outgoing[slot] = slot.whole
    shards.send_out(replicas, outgoing)
    for state, name, slot in replaced:
        state[name] = RemoteTensor(slot)


def slots_in_states(states: Iterable[object]) -> list[Slot]:
    """List the slots in the values of `optimizer.state`, where a script may put anything."""
    return slots_in(x for state in states if isinstance(state, dict) for x in state.values())


def make_plain(state: State) -> None:
    """Replace the `RemoteTensor`s in a weight's state with ordinary tensors on home."""
    state.update({k: x.fetched() for k, x in state.items() if type(x) is RemoteTensor})


def plain_state_dict(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Give a `state_dict` copies of the sharded tensors, in the host's memory.

    The whole state need not fit on home's device, and `load_state_dict` moves it back.
    """
    states: dict[int, State] = state_dict["state"]
    slots = slots_in_states(states.values())
    cpu = torch.device("cpu")
    with exclusive(), torch.no_grad():
        copies = {x: x.whole.to(cpu, copy=True) for x in slots if x.whole is not None}
        for source, members in by_source(slots).items():
            copies.update(zip(members, source.copies(members, cpu), strict=True))

    def copy_of(value: object) -> object:
        if (slot := slot_of(value)) is not None:
            return copies[slot]
        # A counter is copied too, or it would run on while the tensors beside it stand still.
        return value.clone() if isinstance(value, Tensor) else value

    for key, state in states.items():
        if slots_in_states([state]):
            states[key] = {name: copy_of(value) for name, value in state.items()}
