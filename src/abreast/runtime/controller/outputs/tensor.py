"""`Deferred`: the tensor that the script holds for an output on the replicas, or a result of one.

Its `__torch_dispatch__` gets every aten op. While `recording.py` has a `LazyResults` in place, the
op gives more such tensors. At any other time it fetches the values, and runs on those.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast import torch_private
from abreast.runtime.controller.outputs import lazy
from abreast.runtime.controller.outputs.lazy import Form, Thunk
from abreast.runtime.controller.without_storage import WithoutStorage, run_on_fetched
from abreast.runtime.recipes import map_leaves
from abreast.sharding.operands import operands
from abreast.sharding.torch_functions import Args, Kwargs


class Deferred(WithoutStorage):
    """A tensor whose values are fetched or computed by the first operation that needs them."""

    thunk: Thunk | None
    """None once it has been fetched."""
    _device: torch.device
    _fetched: Tensor | None = None

    def __new__(cls, thunk: Thunk, form: Form, device: torch.device) -> "Deferred":
        tensor: Deferred = torch_private.tensor_without_data(
            cls, form.shape, form.strides, form.dtype, form.offset
        )
        tensor.thunk = thunk
        tensor._device = device
        return tensor

    def fetched(self, use: str = "its values are needed") -> Tensor:
        """Return the values as a plain tensor with no history.

        Args:
            use: Why the output comes home, in words for the report.
        """
        if (thunk := self.thunk) is not None:
            with using(None):
                for origin in thunk.origins:
                    origin.expose(use)
                # Aliases share a thunk, and each needs a geometry of its own.
                self._fetched = thunk.values().detach()
            self.stop_recording()
            self.thunk = None
        assert self._fetched is not None
        return self._fetched

    def mark_watched(self) -> None:
        """Send all gradients for this tensor's origins through home's graph, where hooks run."""
        if self.thunk is not None:
            for origin in self.thunk.origins:
                origin.is_watched = True

    def stop_recording(self) -> None:
        """Turn a `Recordable` back into a plain `Deferred`.

        Nothing notices a hook on that, so it has to count as watched.
        """
        self.mark_watched()
        self.__class__ = Deferred
        vars(self).pop("provenance", None)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is torch.ops.prim.device.default:
            return args[0]._device
        kwargs = kwargs or {}
        lazy_results = _this_thread.lazy_results
        with torch_private.without_subclasses():
            deferred = [x for x in operands((args, [*kwargs.values()])) if isinstance(x, Deferred)]
            # Inference mode leaves composite ops whole, which would hide their parts from autocast.
            if composite := torch_private.composite_kernel(func, deferred[0]._device.type):
                with torch.overrides.enable_reentrant_dispatch():
                    return composite(*args, **kwargs)
            # Autograd detaches the results that it saves, and again when it unpacks them.
            if func is torch.ops.aten.detach.default:
                is_unpacking = args[0].thunk is not None and torch_private.in_backward()
                if lazy_results or is_unpacking:
                    return args[0]._alias()
            if lazy_results and (result := lazy_results.run(func, tuple(args), kwargs)) is not None:
                return result
        # Autograd and autocast are off down here, and a replay of the call needs them.
        with torch.overrides.enable_reentrant_dispatch():
            for tensor in deferred:
                tensor.fetched(f"the script uses it in `{func.overloadpacket.__name__}`")
        return run_on_fetched(Deferred, func, args, kwargs)

    def _alias(self) -> "Deferred":
        """Make another `Deferred` with the same values, without fetching them."""
        if (thunk := self.thunk) is None:
            thunk = Thunk(())
            thunk.set(self.fetched().detach())
        with torch.inference_mode(self.is_inference()):
            return Deferred(thunk, Form.of(self), self._device)

    def detach(self) -> Tensor:
        """Detach as another `Deferred`, since `nn.Parameter` insists that the class is kept."""
        with using(LazyResults(self._device)):
            detached = super().detach()
        if type(detached) is not type(self):
            self.stop_recording()
        return detached

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, values: Tensor) -> None:
        self.fetched("the script assigns to its `.data`")
        if isinstance(values, Deferred):
            values = values.fetched()
        # Torch accepts only a tensor of the same kind, and takes the shape and dtype from it.
        with_new_form = Deferred(Thunk(()), Form.of(values), values.device)
        Tensor.data.__set__(self, with_new_form)  # type: ignore[attr-defined]
        self._fetched = values.data
        self._device = values.device


def make_plain(tensors: Sequence[Tensor]) -> bool:
    """Turn each `Deferred` with no history into a plain tensor, in place. Returns whether any was.

    That is for outputs that the script has stored in a model, since weights need real storage.
    """
    if {*map(type, tensors)}.isdisjoint((Deferred, *Deferred.__subclasses__())):
        return False
    has_swapped = False
    for tensor in tensors:
        if isinstance(tensor, Deferred) and not tensor.requires_grad:
            values = tensor.fetched("the script stores it in a model").detach()
            with contextlib.suppress(RuntimeError):  # Torch refuses if a view or a node holds it.
                torch.utils.swap_tensors(tensor, values)
                has_swapped = True
    return has_swapped


class LazyResults:
    """Makes the lazy results of the aten ops that one torch call consists of."""

    def __init__(self, home: torch.device) -> None:
        self._home = home
        self._copies: dict[tuple[int, Form], Tensor] = {}
        self._allocated: weakref.WeakSet[Thunk] = weakref.WeakSet()
        """The thunks whose memory this call would allocate, and not just view."""
        self._viewed: weakref.WeakSet[Thunk] = weakref.WeakSet()
        """The thunks that share their memory with another."""

    def has_allocated(self, tensor: Deferred) -> bool:
        """Whether a result has new memory, and is no view of an argument of the call."""
        return tensor.thunk in self._allocated

    def keep_copy(self, argument: Tensor) -> Tensor:
        """Copy an argument of the call. Its ops use the same copy, since they write to none."""
        if isinstance(argument, Deferred):
            argument = argument.fetched("the script combines it with another call's output")
        values = self._copy_of(argument)
        self._copies[torch_private.storage_key(argument), Form.of(argument)] = values
        return values

    def _copy_of(self, tensor: Tensor) -> Tensor:
        """Copy a tensor, so that a thunk does not see the script's later writes to it."""
        if isinstance(tensor, Deferred):
            tensor = tensor.fetched()
        key = torch_private.storage_key(tensor), Form.of(tensor)
        if key in self._copies:
            return self._copies[key]
        # Of an expanded dimension only the first index is copied.
        unexpanded = tuple(slice(None if stride else 1) for stride in tensor.stride())
        return tensor.detach()[unexpanded].clone().expand(tensor.shape)

    def run(self, op: Any, args: Args, kwargs: Kwargs) -> object:
        """Return an op's lazy result, or None if it has to run on real values."""
        tensors = operands((args, [*kwargs.values()]))
        thunks = [x.thunk if isinstance(x, Deferred) else None for x in tensors]
        origins = [*dict.fromkeys(origin for x in thunks if x for origin in x.origins)]
        has_fetched_alias = any(x and not x.origins for x in thunks)
        if not origins or has_fetched_alias:
            return None
        if any(origin.is_exposed for origin in origins) or not self._is_pure(op, args, kwargs):
            return None
        if (forms := lazy.memory_layouts_of(op, args, kwargs, self._home)) is None:
            return None
        # A view of the script's own tensor has to share that tensor's memory, not a copy's.
        if any(x.view_of is not None and not thunks[x.view_of] for x in forms.results):
            return None

        def thunk_or_copy(value: object) -> object:
            if not isinstance(value, Tensor):
                return value
            return getattr(value, "thunk", None) or self._copy_of(value)

        lazy_op = lazy.LazyOp(op, map_leaves((args, kwargs), thunk_or_copy), forms, self._home)
        results = []
        for i, (form, view_of, is_that_tensor) in enumerate(forms.results):
            if is_that_tensor and view_of is not None and not lazy.writes_first(op):
                results.append(tensors[view_of])
                continue
            thunk = Thunk(origins, functools.partial(lazy_op.result, i))
            if view_of is None or thunks[view_of] in self._allocated:
                self._allocated.add(thunk)
            if view_of is None:
                results.append(Deferred(thunk, form, self._home))
            elif lazy.writes_first(op):
                args[0].thunk = thunk
                results.append(args[0])
            else:
                self._viewed.update(filter(None, (thunk, thunks[view_of])))
                with torch.inference_mode(tensors[view_of].is_inference()):
                    results.append(Deferred(thunk, form, self._home))
        if forms.container is None:
            return results[0]
        return forms.container(results)  # type: ignore[call-arg]

    def _is_pure(self, op: Any, args: Args, kwargs: Kwargs) -> bool:
        """Whether an op draws nothing, and writes at most to a temporary tensor of this call."""
        if torch.Tag.nondeterministic_seeded in op.tags or torch.Tag.inplace_view in op.tags:
            return False
        if lazy.writes_first(op):
            first = getattr(args[0], "thunk", None)
            return first in self._allocated and first not in self._viewed
        return not torch_private.written_by_schema(op, args, kwargs)


class _ThreadLazyResults(threading.local):
    lazy_results: LazyResults | None = None


_this_thread = _ThreadLazyResults()


@contextlib.contextmanager
def using(lazy_results: LazyResults | None) -> Iterator[None]:
    """Have this thread's aten ops on a `Deferred` go to `lazy_results` in the block, if given."""
    before = _this_thread.lazy_results
    _this_thread.lazy_results = lazy_results
    try:
        yield
    finally:
        _this_thread.lazy_results = before
