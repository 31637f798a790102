"""Pickles a model for a worker: its objects as they are, without its tensors or its hooks."""

import contextlib
import importlib
import io
import pickle
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import cloudpickle
from torch import Tensor, nn

from abreast import torch_private, tree
from abreast.failures import NotShipped
from abreast.mirror import registries
from abreast.mirror.holders import ClassAttribute, Contents, Variable, is_state
from abreast.mirror.snapshot import Snapshot
from abreast.mirror.walk import LOCKS, Walk, is_importable, is_user_module, is_users

_FUNCTION_DETAILS = ("__name__", "__qualname__", "__defaults__", "__kwdefaults__", "__dict__")


class Withheld:
    """Stands in for an object that stayed at home, and objects to any use."""

    def __init__(self, name: str) -> None:
        object.__setattr__(self, "_withheld_name", name)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotShipped(self._withheld_name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    __call__ = __getitem__ = __setitem__ = __setattr__ = __iter__ = __len__ = __bool__ = _refuse
    __contains__ = __enter__ = __exit__ = __next__ = __index__ = __float__ = __array__ = _refuse
    __add__ = __radd__ = __mul__ = __rmul__ = __sub__ = __rsub__ = __matmul__ = _refuse


class Uncompiled(nn.Module):
    """Takes the place of a `torch.compile` wrapper. The controller says what a replica compiles."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return next(self.children())(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(next(self.children()), name)


def _blank(cls: type) -> Any:
    base: Any = tree.plain_base(cls) or object
    return base.__new__(cls)


def _set_attributes(module: nn.Module, attributes: dict[str, Any]) -> None:
    vars(module).update(attributes)


def _refer_weakly(target: Any) -> Any:
    return weakref.ref(set() if target is None else target)  # The set dies at once.


def _is_made_by_a_package(function: types.FunctionType) -> bool:
    """A closure or wrapper. Cloudpickle would copy its globals, which are its package's own."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    at_home = module is not None and vars(module) is function.__globals__
    return at_home and not is_user_module(module) and not is_importable(function)


def _package_function(code: types.CodeType, module: str) -> Any:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _fill_function(function: Any, state: tuple[dict[str, Any], Any]) -> None:
    details, cells = state
    for name, value in details.items():
        setattr(function, name, value)
    for cell, given in zip(function.__closure__ or (), cells or (), strict=True):
        with contextlib.suppress(ValueError):  # An empty cell.
            cell.cell_contents = given.cell_contents


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, snapshot: Snapshot, walk: Walk) -> None:
        super().__init__(file)
        self._walk = walk
        self._positions = {id(tensor): at for at, tensor in enumerate(snapshot.tensors)}

    def persistent_id(self, value: Any) -> int | str | None:
        if issubclass(type(value), nn.Module) and id(value) not in self._walk.instances:
            # Nothing keeps a copy of this module up to date. A deep copy of a parametrized layer
            # leads to one: its class refers to the original.
            return self._walk.withheld.get(id(value), type(value).__name__)
        position = self._positions.get(id(value))
        return self._walk.withheld.get(id(value)) if position is None else position

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._walk.instances:
            # Not through `__getstate__`: the worker must get the very containers that are watched.
            if not isinstance(value, nn.Module):
                fields, children = tree.fields_of(value)
                return _blank, (type(value),), (fields, children), None, None, tree.fill
            cls = type(value) if torch_private.compiled_original(value) is None else Uncompiled
            attributes = {name: v for name, v in vars(value).items() if is_state(name, v)}
            if cls is Uncompiled:
                attributes.pop("forward", None)
            return _blank, (cls,), attributes, None, None, _set_attributes
        if type(value) is weakref.ref:
            known = id(value()) in self._walk.instances or id(value()) in self._positions
            return _refer_weakly, (value() if known else None,)
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:
            return importlib.import_module, (value.__name__,)  # Such as `torch.backends.cudnn`.
        if isinstance(value, types.FunctionType) and _is_made_by_a_package(value):
            place = value.__code__, value.__globals__["__name__"]
            details = {name: getattr(value, name) for name in _FUNCTION_DETAILS}
            return (
                _package_function,
                place,
                (details, value.__closure__),
                None,
                None,
                _fill_function,
            )
        if isinstance(value, type) and not is_importable(value) and not is_users(value):
            exports = vars(sys.modules[value.__module__]).items()
            if name := next((name for name, each in exports if each is value), None):
                return getattr, (sys.modules[value.__module__], name)  # It goes by another name.
        if (
            isinstance(value, types.FunctionType)
            and value.__globals__.get("__name__") == "__main__"
        ):
            return self._dynamic_function_reduce(value)  # Even one that `wraps` a library's name.
        if type(value) in LOCKS:
            return _new_lock, (list(LOCKS).index(type(value)),)
        if isinstance(value, Tensor) and not value.is_cpu:
            raise pickle.PicklingError(f"a tensor on {value.device} is kept out of reach")
        return super().reducer_override(value)


def _new_lock(kind: int) -> Any:
    return list(LOCKS.values())[kind]()


def _cannot_be_imported(module: types.ModuleType | None) -> bool:
    """It was generated, or loaded from a path, so its code has to travel with the model."""
    if module is None or module.__name__ == "__main__":
        return False
    path = getattr(sys.modules.get(module.__name__.rpartition(".")[0]), "__path__", None)
    found = any(finder.find_spec(module.__name__, path) for finder in sys.meta_path)
    return not found and module.__name__ not in cloudpickle.list_registry_pickle_by_value()


def dump(snapshot: Snapshot, walk: Walk) -> bytes:
    file = io.BytesIO()
    holders = snapshot.holders
    variables = {
        at: snapshot.contents[at] for at, h in enumerate(holders) if isinstance(h, Variable)
    }
    tables = registries.collect(vars(cls).get("forward") for cls in walk.installed)
    with contextlib.ExitStack() as stack:
        for module in filter(_cannot_be_imported, map(sys.modules.get, walk.user_modules)):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        _Pickler(file, snapshot, walk).dump((holders, walk.modules, variables, tables))
    return file.getvalue()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def persistent_load(self, reference: int | str) -> Any:
        return Withheld(reference) if isinstance(reference, str) else self._tensors[reference]


_unpatched: dict[tuple[object, str], tuple[Variable, Contents]] = {}
"""On a worker: what the libraries had in the places that a script has patched."""


def _is_a_librarys(owner: object) -> bool:
    return owner is nn.functional or (isinstance(owner, type) and not is_users(owner))


def load(data: bytes, tensors: Sequence[Tensor]) -> Snapshot:
    # Once the script has undone a patch, the library's own function is sent by its name.
    for holder, contents in _unpatched.values():
        holder.write(contents)
    holders, modules, variables, tables = _Unpickler(data, tensors).load()
    registries.adopt(tables)
    for index, contents in variables.items():
        if type(holder := holders[index]) is ClassAttribute and _is_a_librarys(holder.owner):
            _unpatched.setdefault((holder.owner, holder.name), (holder, holder.read()))
        # In a module that it imports, a worker's own file or connection serves better than none.
        if not any(type(value) is Withheld for value in contents.values()):
            holders[index].write(contents)
    return Snapshot(holders, modules)
