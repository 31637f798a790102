"""Runs the ops of tensor subclasses that have code of their own.

Torch asks a function mode before it asks a subclass, so a subclass's code would get this replica's
part and take it for the batch. A quantiser that scales by the largest activation would then give
other numbers.

A `__torch_function__` is therefore run *under* the view, like any other code of the model's. A
`__torch_dispatch__` cannot be, since it is called from C++ and also in the backward. An op that
reaches one is an opaque kernel: it runs on gathered operands, unless `kernels` proves it on parts.
"""

import zlib
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abreast import torch_private, tree
from abreast.errors import user_line
from abreast.failures import Refusal, Remedy, Retry
from abreast.sharding import collectives
from abreast.sharding.call import Call, Op, Rule
from abreast.sharding.core import ViewCore
from abreast.sharding.opaque import kernels
from abreast.sharding.operands import map_result, operands
from abreast.sharding.placement import DATA, Replicate, place, placement_of, shard_of
from abreast.sharding.replicated import run_gathered, run_replicated
from abreast.sharding.torch_functions import Args, Function, Kwargs
from abreast.torch_private import overrides_torch_dispatch, storage_key


def run_handlers(
    view: ViewCore, op: Op, func: Function, types: Sequence[Any], args: Args, kwargs: Kwargs
) -> object:
    """Call the `__torch_function__` of each operand's class under the view, until one answers."""
    view.nonlocal_events += 1  # A region's watcher would see the op, and not what it turns into.
    given = operands((*args, *kwargs.values()))
    if view.before_use is not None:
        view.before_use(given)
    before = view.ops_run
    result: object = NotImplemented
    with view:
        for kind in types:
            result = kind.__torch_function__(func, types, args, kwargs)
            if result is not NotImplemented:
                break
    if view.ops_run == before and result is not NotImplemented and any(map(shard_of, given)):
        is_a_no_op = not op.in_place and any(result is x for x in given)
        if not is_a_no_op:  # The handler has switched all modes off, and so has used a part.
            view.unseen(f"uses a {types[0].__name__}, whose class runs `{op.name}` unseen")
    return result


def apply_rule(rule: Rule, call: Call) -> object:
    """Run a rule on plain aliases of the shards, whose class may override any method of theirs."""
    originals: dict[int, Tensor] = {}

    def plain(x: Tensor) -> Tensor:
        if (shard := shard_of(x)) is None or not torch_private.overrides_torch_function(type(x)):
            return x
        alias = place(Tensor.as_subclass(x, Tensor), shard)
        originals[id(alias)] = x
        return alias

    if call.op.by_identity or call.targets():
        return rule(call)
    args, kwargs = call.mapped(plain)
    if not originals:
        return rule(call)
    result = rule(_with(call, call.func, args, kwargs))
    return map_result(result, lambda x: originals.get(id(x), x))


def run_opaque(call: Call, kind: Replicate) -> object:
    """Run an op on a subclass with a `__torch_dispatch__`. `kind` is as for `run_replicated`."""
    view = call.view
    wrappers = [*filter(overrides_torch_dispatch, call.tensors)]
    components = [x for wrapper in wrappers for x in tree.tensors_held_by(wrapper)]
    if any(map(shard_of, (*wrappers, *components))):
        view.unseen(f"wraps a part of the batch in a {type(wrappers[0]).__name__}")
    view.nonlocal_events += 1
    if any(placement_of(x) is DATA for x in components):
        kind = DATA
    if targets := call.targets():
        if any(map(overrides_torch_dispatch, targets)):
            raise Refusal(f"it changes a {type(wrappers[0]).__name__} in place", user_line())
        return _run_whole(call, kind)
    call = _with(call, _checking_writes(call, components), call.args, call.kwargs)
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in call.tensors)
    if needs_gradient:
        view.note_python_in_backward()
    if (result := _run_on_parts(call)) is not NotImplemented:
        return result
    if needs_gradient and view.size > 1:
        return _run_with_whole_gradients(call, kind)
    return _run_whole(call, kind)


def _with(call: Call, func: Function, args: Args, kwargs: Kwargs) -> Call:
    """Return a call of the same op, with another function or other arguments."""
    return Call(call.view, call.op, func, args, kwargs, operands((*args, *kwargs.values())))


def _run_whole(call: Call, kind: Replicate) -> object:
    return run_gathered(call) if any(map(shard_of, call.tensors)) else run_replicated(call, kind)


def _checking_writes(call: Call, components: Sequence[Tensor]) -> Function:
    """Wrap an op's function, so that the pass stops before a subclass writes to a weight."""
    func = call.func
    aliases = call.view.aliases
    own = {*map(storage_key, components)}

    def check(written: list[object]) -> None:
        targets = operands(written)
        if not own.isdisjoint(map(storage_key, targets)):
            raise Refusal("it uses a tensor whose class changes it in each op", user_line())
        aliases.before_write(targets)

    def checked(*args: object, **kwargs: object) -> object:
        with torch_private.BeforeWrites(check):
            return func(*args, **kwargs)

    return checked


class _Fixed:
    """Hides a wrapper from a kernel's experiment, which would clone it and vary its values."""

    def __init__(self, wrapper: Tensor) -> None:
        self.wrapper = wrapper


def _call_unhidden(func: Function, /, *args: object, **kwargs: object) -> object:
    return func(*[x.wrapper if type(x) is _Fixed else x for x in args], **kwargs)


def _run_on_parts(call: Call) -> object:
    """Run the op on this replica's parts if that is proven, and else return `NotImplemented`."""
    view = call.view
    args = [*call.args]
    wrappers = {i: x for i, x in enumerate(args) if _is_opaque(x)}
    # Only a wrapper that is a positional argument can be hidden, and the first has to be the batch.
    are_all_positional = len(wrappers) >= sum(map(overrides_torch_dispatch, call.tensors))
    if not are_all_positional or 0 in wrappers or call.draws:
        return NotImplemented
    name = f"{call.op.name}({','.join(type(each).__name__ for each in wrappers.values())})"
    if name in view.settings.lessons.kernels:
        return NotImplemented
    x = args[0]
    is_heavy = call.op.always and isinstance(x, Tensor) and x.is_floating_point()
    if is_heavy and placement_of(x) is DATA and (shard := view.choose(x, range(x.dim() - 1))):
        args[0] = view.distribute(x, shard)
    hidden = [_Fixed(wrappers[i]) if i in wrappers else each for i, each in enumerate(args)]
    state = _state_of(wrappers.values())
    kernel = partial(_call_unhidden, call.func)
    proof = kernels.proof_for(view, f"{name} {state}", kernel, hidden, call.kwargs)
    result: object = NotImplemented
    if proof is not None:
        given = operands((*args, *call.kwargs.values()))
        result = kernels.place_results(call.func(*args, **call.kwargs), proof, given)
    # A class that has changed keeps statistics, which are now those of a part or of an experiment.
    if _state_of(wrappers.values()) != state:
        raise Retry(Remedy.GATHER_KERNEL, name, user_line())
    return result


def _is_opaque(value: object) -> bool:
    return isinstance(value, Tensor) and overrides_torch_dispatch(value)


def _state_of(wrappers: Iterable[Tensor]) -> int:
    """Hash all about some wrappers but their values. A proof holds only for the same settings."""
    tensors = [x for wrapper in wrappers for x in (wrapper, *tree.tensors_held_by(wrapper))]
    outline = tree.flatten([*map(tree.attributes_of_tensor, tensors)]).outline
    names = [item.__name__ if isinstance(item, type) else item for item in outline]
    return zlib.crc32(repr((names, [(x.shape, x.dtype) for x in tensors])).encode())


def _run_with_whole_gradients(call: Call, kind: Replicate) -> object:
    """Run an op whole, so that its backward sees one device's gradients and not a replica's terms.

    This matters if that backward is not linear, as when it quantises the gradient.
    """
    view = call.view
    comm, size = view.comm, view.size  # The hooks must not keep the view alive.

    def sharing_its_gradient(x: Tensor) -> Tensor:
        if not x.requires_grad or overrides_torch_dispatch(x):
            return x
        alias = place(x.view_as(x), view.placement(x))
        alias.register_hook(lambda whole: whole / size)
        return alias

    call = _with(call, call.func, *call.mapped(sharing_its_gradient))
    result = _run_whole(call, kind)
    for tensor in operands(result):
        if tensor.requires_grad:
            tensor.register_hook(lambda term: collectives.all_reduce(term, comm))
    return result
