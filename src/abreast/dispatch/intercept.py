"""Catches a module's calls without touching its class, its state or its copies.

Each module gets a few *interceptors*: callables in its own `__dict__`, which hide the methods of
its class. Copies and pickles leave them out, and so are plain models. A *clone* is a module that
was given a copy of that dict. It does have the interceptors, and they pass its calls on to its own
methods (see `abreast.clones`).

Dynamo traces the `__call__` methods here, and some of them look at their callers' frames. So take
care when you change their control flow or the depth of their calls.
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
from abreast.dispatch.call_site import Args, CallSite, Kwargs
from abreast.dispatch.parallel import Parallel, parallel_of
from abreast.errors import warn
from abreast.optim import router
from abreast.regions.compiled import CompiledRegionState
from abreast.runtime.turns import await_turn, exclusive, this_thread
from abreast.torch_private import Backend, Ours, calls_only_forward


class _Interceptor(Ours):
    """Hides one method of one module."""

    def __init__(self, module: nn.Module, name: str) -> None:
        # A strong reference would be a cycle, and a dropped model would keep its memory until the
        # next garbage collection. The module is alive whenever it is being called.
        self._module: Callable[[], Any] = weakref.ref(module)
        self._name = name

    def __reduce__(self) -> tuple[object, ...]:
        # For a class that copies its `__dict__` by hand: the copy gets its own plain method.
        return getattr, (self._module(), self._name)

    def belongs_to(self, module: nn.Module) -> bool:
        return self._module() is module

    def _plain(self) -> Callable[..., object]:
        """Return the hidden method, bound to the module."""
        module = self._module()
        return getattr(type(module), self._name).__get__(module)

    def _method_of_a_clone(self) -> Callable[..., object] | None:
        """Return the clone's own method, if this interceptor was looked up on a clone.

        Call this directly from `__call__`, since it inspects the frame above that.
        """
        clone = clone_in_use(sys._getframe(2), self._name, self, self._module())
        return None if clone is None else getattr(type(clone), self._name).__get__(clone)


def _strip(attributes: dict[str, object]) -> None:
    """Remove all interceptors from a module's `__dict__`."""
    for name in [name for name, value in attributes.items() if isinstance(value, _Interceptor)]:
        del attributes[name]


def _reduce_without_interceptors(module: nn.Module, protocol: int) -> object:
    """Describe a module to `pickle` and `copy` as usual, but without its interceptors."""
    is_intercepted = torch_private.CALL in vars(module)
    # Wait for another thread's split call, which puts temporary entries into the `__dict__`.
    with exclusive() if is_intercepted and await_turn() else contextlib.nullcontext():
        recipe = super(nn.Module, module).__reduce_ex__(protocol)
    if isinstance(recipe, str) or len(recipe) < 3:
        return recipe
    state = recipe[2]
    has_slots = type(state) is tuple and len(state) == 2
    attributes = state[0] if has_slots else state
    if type(attributes) is not dict:
        return recipe
    attributes = dict(attributes)
    _strip(attributes)
    state = (attributes, state[1]) if has_slots else attributes
    return *recipe[:2], state, *recipe[3:]


class _MoveInterceptor(_Interceptor):
    """Intercepts `_apply`, so that `to`, `cpu` and `half` can free the weights' old memory."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        if method := self._method_of_a_clone():
            return method(*args, **kwargs)
        if (parallel := parallel_of(self._module())) and not this_thread.splitting_is_off:
            parallel.drop_weight_references()
        return self._plain()(*args, **kwargs)


class _NoSync(_Interceptor):
    """Gives a model the `no_sync` that scripts written for DDP call."""

    def __call__(self) -> contextlib.AbstractContextManager[None]:
        return router.no_sync()

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial, (contextlib.nullcontext,)


class _Passthrough(_Interceptor):
    """Replaces the forward of torch's DataParallel, if the model inside is parallelized already."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        if method := self._method_of_a_clone():
            return method(*args, **kwargs)
        wrapper = self._module()
        forward = wrapper.module if parallel_of(wrapper.module) else self._plain()
        return forward(*args, **kwargs)


class _MethodInterceptor(_Interceptor):
    """Intercepts a method whose calls are split, and hands them to its `CallSite`."""

    def __init__(self, module: nn.Module, name: str, site: CallSite) -> None:
        super().__init__(module, name)
        self.site = site

    @property
    def __wrapped__(self) -> Callable[..., object]:
        """The hidden method, whose signature `inspect.signature` then reports."""
        return self._plain()

    def _function(self) -> Callable[..., object]:
        """Return the hidden method unbound, for Dynamo to trace."""
        return getattr(type(self._module()), self._name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():
            if CompiledRegionState.inside_replica or _exporting() or _in_one_graph():
                return self._function()(self._module(), *args, **kwargs)
            return _from_compiled(self, args, kwargs)
        if this_thread.splitting_is_off or self.site.parallel.released:
            return self._plain()(*args, **kwargs)
        return self.dispatch(args, kwargs, None)

    def dispatch(self, args: Args, kwargs: Kwargs, backend: Backend | None) -> object:
        """Hand a call to the call site."""
        return self.site.call(self._module(), self._plain(), args, kwargs, backend)


class _NamedMethod(_MethodInterceptor):
    """Intercepts `generate`, or a method that is named in `parallelize(methods=...)`.

    A script may keep `model.encode` and drop the model, as with any bound method. So this
    interceptor has a bound method's attributes, and keeps its module alive.
    """

    def __init__(self, module: nn.Module, name: str, site: CallSite) -> None:
        super().__init__(module, name, site)
        self.__self__, self.__name__, self.__func__ = module, name, getattr(type(module), name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        if not is_dynamo_compiling() and (method := self._method_of_a_clone()):
            return method(*args, **kwargs)
        return _MethodInterceptor.__call__(self, *args, **kwargs)


@torch_private.at_trace_time
def _exporting() -> bool:
    """Whether the trace in progress is for `torch.export`."""
    # Dynamo must not trace this call: in torch 2.11 it would always come out as true.
    return torch.compiler.is_exporting()


@torch_private.at_trace_time
def _in_one_graph() -> bool:
    """Whether the trace in progress allows no graph break. If so, warn once for that trace."""
    trace = torch_private.unbreakable_trace()
    if trace is not None and not hasattr(trace, "abreast_warned"):
        trace.abreast_warned = True
        warn(
            "fullgraph=True leaves no way out of the compiled code, so the model runs on one "
            "device there. Drop fullgraph, or write model = torch.compile(model, fullgraph=True)."
        )
    return trace is not None


@torch_private.outside_compiler
def _from_compiled(interceptor: _MethodInterceptor, args: Args, kwargs: Kwargs) -> object:
    """Leave the compiled code by a graph break, and dispatch the call.

    The replicas are compiled instead, each with the backend that the user has chosen.
    """
    if this_thread.splitting_is_off or interceptor.site.parallel.released:
        return interceptor._plain()(*args, **kwargs)
    return interceptor.dispatch(args, kwargs, torch_private.calling_backend())


class _ModuleCallInterceptor(_MethodInterceptor):
    """Intercepts `module(...)`.

    Only the forward is split. The module's hooks run around it, so they see the whole batch, once.
    """

    def __init__(self, module: nn.Module, name: str, site: CallSite) -> None:
        super().__init__(module, name, site)
        # Keep the class's `_call_impl`: torch 2.11's Dynamo cannot look that up on the class while
        # `plain_calls` has its descriptor there.
        self._of_class: Callable[..., object] = getattr(type(module), name)

    def _function(self) -> Callable[..., object]:
        return self._of_class

    def __call__(self, *args: object, **kwargs: object) -> object:
        # Every submodule of a model passes here in every step, so a module without hooks gets a
        # shortcut. `called` is the `self` of torch's `Module.__call__`, which may be a clone.
        if not is_dynamo_compiling():
            module = self._module()
            called = sys._getframe(1).f_locals.get("self")
            if called is not module and (method := self._method_of_a_clone()):
                return method(*args, **kwargs)
            if calls_only_forward(module):
                if this_thread.splitting_is_off:
                    return module.forward(*args, **kwargs)
                if not (self.site.parallel.released or torch.compiler.is_compiling()):
                    return self.site.call(module, module.forward, args, kwargs, None)
        return _MethodInterceptor.__call__(self, *args, **kwargs)

    def dispatch(self, args: Args, kwargs: Kwargs, backend: Backend | None) -> object:
        module = self._module()
        if calls_only_forward(module):
            return self.site.call(module, module.forward, args, kwargs, backend)
        between = _BetweenHooks(module, self.site, backend)
        try:
            return self._plain()(*args, **kwargs)
        finally:
            between.remove()


class _CompiledCall(_Interceptor):
    """Intercepts a `torch.compile` wrapper, and hands its calls and its backend to the model."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        wrapper = self._module()
        if not (torch.compiler.is_compiling() or this_thread.splitting_is_off):
            model = torch_private.compiled_original(wrapper)
            if model is not None and parallel_of(model) and not torch_private.has_hooks(wrapper):
                backend = torch_private.compile_backend(wrapper)
                return vars(model)[torch_private.CALL].dispatch(args, kwargs, backend)
        return getattr(type(wrapper), self._name)(wrapper, *args, **kwargs)


class _BetweenHooks(_Interceptor):
    """Replaces a module's `forward` for one call, so that the split happens between its hooks."""

    def __init__(self, module: nn.Module, site: CallSite, backend: Backend | None) -> None:
        super().__init__(module, "forward")
        self._site, self._backend = site, backend
        own = vars(module).get("forward")
        if isinstance(own, _BetweenHooks):
            own = own.covered
        self.covered: Callable[..., object] | None = own
        vars(module)["forward"] = self

    def remove(self) -> None:
        """Give the module its own `forward` back."""
        attributes = vars(self._module())
        if attributes.get("forward") is self:
            del attributes["forward"]
            if self.covered is not None:
                attributes["forward"] = self.covered

    def __call__(self, *args: object, **kwargs: object) -> object:
        self.remove()
        whole = self.covered or self._plain()
        if this_thread.splitting_is_off:
            return whole(*args, **kwargs)
        return self._site.call(self._module(), whole, args, kwargs, self._backend)


def _is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, nn.DataParallel) or torch_private.is_compile_wrapper(module)


def install(model: nn.Module, parallel: Parallel, name: str) -> None:
    """Intercept the calls of a module and of all its submodules."""
    _prepare_torch()
    # A parametrization computes a weight, so it has no batch to split.
    computing_weights: set[nn.Module] = set()
    for path, module in model.named_modules(prefix=name):
        if isinstance(module, ParametrizationList):
            computing_weights.update(module.modules())
        if module in computing_weights or _is_wrapper(module) or isinstance(module, ScriptModule):
            continue
        if parallel_of(module) is not parallel:
            _strip(vars(module))
            interceptor = _ModuleCallInterceptor(
                module, torch_private.CALL, CallSite(parallel, path, "forward")
            )
            vars(module)[torch_private.CALL] = interceptor
            vars(module)[torch_private.APPLY] = _MoveInterceptor(module, torch_private.APPLY)
            generate = inspect.getattr_static(type(module), "generate", None)
            if inspect.isfunction(generate) and not inspect.isgeneratorfunction(generate):
                install_method(module, parallel, path, "generate")
            _recompile(module)


def bypass_wrappers(model: nn.Module) -> None:
    """Have calls go straight through any `torch.compile` or DataParallel wrapper in a model."""
    for module in model.modules():
        if _is_wrapper(module):
            _bypass(module)


def install_method(model: nn.Module, parallel: Parallel, name: str, method: str) -> None:
    """Intercept a method other than `forward`, unless the instance already overrides it."""
    if method not in vars(model):
        site = CallSite(parallel, f"{name}.{method}", method)
        vars(model)[method] = _NamedMethod(model, method, site)


def install_no_sync(model: nn.Module) -> None:
    """Give a model a `no_sync` method, unless it has something of that name."""
    _prepare_torch()
    if not hasattr(model, "no_sync"):
        vars(model)["no_sync"] = _NoSync(model, "no_sync")


def uninstall(model: nn.Module) -> None:
    """Remove the interceptors from a module and from all its submodules."""
    for module in model.modules():
        _strip(vars(module))
        _recompile(module)


def _recompile(module: nn.Module) -> None:
    """Repeat `module.compile()`, which has captured the module's call as it was at that time."""
    if not _is_wrapper(module) and (backend := torch_private.compile_backend(module)):
        module.compile(**backend.keywords)


def _bypass(wrapper: nn.Module) -> None:
    if torch_private.is_compile_wrapper(wrapper):
        vars(wrapper)[torch_private.CALL] = _CompiledCall(wrapper, torch_private.CALL)
    elif type(wrapper).forward is nn.DataParallel.forward:
        vars(wrapper)["forward"] = _Passthrough(wrapper, "forward")


def _on_new_submodule(parent: nn.Module, name: str, submodule: nn.Module | None) -> None:
    """Intercept a submodule that is added to a parallelized model, or bypass a new wrapper."""
    if submodule is None or this_thread.splitting_is_off:
        return
    if parallel := parallel_of(parent):
        if parallel_of(submodule) is None:
            install(submodule, parallel, f"{vars(parent)[torch_private.CALL].site.name}.{name}")
    elif _is_wrapper(parent) and parallel_of(submodule):
        _bypass(parent)  # Hugging Face's Trainer wraps every model, unasked.


@functools.cache
def _prepare_torch() -> None:
    """Install the two process-wide hooks: for new submodules, and for pickling."""
    nn.modules.module.register_module_module_registration_hook(_on_new_submodule)
    # This is set on the class, since an interceptor could not tell which clone is being pickled.
    nn.Module.__reduce_ex__ = _reduce_without_interceptors  # type: ignore[method-assign,assignment]
