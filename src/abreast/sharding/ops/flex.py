"""`flex_attention` and its masks. It is shared by samples, or else by heads.

Its `score_mod` and `mask_mod`, the *mods*, are Python functions of positions in the whole batch. So
a replica adds the start of its part to the position that it passes them. The tensors that a mod
captures are operands too, and have to be whole. A first run on a single position finds them.
"""

import contextlib
import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from abreast import torch_private, tree
from abreast.failures import Remedy, Retry
from abreast.sharding.call import Call
from abreast.sharding.core import ViewCore
from abreast.sharding.opaque import outside, redirects
from abreast.sharding.operands import map_operands, operands, scan
from abreast.sharding.ops.common import choose
from abreast.sharding.placement import Shard, place, shape_of, shard_of
from abreast.sharding.torch_functions import Args, Function, Kwargs

Mod = Callable[..., Tensor]
"""Takes a sample, a head, and the positions of a query and a key. A score may come first."""

_OPERANDS = ("query", "key", "value")


def _flex() -> Any:
    return sys.modules[torch_private.FLEX_MODULE]


class _ModRecorder(TorchFunctionMode):
    """Records the ops of a mod, and the tensors that it captures."""

    def __init__(self) -> None:
        super().__init__()
        self.captured: dict[int, Tensor] = {}
        self.constants: list[object] = []
        self._own: dict[int, Tensor] = {}

    def run(self, mod: Mod, *positions: Tensor) -> Tensor:
        self._own.update((id(x), x) for x in positions)
        with self:
            return mod(*positions)

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        tensors: list[Tensor] = []
        self.constants.append(getattr(func, "__name__", ""))
        scan((args, [*(kwargs or {}).values()]), tensors, self.constants)
        self.captured.update((id(x), x) for x in tensors if id(x) not in self._own)
        # A shard may have no rows at all, and the values do not matter here.
        args, kwargs = map_operands(
            args, kwargs or {}, lambda x: x.new_zeros(shape_of(x)) if shard_of(x) else x
        )
        result = func(*args, **kwargs)
        self._own.update((id(x), x) for x in operands(result) if id(x) not in self.captured)
        return result


def _captured_by(view: ViewCore, mod: Mod, has_score: bool) -> list[Tensor]:
    """List the tensors that a mod uses. It runs under `vmap`, so it has no branch on values."""
    probe = _ModRecorder()

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return probe.run(mod, score, b, h, q, kv)

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return probe.run(mod, b, h, q, kv)

    with torch.no_grad():
        _flex().create_mask(score_mod if has_score else mask_mod, 1, 1, 1, 1, view.device)
    view.add_to_digest(repr(probe.constants))
    return [*probe.captured.values()]


def _on_whole_tensors(view: ViewCore, mod: Mod, has_score: bool) -> tuple[Mod, list[Tensor]]:
    """Return a mod that captures no shard, and the tensors that it captures."""
    captured = _captured_by(view, mod, has_score)
    for tensor in captured:
        view.placement(tensor)  # This stops the pass at a tensor that the view does not know.
    view.flow.use(captured)
    if copies := {id(x): view.gather(x) for x in captured if shard_of(x)}:
        mod = _with_tensors(mod, {**copies})
        captured = _captured_by(view, mod, has_score)
        if any(map(shard_of, captured)):
            view.unseen(
                "gives `flex_attention` a mod that reads the batch from a module or a global"
            )
    return mod, captured


def _with_tensors(value: Any, done: dict[int, object]) -> Any:
    """Rebuild a function with other tensors in its closure. `done` has the new ones, by old id."""

    def rebuilt(leaf: Any) -> object:
        if isinstance(leaf, functools.partial):
            function, args, keywords = _with_tensors(
                kept((leaf.func, leaf.args, leaf.keywords)), done
            )
            return functools.partial(function, *args, **keywords)
        if isinstance(leaf, types.MethodType):
            return types.MethodType(*_with_tensors(kept((leaf.__func__, leaf.__self__)), done))
        if not isinstance(leaf, types.FunctionType):
            return leaf
        done[id(leaf)] = leaf  # A function may be in its own closure.
        cells = tuple(map(rebuilt_cell, leaf.__closure__ or ()))
        defaults = _with_tensors(leaf.__defaults__, done)
        function = types.FunctionType(leaf.__code__, leaf.__globals__, None, defaults, cells)
        function.__kwdefaults__ = _with_tensors(leaf.__kwdefaults__, done)
        return function

    def rebuilt_cell(cell: types.CellType) -> types.CellType:
        try:
            return types.CellType(_with_tensors(cell.cell_contents, done))
        except ValueError:  # The variable is not set, or holds a container that is nested too deep.
            return cell

    def kept(parts: tuple[object, ...]) -> tuple[object, ...]:
        done[-id(parts)] = parts  # While it lives, no other object can take its id.
        return parts

    return tree.replace(value, rebuilt, done=done)


def _shifted(mod: Mod, dim: int, start: Tensor, has_score: bool) -> Mod:
    """Wrap a mod for a part whose samples or heads, as `dim` says, begin at `start`."""

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return mod(score, b, h + start, q, kv) if dim else mod(score, b + start, h, q, kv)

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return mod(b, h + start, q, kv) if dim else mod(b + start, h, q, kv)

    return score_mod if has_score else mask_mod


def _named(call: Call) -> dict[str, Any]:
    """Begin one of these rules. Returns the call's arguments, by name."""
    if call.view.before_use is not None:  # A mod may read any weight.
        raise Retry(Remedy.AWAIT_WEIGHTS)
    call.view.findings.saw_unknown = True
    call.view.nonlocal_events += 1  # A region would neither shift the positions nor gather.
    return inspect.signature(call.func).bind(*call.args, **call.kwargs).arguments


def _tensors_of(mask: object) -> dict[str, Tensor]:
    return {name: x for name, x in getattr(mask, "__dict__", {}).items() if isinstance(x, Tensor)}


def _choose(view: ViewCore, given: Mapping[str, Any]) -> Shard | None:
    """Choose a dimension that the operands all have in full, and a block mask in full or once."""
    shapes = [shape_of(given[name]) for name in _OPERANDS]
    blocks = [shape_of(x) for x in _tensors_of(given.get("block_mask")).values()]
    if any(len(shape) != 4 for shape in shapes) or any(len(shape) < 3 for shape in blocks):
        return None
    dims = [
        dim
        for dim, size in enumerate(shapes[0][:2])
        if size > 1
        and all(shape[dim] == size for shape in shapes)
        and all(shape[dim] in (1, size) for shape in blocks)
    ]
    shard = choose(view, given["query"], dims)
    return shard if shard and shard.outer == 1 and all(shard.sizes) else None


def attention(call: Call) -> object:
    """The rule for `flex_attention`. It runs whole here too, since a gather would miss the mods."""
    view, given = call.view, _named(call)
    shard, used = _choose(view, given), [*call.tensors]

    def own_part(tensor: Tensor) -> Tensor:
        is_split = shard is not None and shape_of(tensor)[shard.dim] > 1
        return view.distribute(tensor, shard) if shard and is_split else view.gather(tensor)

    def own_mod(mod: Mod, has_score: bool) -> Mod:
        mod, captured = _on_whole_tensors(view, mod, has_score)
        used.extend(captured)
        if shard is None:
            return mod
        start = torch.full((), shard.start(view.rank), dtype=torch.int32, device=view.device)
        return _shifted(mod, shard.dim, start, has_score)

    given.update((name, own_part(given[name])) for name in _OPERANDS)
    if given.get("score_mod") is not None:
        given["score_mod"] = own_mod(given["score_mod"], has_score=True)
    if given.get("block_mask") is not None:
        mask = given["block_mask"] = copy.copy(given["block_mask"])
        mask.mask_mod = own_mod(mask.mask_mod, has_score=False)
        for name, tensor in _tensors_of(mask).items():
            view.placement(tensor)
            setattr(mask, name, own_part(tensor).contiguous())
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in used)
    if needs_gradient:
        view.require_leaves()
    result = _attend(call.func, given, needs_gradient)
    return place(result, shard) if shard else view.replicated(result)


def _attend(function: Function, given: dict[str, Any], needs_gradient: bool) -> object:
    """Run `flex_attention`, under the compiler if it needs that.

    A pass runs compiled code eagerly. But without the compiler this op has no fused kernel, and
    gives no gradient to the tensors that a mod captures.
    """
    backend = torch_private.calling_backend()
    if backend is None and not needs_gradient:
        return function(**given)
    tracer = sys.gettrace()
    sys.settrace(None)  # Dynamo would try to compile the tracer.
    try:
        with outside.patched(on=False), torch.compiler.set_stance("default"):
            return _compiled(backend)(given)
    finally:
        sys.settrace(tracer)


def as_on_one_device() -> contextlib.AbstractContextManager[None]:
    """Leave `flex_attention` its compiler in a check's plain run, whose other code runs eagerly."""
    if torch_private.FLEX_MODULE not in sys.modules:
        return contextlib.nullcontext()
    function = _flex().flex_attention

    def attend(*args: object, **kwargs: object) -> object:
        with redirects.redirected(function, None), contextlib.ExitStack() as stack:
            if not torch.is_grad_enabled():
                return function(*args, **kwargs)
            for _ in torch_private.active_modes():  # Dynamo would trace a check's own modes.
                stack.callback(torch_private.push_mode, torch_private.pop_mode())
            stack.enter_context(torch.compiler.set_stance("default"))
            given = inspect.signature(function).bind(*args, **kwargs).arguments
            return _compiled(torch_private.calling_backend())(given)

    return redirects.redirected(function, attend)


@functools.lru_cache(maxsize=8)
def _compiled(backend: torch_private.Backend | None) -> Callable[[dict[str, Any]], object]:
    """Compile a function of our own, so that the parts use up none of the script's variants."""
    flex_attention = _flex().flex_attention

    def attend(given: dict[str, Any]) -> object:
        return flex_attention(**given)

    return torch.compile(attend, **(backend.keywords if backend else {"backend": "eager"}))


def mask(call: Call) -> object:
    """The rule for `create_mask` and `create_block_mask`. Each replica makes the whole mask."""
    view, given = call.view, _named(call)
    name, mod = next(iter(given.items()))
    parameters = inspect.signature(mod).parameters.values()
    has_score = sum(each.default is each.empty for each in parameters) == 5
    given[name], _ = _on_whole_tensors(view, mod, has_score)
    result = call.func(**given)
    view.replicated([result, *_tensors_of(result).values()])
    return result


redirects.RULES.update(flex_attention=attention, create_mask=mask, create_block_mask=mask)
redirects.RULES.update(dict.fromkeys(torch_private.FLEX_HELPERS))
