"""The walk: finds the Python state of a whole model, and decides what of it stays at home.

That state is the union of two things. One is all that the functions which have run can read,
wherever they are installed. The other is what the source of the user's own files mentions, so that
a branch which has not run yet is covered too. A `train_model` method, the loader that it reads and
the history that it keeps are in neither, and so are not watched or sent to workers.
"""

import enum
import inspect
import types
from collections.abc import Container, Hashable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from abreast import torch_private, tree
from abreast.mirror import holders, sendable, tensor_state
from abreast.mirror.hooks import HookSearch
from abreast.mirror.origins import (
    Mentions,
    Origin,
    Scope,
    is_importable,
    mentions,
    origin_of,
    origin_of_scope,
    package_of,
)
from abreast.mirror.search import (
    CONSTANTS,
    MAX_HOLDERS,
    SPECIAL_METHODS,
    NamespaceProgress,
    StateSearch,
    is_torch_nn,
    name_of,
)
from abreast.mirror.snapshot import is_atom
from abreast.mirror.tracing import Code
from abreast.sharding import kept

_WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)
_ENTRY_POINTS = ("forward", "backward", "setup_context")
"""The methods of a package's modules and autograd Functions that are taken to run."""


class UserNames(set[str]):
    """The names that the user's own code mentions."""

    everything = False
    """Whether that code also reads attributes under names that it computes."""

    def __contains__(self, name: object) -> bool:
        return self.everything or super().__contains__(name)


class Walk(StateSearch):
    """The holders that one module's calls can reach.

    Args:
        names: The methods that are called, and other attributes that are known to be needed.
        given: The functions and classes that are passed to those methods.
        ran: The functions that have run in earlier calls.
        copies_packages: If false, workers keep their own globals in all installed packages.
    """

    def __init__(
        self,
        root: nn.Module,
        names: Iterable[str],
        given: Iterable[object] = (),
        ran: Iterable[Code] = (),
        copies_packages: bool = True,
    ) -> None:
        super().__init__(root)
        self.modules: list[int] = []
        """The holder of each module's attributes. The root's is first."""
        self.instances: set[int] = set()
        """The objects that are watched attribute by attribute, and so are sent that way."""
        self.pinned: list[Tensor] = []
        """Tensors that sit where they cannot be swapped, as in a tuple."""
        self.composites: dict[int, tuple[Tensor, ...]] = {}
        """By the id of each composite: its components, if it is sparse."""
        self.withheld: dict[int, str] = {}
        """By id: what cannot be sent, and the name under which it was found."""
        self.resources: list[tuple[int, Hashable, str]] = []
        """The holder, key and name of each file, iterator or the like.

        Not even home's replica may use these, since a call that is rolled back would use them
        twice.
        """
        self.sentinels: dict[int, tuple[object, str]] = {}
        """By id: the owner and name of each object in a library of which only identity matters."""
        self.not_copied: list[str] = []
        """The names of the variables in installed packages of which each worker keeps its own."""
        self.exposed: set[int] = set()
        """The ids of the modules that can be reached in more ways than through one parent."""
        self.own_hooks: dict[int, str] = {}
        """By id: the hooks that are part of the model, and the package that each is from."""
        self.script_hooks: set[int] = set()
        """The ids of the script's forward hooks that run on every replica."""
        self.hooks_for_home: dict[int, str] = {}
        """By id: the script's other forward hooks, each with what it uses that rules that out."""
        self.obstacle: str | None = None
        """Why the model cannot be split, if the walk has found a reason."""
        self._copies_packages = copies_packages
        self._needed = frozenset(names)
        self._user_names = UserNames()
        self._with_unread_state: dict[int, tuple[Tensor, str]] = {}
        """By id: the tensors with attributes that no code is known to read, and their labels."""
        self._waiting: dict[str, list[int]] = {}
        """By name: the holders whose attribute is followed once the user's code mentions it."""
        self._member_resources: list[tuple[NamespaceProgress, str]] = []
        """Resources in namespaces. They join `resources` once `finish` has made their holders."""
        self._own_modules = {*map(id, root.modules())}
        self._home = next((x.device for x in root.parameters()), torch.device("cpu"))
        classes = {base for cls in {*map(type, root.modules())} for base in cls.__mro__}
        installed = [cls for cls in classes if origin_of(cls) is Origin.PACKAGE]
        self._model_packages = {*map(package_of, installed)}
        """The packages that the model's classes are from. Their hooks are part of the model."""

        self._visit(root, type(root).__name__)
        self._learn_from_user(["forward", *torch_private.MODULE_ATTRIBUTES, *self._needed])
        self._visit_class_once(Tensor)
        for each in given:
            self._enqueue(each, "an argument")
        for code in ran:
            self.note_run(code)
        self.finish()

    def finish(self) -> None:
        first = len(self.holders)
        super().finish()
        # Code that was read since may mention a tensor's attribute, which makes that a carrier.
        while carriers := [x for x in self._with_unread_state.values() if self.misses(x[0])]:
            for tensor, label in carriers:
                self._visit_tensor(tensor, label)
            super().finish()
        for names, name in self._member_resources:
            found = (i for i in range(first, len(self.holders)) if self._holds(i, names))
            self.resources.append((next(found), name, name))
        if self._queue:  # The search has given up.
            self.obstacle = f"it can reach more than {MAX_HOLDERS} containers and objects"
        self._queue.clear()
        self._member_resources.clear()

    def _holds(self, index: int, names: NamespaceProgress) -> bool:
        holder = self.holders[index]
        return isinstance(holder, holders.Namespace) and holder.table is names.table

    def follow_data(self, value: object, label: str) -> None:
        """Add the holders for some lists and dicts that have been put into the model."""
        self._enqueue(value, label)
        while self._queue:
            self._queue.popleft()()

    def keeps_home(self, value: object) -> bool:
        """Whether a value is a tensor that a hook has kept, and that no call is known to read."""
        name = kept.name_of(value)
        return name is not None and name not in self._needed

    def misses(self, tensor: Tensor) -> bool:
        """Whether a tensor is a composite or a carrier, and is not watched as one."""
        if id(tensor) in self._seen or self.keeps_home(tensor):
            return False
        if tensor_state.has_own_class(tensor) or tensor_state.is_composite(tensor):
            return True
        return any(self.mentions(name) and not is_atom(x) for name, x in vars(tensor).items())

    def withholds(self, value: object) -> bool:
        """Whether workers get a placeholder for a value that is not a tensor."""
        if id(value) in self.withheld:
            return True
        is_sent_as_it_is = is_atom(value) or issubclass(type(value), (*CONSTANTS, type, Tensor))
        return not (is_sent_as_it_is or id(value) in self._seen)

    def unfollowed_members(self) -> Iterator[tuple[str, object]]:
        """Yield what the user's classes, files and functions hold under unmentioned names."""
        for names in self._namespaces.values():
            if names.origin is Origin.USER and names.by_attribute:
                for name, value in [*names.table.items()]:
                    is_special = name.startswith(("__", "_abc_", "_abreast"))
                    is_method = isinstance(value, types.FunctionType) and name != "__wrapped__"
                    if name not in names.considered and (is_method or not is_special):
                        yield name, value

    def user_modules(self) -> set[str]:
        """Name the Python modules that the user's functions and classes are from."""
        own = (each for each in self._namespaces.values() if each.origin is Origin.USER)
        found = set()
        for names in own:
            is_module = names.holder is holders.Globals or isinstance(names.owner, types.ModuleType)
            found.add(name_of(names) if is_module else names.owner.__module__)
        return found

    # Values

    def _follow(self, index: int, key: object, value: object, label: str) -> None:
        if sendable.stays_at_home(value):
            self.withheld[id(value)] = label
            self.resources.append((index, key, label))
        elif isinstance(value, Tensor):
            self._visit_tensor(value, label)
        elif label not in self._needed and sendable.is_costly_to_watch(value):
            self.withheld[id(value)] = label  # Home keeps it: another thread may be using it.
        else:
            self._enqueue(value, label)

    def _visit_tensor(self, tensor: Tensor, label: str) -> None:
        """Watch what a tensor is besides its values. The snapshot finds it where it lies."""
        if not self.misses(tensor):
            if id(tensor) not in self._seen and not all(map(is_atom, vars(tensor).values())):
                self._with_unread_state[id(tensor)] = tensor, label
            return
        self._seen[id(tensor)] = tensor
        if tensor_state.is_composite(tensor):
            is_sparse = tensor.layout != torch.strided
            components = torch_private.sparse_components(tensor) if is_sparse else ()
            self.composites[id(tensor)] = components
            self.pinned += components
            self.add(tensor_state.Composite(tensor), label)
        if slots := tree.slot_names(type(tensor)):
            self._add_and_follow(holders.Slots(tensor, tuple(slots)), label, by_key=True)
        self._add_and_follow(tensor_state.TensorAttributes(tensor), label, by_key=True)

    def _visit(self, value: object, label: str) -> None:
        # `_follow` withholds such values. Here one is where no placeholder can go, as in a tuple.
        if sendable.stays_at_home(value):
            self.obstacle = f"it can reach `{label}`, which cannot be sent to a worker"
            return
        if isinstance(value, Tensor):
            if not self.keeps_home(value):
                self.pinned.append(value)
                self._visit_tensor(value, label)
        elif isinstance(value, nn.Module) and id(value) in self._seen:
            self.exposed.add(id(value))
        elif isinstance(value, type) and origin_of(value) is Origin.USER:
            self._learn_from_user(["__init__", "__new__", "__post_init__"])
        super()._visit(value, label)

    def _visit_instance(
        self, value: object, label: str, skipped: Container[str] = (), hidden: tuple[str, ...] = ()
    ) -> None:
        if not isinstance(value, enum.Enum):
            self.instances.add(id(value))
        super()._visit_instance(value, label, skipped, hidden)

    def _followed_names(self, value: object) -> Container[str] | None:
        """Follow only the mentioned attributes of an object whose classes are all the user's.

        A library's code is not read before it runs, so all attributes of its classes are followed.
        """
        bases = (base for base in type(value).__mro__ if base not in (nn.Module, object))
        is_users = all(origin_of(base) is Origin.USER for base in bases)
        return self._user_names if is_users else None

    def _visit_attribute(self, index: int, key: str, value: object) -> None:
        if self.holders[index].follows(key):
            self._follow(index, key, value, key)
        else:
            self._waiting.setdefault(key, []).append(index)

    def _visit_module(self, module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            self.obstacle = "it is or holds a TorchScript module, whose calls cannot be watched"
        else:
            super()._visit_module(module)

    def _note_module(self, module: nn.Module, skipped: Iterable[str]) -> None:
        self.modules.append(len(self.holders) - 1)
        for name in skipped:
            value = vars(module).get(name)
            is_sent = isinstance(value, (*CONSTANTS, set)) or name in torch_private.HOOK_OPTIONS
            if value and not is_sent:
                self.withheld[id(value)] = name

    def _visit_hook(self, hook: object, table: str) -> None:
        """Follow a forward hook, if it can run on every replica."""
        if "forward" not in table:
            return
        if isinstance(hook, _WEIGHT_HOOKS) or package_of(hook) in self._model_packages:
            self.own_hooks[id(hook)] = package_of(hook)
            self._enqueue(hook, table)
            self._learn_from_user([getattr(hook, "name", "")])
            return
        module = self.holders[self.modules[-1]].target
        assert isinstance(module, nn.Module)
        if self._root_id in map(id, module.modules()):  # This hook runs around the split call.
            return
        found = HookSearch(hook, module, lambda x: self._copies_packages and self._can_copy(x))
        if found.obstacle is not None:
            self.hooks_for_home[id(hook)] = found.obstacle
            return
        self.script_hooks.add(id(hook))
        self._enqueue(hook, table)
        self._learn_from_user(found.names)
        for function in found.functions:
            self._assume_runs(function)

    # Classes and Python modules

    def _learn_from_user(self, names: Iterable[str], is_dynamic: bool = False) -> None:
        """Take in names that the user's code mentions, and follow the attributes of those names."""
        new = {*names}.difference(self._user_names)
        self._user_names |= new
        self._known_names |= new
        self._mentioned += new
        if is_dynamic and not self._user_names.everything:
            self._user_names.everything = True
            new = {*self._waiting}
        for name in sorted(new & self._waiting.keys()):
            for index in self._waiting.pop(name):
                value = self.holders[index].read().get(name)
                if not is_atom(value):
                    self._follow(index, name, value, name)

    def _note_mentions(self, code: types.CodeType, found: Mentions, origin: Origin) -> None:
        if origin is Origin.USER:
            self._learn_from_user((*found.names, code.co_name), found.is_dynamic)
        super()._note_mentions(code, found, origin)

    def _visit_class(self, cls: type) -> None:
        super()._visit_class(cls)
        # A library calls what the user overrides, without the user's code naming it.
        own = [base for base in cls.__mro__ if origin_of(base) is Origin.USER]
        inherited = {name for base in cls.__mro__ if base not in own for name in vars(base)}
        for base in own:
            self._names_of(base).wanted |= (inherited & vars(base).keys()) - {"__init__", "__new__"}
        if issubclass(cls, nn.Module | torch.autograd.Function):
            self._learn(_ENTRY_POINTS)
            for name in _ENTRY_POINTS:
                self._assume_runs(inspect.getattr_static(cls, name, None))

    def _wanted(self, names: NamespaceProgress) -> set[str]:
        if names.origin is not Origin.USER:
            return super()._wanted(names)
        # A library's code mentions names such as `update` and `train`. The user's methods of those
        # names are not followed for that, or they would lead to the loader and the optimizer.
        asked_for = {*names.wanted}

        def is_followed(name: str) -> bool:
            if name in asked_for or name in self._user_names or name in SPECIAL_METHODS:
                return True
            return is_atom(names.table.get(name))

        return set(filter(is_followed, super()._wanted(names)))

    def _under_any_name(self, names: NamespaceProgress) -> Iterable[str]:
        if names.origin is Origin.USER and not self._user_names.everything:
            return [name for name, value in [*names.table.items()] if is_atom(value)]
        return super()._under_any_name(names)

    def _admits(self, names: NamespaceProgress, name: str, value: object) -> bool:
        if names.origin is Origin.USER:
            is_enum = isinstance(names.owner, enum.EnumType)  # Its members cannot be set again.
            return not (is_enum and isinstance(value, names.owner | enum.property))
        if sendable.is_sentinel(value) and not isinstance(names.owner, types.FunctionType):
            # Unwatched code may compare with this object by identity, so a worker keeps its own.
            self.sentinels.setdefault(id(value), (names.owner, name))
        if names.origin is Origin.TORCH_OR_STDLIB:
            return sendable.may_be_a_patch(name, value) and self._can_copy([value])
        if self._copies_packages and (isinstance(value, Iterator) or self._can_copy([value])):
            return True
        if not isinstance(value, types.FunctionType | type | types.ModuleType):
            self.not_copied.append(f"{name_of(names)}.{name}")
        return False

    def _can_copy(self, values: Iterable[object]) -> bool:
        return sendable.can_be_copied(values, self._own_modules, self._home)

    def _visit_member(self, names: NamespaceProgress, name: str, value: object) -> None:
        if sendable.stays_at_home(value):
            self.withheld[id(value)] = name
            self._member_resources.append((names, name))
        elif isinstance(value, Tensor):
            self._visit_tensor(value, name)
        else:
            self._enqueue(value, name)

    # Functions

    def note_run(self, ran: Code) -> None:
        super().note_run(ran)
        if origin_of_scope(ran.scope) is not Origin.TORCH_OR_STDLIB:
            self._assume_callees_run(ran.code, ran.scope)

    def _visit_function(self, function: types.FunctionType) -> None:
        if origin_of(function) is Origin.USER:
            self._assume_runs(function)
        elif not is_importable(function):  # Pickling copies its closure, even if it never runs.
            self._watch_function(function)
        super()._visit_function(function)

    def _assume_runs(self, member: object, calls_too: bool = True) -> None:
        """Read a function as if it had run, and also the functions of packages that it names.

        What they write is then watched before they first do so, even in a branch that is taken
        late.
        """
        for function in _functions_in(member):
            code, scope = function.__code__, function.__globals__
            origin = origin_of(function)
            if origin is not Origin.TORCH_OR_STDLIB or is_torch_nn(scope):
                is_new = not self.has_read(code)
                self._read(code, scope, origin)
                if calls_too and origin is not Origin.TORCH_OR_STDLIB and is_new:
                    self._assume_callees_run(code, scope)

    def _assume_callees_run(self, code: types.CodeType, scope: Scope) -> None:
        for callee in _named_by(mentions(code), scope):
            self._assume_runs(callee, calls_too=False)

    def _watch_function(self, function: types.FunctionType) -> None:
        """Watch a function, unless it is a library's and its defaults or closure cannot be sent."""
        origin = origin_of(function)
        if origin is not Origin.USER and is_importable(function):
            inner = inspect.unwrap(function)
            wraps_users = isinstance(inner, types.FunctionType) and origin_of(inner) is Origin.USER
            can_copy = self._copies_packages and self._can_copy(sendable.held_by(function))
            if not (wraps_users or can_copy):
                return
        super()._watch_function(function)

    def watches_function(self, function: types.FunctionType) -> bool:
        """Whether a function's code, defaults and closure are watched."""
        return id(function) in self._watched_functions


def _functions_in(member: object) -> Iterator[types.FunctionType]:
    """Yield a function, and the functions that it wraps."""
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    for _ in range(16):  # A chain of `__wrapped__` may be a circle.
        if not isinstance(member, types.FunctionType):
            return
        yield member
        member = vars(member).get("__wrapped__")


def _named_by(found: Mentions, scope: Scope) -> Iterator[types.FunctionType]:
    """Yield the functions of installed packages that code names, directly or in their module."""
    for name in sorted(found.global_names & scope.keys()):
        values: Iterable[object] = [scope[name]]
        if isinstance(module := scope[name], types.ModuleType):
            values = [vars(module)[each] for each in sorted(found.names & vars(module).keys())]
        for value in values:
            if isinstance(value, types.FunctionType) and origin_of(value) is Origin.PACKAGE:
                yield value
