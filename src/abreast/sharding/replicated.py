"""Runs an op on whole tensors, with the same result on every replica, when no rule applies."""

import zlib
from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor

from abreast import torch_private
from abreast.sharding import collectives
from abreast.sharding.call import Call
from abreast.sharding.draws import may_draw
from abreast.sharding.opaque import kernels
from abreast.sharding.operands import map_result, operands
from abreast.sharding.placement import DATA, Replicate, shape_of, shard_of
from abreast.sharding.rules import RESHAPES_IN_PLACE
from abreast.torch_private import storage_key

_ORDERINGS = {"sort", "argsort", "topk", "argmax", "argmin", "max", "min", "kthvalue", "median"}
_READS_VALUES = {"item", "tolist", "equal", "allclose", "is_nonzero", "__contains__"}
_READS_VALUES |= {f"__{name}__" for name in ("bool", "int", "float", "complex", "index")}
_WORTH_TIMING = 1 << 15
"""The fewest elements for which an op is reported as work that every replica repeats."""


def run_gathered(call: Call) -> object:
    """Run an op on whole operands, and keep the shards right if it writes to or views them."""
    view = call.view
    is_custom = torch_private.is_custom_op(call.func)
    if is_custom and (result := kernels.run_if_proven(call)) is not NotImplemented:
        return result
    shards = {id(x): (x, shard) for x in call.tensors if (shard := shard_of(x))}
    if shards and call.op.name in RESHAPES_IN_PLACE:
        view.unseen(f"calls `{call.op.name}` on a part of the batch")
    written = {*map(id, call.targets())}
    copies = {key: view.gather(x, fresh=key in written) for key, (x, _) in shards.items()}
    versions = {key: torch_private.version(copy) for key, copy in copies.items()}
    args, kwargs = call.mapped(lambda x: copies.get(id(x), x))
    whole = Call(view, call.op, call.func, args, kwargs, operands((args, [*kwargs.values()])))
    result = run_replicated(whole, DATA)

    # Carry writes back to the shards, and track the copies that the result is a view of.
    originals = {}
    for key, copy in copies.items():
        tensor, shard = shards[key]
        if key in written or torch_private.version(copy) != versions[key]:
            if copy.shape != shape_of(tensor):
                view.unseen("resizes a part of the batch in place")
            view.aliases.before_write([tensor])
            originals[id(copy)] = tensor.copy_(shard.take(copy, view.rank))
        elif isinstance(result, np.ndarray):
            result.flags.writeable = False  # The view would not see a write to the array.
            view.aliases.lend(tensor, copy)
        elif any(storage_key(x) == storage_key(copy) for x in operands(result)):
            view.aliases.lend(tensor, copy)
    return map_result(result, lambda x: originals.get(id(x), x)) if originals else result


def run_replicated(call: Call, kind: Replicate) -> object:
    """Run an op whose operands are whole, and make sure that all replicas get the same result."""
    view, op, tensors = call.view, call.op, call.tensors
    draws = call.draws
    # An op that the view does not know may draw too, which only the generators' states show.
    watched = op.draws is None and op.rule is None and may_draw(call.func)
    before = view.draws.states() if watched else None
    if draws:
        view.draws.notice_seeding()
    if view.time_redundant_op and tensors and max(map(Tensor.numel, tensors)) >= _WORTH_TIMING:
        with view.time_redundant_op(op.name):
            result = call.func(*call.args, **call.kwargs)
    else:
        result = call.func(*call.args, **call.kwargs)
    call.as_written = True
    if torch_private.is_custom_op(call.func):
        kernels.show_whole_gradients(view, result, tensors)
    if draws or (before is not None and _has_drawn(call, before)):
        return view.replicated(_common_draw(call, result))
    if not isinstance(result, Tensor) and not operands(result):
        if tensors and result is not None:
            return _read_into_python(call, result)
        return result
    if (kind is DATA or op.name in _ORDERINGS) and view.size > 1 and _may_depend_on_rounding(call):
        result = _from_home(call, result, lambda x: not _is_floating(x))
    return view.replicated(result, kind)


def _has_drawn(call: Call, before: list[bytes]) -> bool:
    """Whether an op has moved a generator from these states."""
    view = call.view
    moved = before != view.draws.states()
    if view.settings.lessons.values_from_home:
        # Another thread may have moved home's generators, so a worker answers for all.
        view.nonlocal_events += 1
        return view.comm.meet("has drawn", moved)[-1]
    return moved


def _common_draw(call: Call, result: object) -> object:
    """Return the result of a draw on replicated tensors, made the same on every replica."""
    view = call.view
    view.nonlocal_events += 1
    if view.size == 1:
        return result
    has_own_generator = bool(call.kwargs.get("generator"))
    replicas_differ = not has_own_generator and view.draws.differ_for(result)
    if view.settings.lessons.values_from_home or replicas_differ:
        return _from_home(call, result, lambda x: True)
    if not view.draws.differ_for(result):
        view.add_to_digest(view.draws.checksum_for(result))
    return result


def _may_depend_on_rounding(call: Call) -> bool:
    """Whether an op's integer or boolean results could differ between the replicas.

    Computed floats can differ between devices by rounding, and then so can a comparison or an
    argsort. The call's arguments have the same bits everywhere, but devices may break ties among
    them differently.
    """
    name = call.op.name
    arguments: Collection[int] = call.view.arguments
    if call.view.settings.lessons.edited_arguments:  # An edit may have rounded.
        arguments = ()
    if name.startswith("new") or name.endswith("_like"):
        return False
    return any(
        _is_floating(x) and (id(x) not in arguments or name in _ORDERINGS) for x in call.tensors[:2]
    )


def _from_home(call: Call, result: object, chosen: Callable[[Tensor], bool]) -> object:
    """Replace the chosen tensors of a result with home's."""

    def replace(tensor: Tensor) -> Tensor:
        if not chosen(tensor) or tensor.layout != torch.strided:
            return tensor
        is_operand = any(storage_key(tensor) == storage_key(x) for x in call.tensors)
        if is_operand and not call.targets():
            return tensor
        call.view.nonlocal_events += 1
        from_home = collectives.broadcast(tensor, call.view.comm)
        return tensor.copy_(from_home) if is_operand else from_home

    return map_result(result, replace)


def _read_into_python(call: Call, value: object) -> object:
    """Handle a result that is no tensor, such as that of `item`, on which Python may branch.

    The value goes into `view.values_read`, which is part of the key under which a region is found.
    """
    view = call.view
    view.nonlocal_events += 1
    if isinstance(value, np.ndarray):
        if view.aliases.writes_need_the_view(call.tensors[0]):
            value.flags.writeable = False
        view.values_read = zlib.crc32(value.tobytes(), view.values_read % (1 << 32))
    elif call.op.name in _READS_VALUES:
        if view.settings.lessons.values_from_home and view.size > 1:
            value = view.comm.meet("value", value if view.rank == 0 else None)[0]
        view.values_read = zlib.crc32(repr(value).encode(), view.values_read % (1 << 32))
    return value


def _is_floating(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
