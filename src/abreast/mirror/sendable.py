"""Decides which values can be copied to a worker.

What the model holds has to be copied or else withheld. A library's globals are different: each
worker has its own from importing the library. So those that cannot be copied are left alone. If
that matters, the replicas run different ops, and the digests in their votes differ.
"""

import collections
import functools
import inspect
import io
import pickle
import socket
import threading
import types
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from abreast import torch_private
from abreast.mirror import holders, triton_kernels
from abreast.mirror.origins import Origin, is_importable, origin_of
from abreast.mirror.search import CONSTANTS, fixed_parts
from abreast.mirror.snapshot import is_atom
from abreast.tree import fields_of, plain_base

MOST_OBJECTS = 5000
"""A library's global with more objects than this is taken for a cache, and is not copied."""
MOST_OPAQUE_BYTES = 1 << 16
"""An opaque object with a longer pickle is sent only once a call has tried to use it."""

CACHED_FUNCTION = type(functools.cache(print))
_RESOURCES = (
    *(io.IOBase, socket.socket, threading.Thread, Iterator, *weakref.ProxyTypes),
    *(torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
    *(torch.utils.data.DataLoader, torch.utils.data.Dataset),
)
_TRAINERS = {"Trainer", "Accelerator", "Fabric"}
"""Frameworks leave these on a model, and through them it reaches the whole program."""
_CODE = (type, types.FunctionType, types.ModuleType)


def is_resource(value: object) -> bool:
    """Whether a value is a file, an iterator, an optimizer or the like, which exists only once."""
    kind = type(value)  # A weak proxy would answer `isinstance` for its target.
    if issubclass(kind, (*CONSTANTS, Tensor, nn.Module, *_CODE)):
        return False
    if kind in (dict, list, tuple, set, collections.OrderedDict):
        return False
    if issubclass(kind, _RESOURCES):
        return True
    named_like_trainers = (base for base in kind.__mro__ if base.__name__ in _TRAINERS)
    return any(origin_of(base) is not Origin.USER for base in named_like_trainers)


def stays_at_home(value: object) -> bool:
    """Whether a value has state that can be neither copied to a worker nor put back."""
    kind = type(value)
    if issubclass(kind, (*CONSTANTS, Tensor, nn.Module, *_CODE)) or kind in (dict, list, tuple):
        return False
    if is_resource(value):
        return True
    if kind is CACHED_FUNCTION and callable(value):  # Its cache cannot be copied.
        inner = inspect.unwrap(value)
        return isinstance(inner, types.FunctionType) and origin_of(inner) is Origin.USER
    if not _is_opaque(value):
        return False
    try:
        holders.Sealed(value).mark()
    except Exception:
        return True
    return False


def is_costly_to_watch(value: object) -> bool:
    """Whether a value that can be sent would have to be pickled, at length, before every call.

    That is the only way to see whether an opaque object has changed. For the tokenizer that many
    models hold, it takes longer than their forward, which never uses it.
    """
    cheap = (*CONSTANTS, *_CODE, nn.Module, CACHED_FUNCTION, *holders.Sealed.RESTORABLE)
    if issubclass(type(value), cheap) or not _is_opaque(value):
        return False
    return len(cloudpickle.dumps(value)) > MOST_OPAQUE_BYTES


def _is_opaque(value: object) -> bool:
    """Whether a value has neither attributes nor items that could be watched."""
    kind = type(value)
    is_container = issubclass(kind, dict | list | set | collections.deque)
    return not (plain_base(kind) or is_container or fixed_parts(value) is not None)


def is_found_by_name(value: object) -> bool:
    """Whether a function or a class is pickled as a name that leads back to it."""
    if is_importable(value):
        return True
    if not isinstance(value, types.BuiltinFunctionType):
        return False
    try:
        return bool(pickle.loads(pickle.dumps(value)) == value)
    except Exception:
        return False


def is_sentinel(value: object) -> bool:
    """Whether a library's object holds nothing, as `dataclasses.MISSING` does."""
    kind = type(value)
    if kind is object:
        return True
    is_plain = plain_base(kind) is object and origin_of(kind) is not Origin.USER
    if not is_plain or callable(value):
        return False
    _, children = fields_of(value)
    return not children


def may_be_a_patch(name: str, value: object) -> bool:
    """Whether a value in one of torch's or Python's own namespaces could come from the script.

    Containers and private variables in those namespaces are the inner state of this process.
    """
    if is_atom(value):
        return not name.startswith("_")
    if isinstance(value, staticmethod | classmethod):
        value = value.__func__
        if not isinstance(value, types.FunctionType):
            return False
        return origin_of(value) is not Origin.TORCH_OR_STDLIB
    if isinstance(value, types.ModuleType) or is_found_by_name(value):
        return True
    if isinstance(value, functools.partial | types.SimpleNamespace):
        return True
    maker = value if isinstance(value, _CODE) else type(value)
    return origin_of(maker) is not Origin.TORCH_OR_STDLIB


def can_be_copied(values: Iterable[object], modules: Collection[int], home: torch.device) -> bool:
    """Whether all that these values hold can be watched, and rebuilt on a worker.

    Args:
        modules: The ids of the model's own modules. A library's list of other models is not copied.
    """
    pending: list[object] = [*values]
    seen: dict[int, object] = {}
    while pending:
        value = pending.pop()
        if is_atom(value) or id(value) in seen or id(value) in modules:
            continue
        seen[id(value)] = value
        if isinstance(value, Tensor):
            is_here = value.is_cpu or value.device == home
            if not (is_here and value.layout == torch.strided and torch_private.is_plain(value)):
                return False
        elif (parts := _parts_to_copy(value)) is None or len(seen) > MOST_OBJECTS:
            return False
        else:
            pending += parts
    return True


def _parts_to_copy(value: Any) -> Iterable[object] | None:
    """Return what has to be copied along with a value, or None if it cannot be copied itself."""
    kind = type(value)
    if kind is weakref.ref or issubclass(kind, nn.Module) or is_resource(value):
        return None
    if issubclass(kind, (*CONSTANTS, types.ModuleType, *holders.Sealed.RESTORABLE)):
        return ()
    if issubclass(kind, (*_CODE, types.BuiltinFunctionType)) and is_found_by_name(value):
        return ()
    if issubclass(kind, type):
        return () if origin_of(value) is Origin.USER else None
    if kind is types.FunctionType:  # The walk follows the user's functions by itself.
        return () if origin_of(value) is Origin.USER else held_by(value)
    if triton_kernels.is_kernel(value) or issubclass(kind, functools.cached_property):
        return None
    if issubclass(kind, types.BuiltinFunctionType) and not fixed_parts(value):
        return None
    if (parts := fixed_parts(value)) is not None:
        return kind, *parts
    if kind is object:
        return ()
    if kind in (set, collections.deque):
        return [*value]
    if kind in (collections.defaultdict, collections.Counter):
        return *value, *value.values(), getattr(value, "default_factory", None)
    if plain_base(kind) is None:
        return None
    fields, children = fields_of(value)
    return kind, *(fields.keys or ()), *children


def held_by(function: types.FunctionType) -> list[object]:
    """List a function's default arguments, its attributes, and what it closes over."""
    closure = holders.Closure(function, function.__code__.co_freevars).read().values()
    return [function.__defaults__, function.__kwdefaults__, *vars(function).values(), *closure]
