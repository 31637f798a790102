"""Values that are computed when they are first needed, below autograd and autocast.

While a torch call on a `Deferred` is recorded, each of its aten ops gives a `Thunk` and a form,
which a run on meta tensors finds. Autograd sees ordinary results, so it builds one device's graph.

A thunk must not see a later write. So it has copies of the script's own tensors, and all thunks
of an output are evaluated before any of their memory reaches the script.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast.pool.session import is_oom
from abreast.recent import Recent
from abreast.runtime.recipes import map_leaves
from abreast.sharding.operands import operands
from abreast.sharding.torch_functions import Args, Kwargs
from abreast.torch_private import storage_key

_META = torch.device("meta")


@dataclass(frozen=True)
class Form:
    """All of a tensor but its values and its device."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def on_meta(self) -> Tensor:
        """Make a meta tensor of this form."""
        dims = zip(self.shape, self.strides, strict=True)
        extent = sum(max(size - 1, 0) * stride for size, stride in dims)
        memory = torch.empty(self.offset + extent + 1, dtype=self.dtype, device=_META)
        return memory.as_strided(self.shape, self.strides, self.offset)

    def laid_out(self, values: Tensor) -> Tensor:
        """Return the values with this form's strides, which the script's views rely on."""
        if values.shape != self.shape or values.stride() == self.strides:
            return values
        return values.new_empty_strided(self.shape, self.strides).copy_(values)


class RemoteOutput:
    """One deferred output, and what the script has done with it and with what stems from it.

    It keeps no values alive, so the replicas drop the output once no thunk needs it.

    Args:
        read: Returns the whole output.
        note_use: Is told of the use that has brought the output home.
    """

    def __init__(
        self, position: int, read: Callable[[], Tensor], note_use: Callable[[str], None]
    ) -> None:
        self.position = position
        self.is_exposed = False
        """The script has had its memory, or that of a result, and may have written to it."""
        self.is_watched = False
        """The script may see a gradient on the way to it, or has changed a history."""
        self.thunks: list[weakref.ref[Thunk]] = []
        """Oldest first. The first is that of the output itself."""
        self._read = read
        self._note_use = note_use

    @property
    def is_held(self) -> bool:
        """Whether anything may still ask the replicas for the output."""
        own = self.thunks[0]()
        return own is not None and not own.is_evaluated

    def fetch(self) -> None:
        """Bring the output home, if it is still needed."""
        if (own := self.thunks[0]()) is not None and not own.is_evaluated:
            own.set(self._read())

    def expose(self, use: str) -> None:
        """Evaluate all that stems from the output, since the script is about to get its memory."""
        if self.is_exposed:
            return
        if self.is_held:
            self._note_use(use)
        for ref in self.thunks:
            if (thunk := ref()) is not None:
                thunk.evaluate()
        self.is_exposed = True


class Thunk:
    """The values of a tensor that stems from some deferred outputs.

    Args:
        compute: Computes the values. It is None for an output itself, which is fetched.
        keeps: An object to keep alive until the values are known.
    """

    def __init__(
        self,
        origins: Sequence[RemoteOutput],
        compute: Callable[[], Tensor] | None = None,
        keeps: object = None,
    ) -> None:
        self.origins = origins
        self._compute = compute
        self._keeps = keeps
        self._values: Tensor | Exception | None = None
        for origin in origins:
            origin.thunks.append(weakref.ref(self))

    @property
    def is_evaluated(self) -> bool:
        return self._values is not None

    def set(self, values: Tensor | Exception) -> None:
        """Store the values, or the error that computing them raised, and free the inputs."""
        if self._values is None:  # A signal handler may have evaluated it meanwhile.
            self._values = values
            self._compute = self._keeps = None

    def evaluate(self) -> None:
        """Compute the values. An op's own error is kept for whoever asks for them."""
        if self._values is None:
            for origin in self.origins:
                origin.fetch()
        if (compute := self._compute) is not None:
            try:
                self.set(compute())
            except Exception as error:
                if is_oom(error):
                    raise
                self.set(error.with_traceback(None))

    def values(self) -> Tensor:
        self.evaluate()
        if isinstance(self._values, Exception):
            raise self._values
        assert self._values is not None
        return self._values


class ResultForm(NamedTuple):
    """What a meta run tells of one result of an op."""

    form: Form
    view_of: int | None
    """The index of the tensor among the arguments whose memory it shares."""
    is_that_tensor: bool
    """Whether the op returns that argument itself, and not a view of it."""


class OpForms(NamedTuple):
    """What a meta run tells of an op."""

    results: Sequence[ResultForm]
    container: type[Sequence[Tensor]] | None
    """None if the op returns a single tensor."""


_forms: Recent[OpForms | None] = Recent(1024)


def memory_layouts_of(op: Any, args: Args, kwargs: Kwargs, home: torch.device) -> OpForms | None:
    """Find the forms of an aten op's results, or None if that takes values or leaves home."""
    # The shape of `x[mask]` depends on the mask's values. A meta run needs positions instead.
    if op is torch.ops.aten.index.Tensor:
        args = args[0], [each for index in args[1] for each in _as_positions(index)]

    def described(value: object) -> object:
        return Form.of(value) if isinstance(value, Tensor) else value

    given = map_leaves((args, kwargs), described)
    key = op, repr(given), torch.get_default_dtype(), home
    return _forms.get_or_make(key, lambda: _run_on_meta(op, given, home))


def _as_positions(index: Tensor | None) -> Iterable[Tensor | None]:
    """Turn a plain boolean mask into an index for each dimension. Any other index is kept."""
    if type(index) is Tensor and index.dtype == torch.bool and index.dim():
        return index.nonzero().unbind(1)
    return [index]


def _run_on_meta(op: Any, given: tuple[Args, Kwargs], home: torch.device) -> OpForms | None:
    tensors: list[Tensor] = []

    def on_meta(value: object) -> object:
        if isinstance(value, torch.device):
            if value != home:
                raise ValueError("it moves a tensor")
            return _META
        if isinstance(value, Form):
            tensors.append(value.on_meta())
            return tensors[-1]
        return value

    try:
        args, kwargs = map_leaves(given, on_meta)
        value = op(*args, **kwargs)
    except Exception:  # The op then runs on real values, and raises the script's error if any.
        return None
    items = value if isinstance(value, tuple | list) else [value]
    if not all(isinstance(x, Tensor) and x.is_meta and x.layout == torch.strided for x in items):
        return None
    results = []
    for item in items:
        sharing = (i for i, x in enumerate(tensors) if storage_key(x) == storage_key(item))
        base = next(sharing, None)
        results.append(ResultForm(Form.of(item), base, base is not None and tensors[base] is item))
    return OpForms(results, type(value) if isinstance(value, tuple | list) else None)


class LazyOp:
    """An aten op that runs once, when a thunk of any of its results is evaluated.

    Its arguments have a `Thunk` for each tensor that has no values yet.
    """

    def __init__(self, op: Any, given: tuple[Args, Kwargs], forms: OpForms, home: torch.device):
        self._op = op
        self._forms = forms
        self._home = home
        self._given: tuple[Args, Kwargs] | None = given
        self._results: Sequence[Tensor] = ()

    def result(self, index: int) -> Tensor:
        """Return one of the op's results. The first call runs the op."""
        if (given := self._given) is not None:
            args, kwargs = map_leaves(given, lambda x: x.values() if isinstance(x, Thunk) else x)
            with _below_autograd(self._home):
                if writes_first(self._op):  # Another thunk may still need the old values.
                    args = args[0].clone(), *args[1:]
                pairs = zip(operands(self._op(*args, **kwargs)), self._forms.results, strict=True)
                self._results = [
                    x if result.view_of is not None else result.form.laid_out(x)
                    for x, result in pairs
                ]
            self._given = None
        return self._results[index]


def writes_first(op: Any) -> bool:
    """Whether an aten op is the in-place form of another, as `masked_fill_` is."""
    return bool(op.overloadpacket.__name__.endswith("_"))


def _below_autograd(home: torch.device) -> contextlib.ExitStack:
    """Switch off autograd and autocast, which have dealt with the op when it was recorded."""
    stack = contextlib.ExitStack()
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.no_grad())
    stack.enter_context(torch.autocast(home.type, enabled=False))
    return stack
