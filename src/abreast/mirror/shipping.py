"""Pickles a snapshot for a worker, whole or as a patch. Tensors travel separately."""

import contextlib
import enum
import functools
import importlib
import io
import marshal
import pickle
import sys
import types
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from abreast import torch_private, tree
from abreast.failures import NotShipped
from abreast.mirror import single_dispatch, tensor_state, triton_kernels
from abreast.mirror.holders import (
    CLASS,
    Attributes,
    Contents,
    Elements,
    Extended,
    Holder,
    Namespace,
    Sealed,
    Slots,
)
from abreast.mirror.origins import Origin, can_be_imported, is_importable, module_of, origin_of
from abreast.mirror.search import LOCKS
from abreast.mirror.snapshot import Override, Snapshot, edits, is_atom
from abreast.mirror.walk import Walk
from abreast.sharding import kept

_FUNCTION_DETAILS = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__dict__"),
)


class Withheld:
    """A placeholder for an object that stayed at home. Using it raises `NotShipped`."""

    _withheld_name: str

    def __init__(self, name: str) -> None:
        object.__setattr__(self, "_withheld_name", name)

    def __reduce__(self) -> tuple[object, ...]:
        return Withheld, (self._withheld_name,)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotShipped(self._withheld_name)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    __call__ = __getitem__ = __setitem__ = __setattr__ = __iter__ = __len__ = __bool__ = _refuse
    __contains__ = __enter__ = __exit__ = __next__ = __index__ = __float__ = __array__ = _refuse
    __add__ = __radd__ = __mul__ = __rmul__ = __sub__ = __rsub__ = __matmul__ = _refuse


def withholding(places: Iterable[tuple[int, object, str]]) -> list[Override]:
    """Make overrides that put a `Withheld` in each place, given as a holder, a key and a name."""
    return [(index, key, Withheld(name)) for index, key, name in places]


class Uncompiled(nn.Module):
    """Takes the place of a `torch.compile` wrapper. The controller says what a replica compiles."""

    def forward(self, *args: object, **kwargs: object) -> object:
        return next(self.children())(*args, **kwargs)

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        return getattr(next(self.children()), name)


class Delta(NamedTuple):
    """How one holder's contents change."""

    keys: int | list[Hashable]
    """All its keys in order, or else how many of the old ones stay in front of any new ones."""
    values: Contents
    """The values that are new, by key."""

    @classmethod
    def between(cls, before: Contents, after: Contents, also: Iterable[Hashable]) -> "Delta":
        """Describe the change from `before` to `after`, and include the keys in `also` anyway."""
        changed = {key for key in (*edits(before, after), *also) if key in after}
        if isinstance(after, Extended) and after.extends(before):
            return cls(len(before), {key: after[key] for key in (*after.added, *changed)})
        keys, common = [*after], min(len(before), len(after))
        if keys[:common] != [*before][:common]:
            return cls(keys, {key: after[key] for key in changed})
        added = keys[common:]
        return cls(common, {key: after[key] for key in (*changed.difference(added), *added)})

    def applied_to(self, before: Contents) -> Contents:
        if isinstance(self.keys, list):
            return {key: (self.values if key in self.values else before)[key] for key in self.keys}
        if self.keys < len(before):
            before = dict([*before.items()][: self.keys])
        return before | self.values


# On the controller


def _withheld_from(snapshot: Snapshot, walk: Walk) -> dict[int, str]:
    """Find the objects that a worker is not sent. Returns their names by their ids."""

    def candidates() -> Iterator[tuple[str, object]]:
        yield from walk.unfollowed_members()
        for holder, contents in zip(snapshot.holders, snapshot.contents, strict=True):
            if isinstance(holder, Attributes) and holder.followed is not None:
                yield from ((key, x) for key, x in contents.items() if not holder.follows(key))
        for module in snapshot.modules:
            for name in torch_private.CALL_HOOKS:
                yield from ((f"a hook in {name}", hook) for hook in vars(module)[name].values())

    tensors = {*map(id, snapshot.tensors), *walk.composites}
    return walk.withheld | {
        id(value): name
        for name, value in candidates()
        if walk.withholds(value) or (issubclass(type(value), Tensor) and id(value) not in tensors)
    }


def dump(snapshot: Snapshot, walk: Walk) -> bytes:
    """Pickle all objects of a snapshot.

    The contents go along, since another thread may have changed the objects since the snapshot.
    """
    pairs = zip(snapshot.holders, snapshot.contents, strict=True)
    contents = [None if isinstance(holder, Sealed) else held for holder, held in pairs]
    whole = snapshot.holders, snapshot.module_holders, contents
    with contextlib.ExitStack() as stack:
        # The user's modules that a worker cannot import have to be pickled by value.
        for name in walk.user_modules() & sys.modules.keys() - {"__main__"}:
            is_registered = name in cloudpickle.list_registry_pickle_by_value()
            if not (can_be_imported(name) or is_registered):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return _SnapshotPickler.dumps(whole, snapshot, walk, _withheld_from(snapshot, walk), {})


def dump_patch(
    known: Snapshot, snapshot: Snapshot, walk: Walk, keys: Mapping[int, Iterable[Hashable]]
) -> bytes:
    """Pickle the changes from the snapshot that a worker has to a later one of its lineage.

    Args:
        keys: The holders to send, each with the keys to send although they have not changed.
    """
    deltas = {}
    for index, also in keys.items():
        holder, contents = snapshot.holders[index], snapshot.contents[index]
        is_whole = index >= len(known.holders) or isinstance(holder, Elements)
        delta = Delta.between({} if is_whole else known.contents[index], contents, also)
        if isinstance(holder, Attributes):
            for key, value in delta.values.items():
                if not (holder.follows(key) or is_atom(value)):
                    delta.values[key] = Withheld(key)
        deltas[index] = tuple(delta)
    patch = snapshot.holders[len(known.holders) :], deltas
    return _SnapshotPickler.dumps(patch, snapshot, walk, walk.withheld, known.watched)


class _SnapshotPickler(cloudpickle.Pickler):
    """Pickles a model's objects, with references in place of tensors and withheld objects."""

    _walk: Walk
    _positions: Mapping[int, int]
    _withheld: Mapping[int, str]
    _known: Mapping[int, int]

    @classmethod
    def dumps(
        cls,
        value: object,
        snapshot: Snapshot,
        walk: Walk,
        withheld: Mapping[int, str],
        known: Mapping[int, int],
    ) -> bytes:
        """Pickle a value. `known` has, by id, the holder of each object that the worker has."""
        pickler = cls(file := io.BytesIO())
        pickler._walk, pickler._withheld, pickler._known = walk, withheld, known
        pickler._positions = {id(tensor): i for i, tensor in enumerate(snapshot.tensors)}
        pickler.dump(value)
        return file.getvalue()

    def persistent_id(self, value: object) -> int | str | None:
        """Return a tensor's position, the complement of a holder's index, or a withheld name."""
        if type(value) in tree.ATOM_TYPES:
            return None
        if (key := id(value)) in self._positions:
            return self._positions[key]
        if key in self._known:
            return ~self._known[key]
        if issubclass(type(value), nn.Module) and key not in self._walk.instances:
            # Nothing keeps a copy of this module up to date. A deep copy of a parametrized layer
            # leads to one: its class refers to the original.
            return self._withheld.get(key, type(value).__name__)
        return self._withheld.get(key)

    def reducer_override(self, value: Any) -> object:
        """Reduce the objects that cloudpickle would copy wrongly or not at all."""
        kind = type(value)
        if id(value) in self._walk.sentinels:
            return getattr, self._walk.sentinels[id(value)]
        if id(value) in self._walk.instances:
            return _reduce_instance(value)
        if id(value) in self._walk.composites:
            return tensor_state.recipe_for(value, self._walk.composites[id(value)])
        if base := _base_of_custom_atom(value):  # Its own `__reduce__` may drop the class.
            return _custom_atom, (kind, base, *base.__getnewargs__(value), vars(value))
        if kind is weakref.ref:
            known = id(value()) in self._walk.instances or id(value()) in self._positions
            return _refer_weakly, (value() if known else None,)
        if kind is types.FunctionType and (registry := single_dispatch.registry_of(value)):
            return single_dispatch.reduce(value, registry)
        if kind is types.FunctionType and not self._goes_by_name(value):
            return self._reduce_function(value)
        if kind is types.CodeType:
            return marshal.loads, (marshal.dumps(value),)  # Cloudpickle drops the file's name.
        if issubclass(kind, torch_private.OPERATOR_TYPES):
            return _operator, (torch_private.path_in_ops(value),)
        if issubclass(kind, types.ModuleType) and kind is not types.ModuleType:
            return importlib.import_module, (value.__name__,)  # Such as `torch.backends.cudnn`.
        if issubclass(kind, type) and (place := _under_another_name(value)):
            return getattr, place
        if kind in LOCKS:
            return _new_lock, (list(LOCKS).index(kind),)
        if triton_kernels.is_kernel(value):
            return triton_kernels.reduce(value)
        if issubclass(kind, Tensor) and (name := kept.name_of(value)) is not None:
            return kept.unsent, (name,)
        if issubclass(kind, Tensor) and not value.is_cpu:
            raise pickle.PicklingError(f"a tensor on {value.device} is kept out of reach")
        return super().reducer_override(value)

    def _goes_by_name(self, function: types.FunctionType) -> bool:
        """Whether a worker would find this very function under its name.

        A patch that `wraps` a library's function has that name, but a worker has the original
        there.
        """
        if not is_importable(function):
            return False
        own_name = function.__globals__.get("__name__"), function.__code__.co_qualname
        is_renamed = own_name != (function.__module__, function.__qualname__)
        return not (is_renamed and self._walk.watches_function(function))

    def _reduce_function(self, function: types.FunctionType) -> object:
        """Pickle a function by value, but with its module's real globals and not a copy."""
        if (module := module_of(function.__globals__)) is None:
            return self._dynamic_function_reduce(function)
        details = {name: getattr(function, name) for name in _FUNCTION_DETAILS}
        state = details, function.__closure__
        return _function_in, (function.__code__, module.__name__), state, None, None, _fill_function


def _base_of_custom_atom(value: object) -> Any:
    """Return `int`, `float` or `str` for an instance of a subclass of it, but not for an enum."""
    kind = type(value)
    if issubclass(kind, enum.Enum | np.generic) or not kind.__dictoffset__:
        return None
    return next((base for base in (int, float, str) if issubclass(kind, base)), None)


def _under_another_name(cls: type) -> tuple[types.ModuleType, str] | None:
    """Find where a library keeps a class that is not found under its own name."""
    module = sys.modules.get(cls.__module__)
    if module is None or is_importable(cls) or origin_of(cls) is Origin.USER:
        return None
    return next(((module, name) for name, each in vars(module).items() if each is cls), None)


def _reduce_instance(value: object) -> tuple[object, ...]:
    """Pickle an object by its attributes, and not through its `__getstate__`.

    That method may return copies, and the worker must get the very containers that are watched.
    """
    if not isinstance(value, nn.Module):
        return _blank, (type(value),), tree.fields_of(value), None, None, tree.fill
    attributes = Attributes(value).read()
    cls = attributes.pop(CLASS)
    if torch_private.compiled_original(value) is not None:
        cls = Uncompiled
        attributes.pop("forward", None)
    return _blank, (cls,), attributes, None, None, _set_attributes


# On a worker


def _blank(cls: type) -> object:
    base: Any = tree.plain_base(cls) or object
    return base.__new__(cls)


def _custom_atom(cls: type, base: Any, value: object, attributes: dict[str, object]) -> object:
    atom = base.__new__(cls, value)
    vars(atom).update(attributes)
    return atom


def _set_attributes(module: nn.Module, attributes: dict[str, object]) -> None:
    vars(module).update(attributes)


def _refer_weakly(target: object) -> object:
    return weakref.ref(set() if target is None else target)  # The set dies at once.


def _operator(path: Sequence[str]) -> object:
    return functools.reduce(getattr, path, torch.ops)


def _new_lock(kind: int) -> object:
    return list(LOCKS.values())[kind]()


def _function_in(code: types.CodeType, module: str) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _fill_function(
    function: types.FunctionType, state: tuple[dict[str, object], Sequence[types.CellType] | None]
) -> None:
    details, cells = state
    for name, value in details.items():
        setattr(function, name, value)
    for cell, given in zip(function.__closure__ or (), cells or (), strict=True):
        with contextlib.suppress(ValueError):  # An empty cell.
            cell.cell_contents = given.cell_contents


class _SnapshotUnpickler(pickle.Unpickler):
    """Resolves the references that `_SnapshotPickler.persistent_id` has written."""

    def __init__(self, data: bytes, tensors: Sequence[Tensor], holders: Sequence[Holder]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors, self._holders = tensors, holders

    def persistent_load(self, reference: int | str) -> object:
        if isinstance(reference, str):
            return Withheld(reference)
        return self._tensors[reference] if reference >= 0 else self._holders[~reference].target


_as_imported: dict[tuple[int, str], tuple[Namespace, Contents]] = {}
"""What this worker's modules and classes had under the names that a copy has overwritten."""


@functools.cache
def _give_the_script_a_module() -> None:
    """Replace `__main__`, so that code which imports it does not get the worker's own script."""
    sys.modules["__main__"] = types.ModuleType("__main__")


def load(data: bytes, tensors: Sequence[Tensor]) -> Snapshot:
    """Rebuild a snapshot from what `dump` has pickled."""
    _give_the_script_a_module()
    # Undo the patches of earlier copies first. If the script has undone one, the library's own
    # function is sent by name, and has to be found under that name.
    for (_, name), (holder, original) in _as_imported.items():
        if original:
            holder.put(name, original[name])
        else:
            holder.remove(name)
    _as_imported.clear()
    holders, modules, contents = _SnapshotUnpickler(data, tensors, ()).load()
    for holder, held in zip(holders, contents, strict=True):
        if held is not None:
            _write(holder, held)
    return Snapshot(holders, modules)


def _write(holder: Holder, contents: Contents) -> None:
    """Write contents to a holder, and note what this overwrites in an imported namespace."""
    if type(holder) is Namespace:
        now = holder.read()
        if isinstance(holder.owner, types.ModuleType) or is_importable(holder.owner):
            for name in map(str, edits(now, contents)):
                original = {name: now[name]} if name in now else {}
                _as_imported.setdefault((id(holder.table), name), (holder, original))
    elif isinstance(holder, Slots) and "__code__" in contents:
        own = holder.read()["__code__"]
        if own == contents["__code__"]:  # Python and Dynamo cache by the code's identity.
            contents["__code__"] = own
    holder.write(contents)


def load_patch(known: Snapshot, data: bytes, tensors: Sequence[Tensor]) -> Snapshot:
    """Apply what `dump_patch` has pickled, and return the next snapshot."""
    new_holders, deltas = _SnapshotUnpickler(data, tensors, known.holders).load()
    holders = (*known.holders, *new_holders)
    changes = {}
    for index, delta in deltas.items():
        is_known = index < len(known.holders)
        before = known.contents[index] if is_known else {}
        holders[index].write(Delta(*delta).applied_to(before))
        if is_known:
            changes[index] = holders[index].read_since(before)
    snapshot = known.after(changes)
    return Snapshot(holders, known.module_holders, earlier=snapshot) if new_holders else snapshot
