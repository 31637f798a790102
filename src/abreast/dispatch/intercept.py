"""Catches a module's calls without touching its class, its state or its copies.

Each module gets a few entries in its own `__dict__`. Copies and pickles leave them out, and so are
plain models. A module that was given a copy of that dict does have them, and each entry passes such
a clone's calls on to the clone's own method.
"""

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.jit import ScriptModule
from torch.nn.utils.parametrize import ParametrizationList

from abreast import torch_private
from abreast.clones import clone_in_use
from abreast.dispatch.call_site import CallSite, Parallel, parallel_of
from abreast.errors import warn
from abreast.regions.compiled import Tracing
from abreast.runtime.turns import await_turn, exclusive, this_thread
from abreast.torch_private import Ours, calls_only_forward


class _Interceptor(Ours):
    """Stands in front of one method of one module."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self._module: Any = weakref.ref(module)  # Or dropping a model would wait for a collection.
        self._name = name

    def __reduce__(self) -> Any:
        # For a class that copies its `__dict__` by hand: the copy gets its own plain method.
        return getattr, (self._module(), self._name)

    def belongs_to(self, module: nn.Module) -> bool:
        return self._module() is module

    def _plain(self) -> Callable[..., Any]:
        module = self._module()
        return getattr(type(module), self._name).__get__(module)

    def _method_of_a_clone(self) -> Callable[..., Any] | None:
        """The method that was meant, if this entry is being called on a clone of its module."""
        clone = clone_in_use(sys._getframe(2), self._name, self, self._module())
        return None if clone is None else getattr(type(clone), self._name).__get__(clone)


def _strip(attributes: dict[str, Any]) -> None:
    for name in [name for name, value in attributes.items() if isinstance(value, _Interceptor)]:
        del attributes[name]


def _reduce_without_entries(module: nn.Module, protocol: int) -> object:
    """How any module is pickled or copied: as usual, but without our entries."""
    is_intercepted = torch_private.CALL in vars(module)
    # During another thread's split call, the module's `__dict__` has entries of that call's.
    with exclusive() if is_intercepted and await_turn() else contextlib.nullcontext():
        recipe = super(nn.Module, module).__reduce_ex__(protocol)
    if isinstance(recipe, str) or len(recipe) < 3:
        return recipe
    state = recipe[2]
    has_slots = type(state) is tuple and len(state) == 2
    attributes = state[0] if has_slots else state
    if type(attributes) is not dict:
        return recipe
    _strip(attributes := dict(attributes))
    return *recipe[:2], (attributes, state[1]) if has_slots else attributes, *recipe[3:]


class _Moving(_Interceptor):
    """`to`, `cpu`, `half` and the like."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if method := self._method_of_a_clone():
            return method(*args, **kwargs)
        if (parallel := parallel_of(self._module())) and not this_thread.undivided:
            parallel.let_go()
        return self._plain()(*args, **kwargs)


class _Passthrough(_Interceptor):
    """The forward of torch's DataParallel around a model that is parallel already."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if method := self._method_of_a_clone():
            return method(*args, **kwargs)
        wrapper = self._module()
        return (wrapper.module if parallel_of(wrapper.module) else self._plain())(*args, **kwargs)


class _MethodInterceptor(_Interceptor):
    """A method whose calls are split."""

    def __init__(self, module: nn.Module, name: str, site: CallSite) -> None:
        super().__init__(module, name)
        self.site = site

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`inspect.signature` follows this."""
        return self._plain()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if Tracing.inside_replica or _exporting() or _in_one_graph():
                return getattr(type(self._module()), self._name)(self._module(), *args, **kwargs)
            return _from_compiled(self, args, kwargs)
        if this_thread.undivided or self.site.parallel.released:
            return self._plain()(*args, **kwargs)
        return self.dispatch(args, kwargs, None)

    def dispatch(self, args: Any, kwargs: Any, backend: Any) -> Any:
        return self.site.call(self._module(), self._plain(), args, kwargs, backend)


class _NamedMethod(_MethodInterceptor):
    """Scripts keep `model.encode` as they keep any bound method, so it keeps its model alive."""

    def __init__(self, module: nn.Module, name: str, site: CallSite) -> None:
        super().__init__(module, name, site)
        self.__self__, self.__name__, self.__func__ = module, name, getattr(type(module), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (method := self._method_of_a_clone()):
            return method(*args, **kwargs)
        return _MethodInterceptor.__call__(self, *args, **kwargs)


@torch_private.at_trace_time
def _exporting() -> bool:
    return torch.compiler.is_exporting()  # Traced by torch 2.11, this call is always true.


@torch_private.at_trace_time
def _in_one_graph() -> bool:
    trace = torch_private.unbreakable_trace()
    if trace is not None and not hasattr(trace, "abreast_warned"):
        trace.abreast_warned = True
        warn(
            "fullgraph=True leaves no way out of the compiled code, so the model runs on one "
            "device there. Drop fullgraph, or write model = torch.compile(model, fullgraph=True)."
        )
    return trace is not None


@torch_private.outside_compiler
def _from_compiled(entry: _MethodInterceptor, args: Any, kwargs: Any) -> Any:
    """Dynamo stops here. It is each replica that gets compiled, with the user's backend."""
    if this_thread.undivided or entry.site.parallel.released:
        return entry._plain()(*args, **kwargs)
    return entry.dispatch(args, kwargs, torch_private.calling_backend())


class _ModuleCallInterceptor(_MethodInterceptor):
    """`module(...)`. Its forward is split between its hooks, so they see the whole batch, once."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Every part of a model passes here in every step, so that case takes the shortest way.
        if not is_dynamo_compiling():
            module = self._module()
            called = sys._getframe(1).f_locals.get("self")  # In torch's `Module.__call__`.
            if called is not module and (method := self._method_of_a_clone()):
                return method(*args, **kwargs)
            if calls_only_forward(module):
                if this_thread.undivided:
                    return module.forward(*args, **kwargs)
                if not (self.site.parallel.released or torch.compiler.is_compiling()):
                    return self.site.call(module, module.forward, args, kwargs, None)
        return _MethodInterceptor.__call__(self, *args, **kwargs)

    def dispatch(self, args: Any, kwargs: Any, backend: Any) -> Any:
        module = self._module()
        if calls_only_forward(module):
            return self.site.call(module, module.forward, args, kwargs, backend)
        between = _BetweenHooks(module, self.site, backend)
        try:
            return self._plain()(*args, **kwargs)
        finally:
            between.step_aside()


class _CompiledCall(_Interceptor):
    """The call of a `torch.compile` wrapper. It goes straight to the model, with the backend."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        wrapper = self._module()
        if not (torch.compiler.is_compiling() or this_thread.undivided):
            model = torch_private.compiled_original(wrapper)
            if model is not None and parallel_of(model) and not torch_private.has_hooks(wrapper):
                backend = torch_private.compile_backend(wrapper)
                return vars(model)[torch_private.CALL].dispatch(args, kwargs, backend)
        return getattr(type(wrapper), self._name)(wrapper, *args, **kwargs)


class _BetweenHooks(_Interceptor):
    """Is the module's `forward` from before its first hook until it is called."""

    def __init__(self, module: nn.Module, site: CallSite, backend: Any) -> None:
        super().__init__(module, "forward")
        self._site, self._backend = site, backend
        own = vars(module).get("forward")
        self.covered: Any = own.covered if isinstance(own, _BetweenHooks) else own
        vars(module)["forward"] = self

    def step_aside(self) -> None:
        attributes = vars(self._module())
        if attributes.get("forward") is self:
            del attributes["forward"]
            if self.covered is not None:
                attributes["forward"] = self.covered

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.step_aside()
        whole = self.covered or self._plain()
        if this_thread.undivided:
            return whole(*args, **kwargs)
        return self._site.call(self._module(), whole, args, kwargs, self._backend)


def _is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, nn.DataParallel) or torch_private.is_compile_wrapper(module)


def install(model: nn.Module, parallel: Parallel, name: str) -> None:
    """Intercept the calls of a module and of all its parts."""
    _prepare_torch()
    computing_weights: set[nn.Module] = set()
    for path, module in model.named_modules(prefix=name):
        if isinstance(module, ParametrizationList):
            computing_weights.update(module.modules())
        if module in computing_weights or _is_wrapper(module) or isinstance(module, ScriptModule):
            continue
        if parallel_of(module) is not parallel:
            _strip(vars(module))
            entry = _ModuleCallInterceptor(
                module, torch_private.CALL, CallSite(parallel, path, "forward")
            )
            vars(module)[torch_private.CALL] = entry
            vars(module)[torch_private.APPLY] = _Moving(module, torch_private.APPLY)
            generate = inspect.getattr_static(type(module), "generate", None)
            if inspect.isfunction(generate) and not inspect.isgeneratorfunction(generate):
                install_method(module, parallel, path, "generate")
            _recompile(module)


def bypass_wrappers(model: nn.Module) -> None:
    for module in model.modules():
        if _is_wrapper(module):
            _bypass(module)


def install_method(model: nn.Module, parallel: Parallel, name: str, method: str) -> None:
    if method not in vars(model):
        site = CallSite(parallel, f"{name}.{method}", method)
        vars(model)[method] = _NamedMethod(model, method, site)


def uninstall(model: nn.Module) -> None:
    for module in model.modules():
        _strip(vars(module))
        _recompile(module)


def _recompile(module: nn.Module) -> None:
    """`module.compile()` wraps the call as it was at that time."""
    if not _is_wrapper(module) and (backend := torch_private.compile_backend(module)):
        module.compile(**backend.keywords)


def _bypass(wrapper: nn.Module) -> None:
    if torch_private.is_compile_wrapper(wrapper):
        vars(wrapper)[torch_private.CALL] = _CompiledCall(wrapper, torch_private.CALL)
    elif type(wrapper).forward is nn.DataParallel.forward:
        vars(wrapper)["forward"] = _Passthrough(wrapper, "forward")


def _on_new_part(parent: nn.Module, name: str, part: nn.Module | None) -> None:
    if part is None or this_thread.undivided:
        return
    if parallel := parallel_of(parent):
        if parallel_of(part) is None:
            install(part, parallel, f"{vars(parent)[torch_private.CALL].site.name}.{name}")
    elif _is_wrapper(parent) and parallel_of(part):
        _bypass(parent)  # Hugging Face's Trainer wraps every model, unasked.


@functools.cache
def _prepare_torch() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_new_part)
    # On the class, since an entry could not tell which of several clones is being pickled.
    nn.Module.__reduce_ex__ = _reduce_without_entries  # type: ignore[method-assign,assignment]
