"""The modes and transforms that watch a thread's torch calls."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from abreast.torch_private.names import optional, required, required_attributes
from abreast.torch_private.parametrizations import knows_parametrization_cache

Switch = Callable[[], AbstractContextManager[object]]

required_attributes("torch.autograd", "_engine_run_backward", "forward_ad._current_level")

_DeviceContext = required("torch.utils._device.DeviceContext")
_in_function_transform = required("torch._C._are_functorch_transforms_active")
_jit_trace = required("torch._C._get_tracing_state")
_dispatch_mode_count = required("torch._C._len_torch_dispatch_stack")
_saved_tensor_hooks = required("torch._C._autograd._top_saved_tensors_default_hooks")
_is_forward_grad_enabled = required("torch._C._is_fwd_grad_enabled")
_function_mode_count = required("torch._C._len_torch_function_stack")
_function_mode_at = required("torch._C._get_function_stack_at")
_function_modes = required("torch.overrides._get_current_function_mode_stack")
_are_function_modes_on = required("torch._C._is_torch_function_mode_enabled")
_TorchDispatchMode: Any = optional("torch.utils._python_dispatch.TorchDispatchMode", None)
_is_profiling = optional("torch._C._autograd._profiler_enabled", lambda: False)

pop_mode: Callable[[], TorchFunctionMode] = required("torch._C._pop_torch_function_stack")
"""Take the innermost function mode off this thread's stack, and return it."""
push_mode: Callable[[TorchFunctionMode], None] = required("torch._C._push_on_torch_function_stack")
"""Put a function mode on this thread's stack."""
without_modes: Switch = required("torch._C.DisableTorchFunction")
"""Switch off all function modes, and the `__torch_function__` of subclasses, inside a block."""
without_subclasses: Switch = required("torch._C.DisableTorchFunctionSubclass")
"""Switch off only the `__torch_function__` of subclasses inside a block."""
with_modes: Switch = required("torch._C._EnableTorchFunction")
"""Undo `without_modes` inside a block."""

_BACKWARD_FUNCTIONS = torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad


class TransparentMode(TorchFunctionMode):
    """A function mode of ours that does not keep calls from being split.

    Unlike other modes it stays on in a backward pass, so that a checkpoint recomputes under it what
    it computed under it. Subclasses define `run`.
    """

    def run(
        self, func: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        """Handle one torch call, other than a call that starts a backward pass."""
        raise NotImplementedError

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if not any(func is each for each in _BACKWARD_FUNCTIONS):
            return self.run(func, args, kwargs or {})
        # Torch takes a mode off while it handles a call, and `func` would come back here if the
        # mode were put on again now. So the mode is put on where `func` enters autograd's engine.
        autograd: Any = torch.autograd
        enter_engine = autograd._engine_run_backward
        thread = threading.get_ident()

        def under_this_mode(*args: object, **kwargs: object) -> object:
            with self if threading.get_ident() == thread else nullcontext():
                return enter_engine(*args, **kwargs)

        autograd._engine_run_backward = under_this_mode
        try:
            return func(*args, **(kwargs or {}))
        finally:
            autograd._engine_run_backward = enter_engine


@contextmanager
def without_transparent_modes() -> Iterator[None]:
    """Take the `TransparentMode`s at the top of this thread's stack off inside a block."""
    lifted = []
    while isinstance(top_mode(), TransparentMode):
        lifted.append(pop_mode())
    try:
        yield
    finally:
        for mode in reversed(lifted):
            push_mode(mode)


OperatorHandler = Callable[[Any, Sequence[object], dict[str, object]], object]
"""Is called in place of an operator, with that operator and its arguments."""


def intercepting_operators(handle: OperatorHandler) -> AbstractContextManager[object]:
    """Send all operators that this thread runs in a block through a function."""
    return _intercepting_mode()(handle)


@functools.cache
def _intercepting_mode() -> Callable[[OperatorHandler], AbstractContextManager[object]]:
    if _TorchDispatchMode is None:
        return lambda _: nullcontext()

    class InterceptingMode(_TorchDispatchMode):
        def __init__(self, handle: OperatorHandler) -> None:
            super().__init__()
            self.handle = handle

        def __torch_dispatch__(
            self,
            func: object,
            types: object,
            args: Sequence[object] = (),
            kwargs: dict[str, object] | None = None,
        ) -> object:
            return self.handle(func, args, kwargs or {})

    return InterceptingMode


def transformed() -> str | None:
    """Describe what is watching or rewriting this thread's torch calls, if anything is."""
    try:
        if _in_function_transform() or forward_ad._current_level >= 0:
            return "a function transform"
        if _jit_trace() is not None or _dispatch_mode_count():
            return "a tracer or dispatch mode"
        if _saved_tensor_hooks(True) is not None:
            return "a checkpoint or saved-tensor hooks"
        # Torch switches forward-mode gradients off while a Function's forward runs.
        if not _is_forward_grad_enabled() and not torch.is_inference_mode_enabled():
            return "a reentrant checkpoint or another autograd.Function"
        if parametrize._cache_enabled and not knows_parametrization_cache():
            return "parametrize.cached()"
        for mode in _function_modes():
            if not isinstance(mode, _DeviceContext | TransparentMode):
                return "a TorchFunctionMode"
    except AttributeError:  # Torch lacks a name. The call goes on to the probes, which refuse it.
        pass
    return None


def active_modes() -> list[TorchFunctionMode]:
    """List the torch function modes that would see a call now, outermost first."""
    return _function_modes() if _are_function_modes_on() else []


def top_mode() -> TorchFunctionMode | None:
    """Return the innermost function mode on this thread's stack, if there is one."""
    depth = _function_mode_count()
    return _function_mode_at(depth - 1) if depth else None


def default_device() -> torch.device | None:
    """Return the device from `with torch.device(...)` or `set_default_device`, if one is set."""
    if not _function_mode_count():
        return None
    modes = [mode for mode in _function_modes() if isinstance(mode, _DeviceContext)]
    return modes[-1].device if modes else None


def in_profile(name: str) -> AbstractContextManager[object]:
    """Label a block for a running profiler. `record_function` is slow even without one."""
    return torch.profiler.record_function(name) if _is_profiling() else nullcontext()
