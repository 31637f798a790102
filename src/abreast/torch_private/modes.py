"""The modes and transforms that watch a thread's torch calls."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

_C: Any = torch._C
_BACKWARD_FUNCTIONS = torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad


class TransparentMode(TorchFunctionMode):
    """A function mode of ours that does not keep calls from being split.

    Unlike other modes it stays on in a backward pass, so that a checkpoint recomputes under it what
    it computed under it. Subclasses define `run`.
    """

    def run(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not any(func is each for each in _BACKWARD_FUNCTIONS):
            return self.run(func, args, kwargs or {})
        # Torch takes a mode off while it handles a call, and `func` would come back here if the
        # mode were put on again now. So it is put on where `func` enters the autograd engine.
        autograd: Any = torch.autograd
        enter_engine, thread = autograd._engine_run_backward, threading.get_ident()

        def under_this_mode(*args: Any, **kwargs: Any) -> Any:
            with self if threading.get_ident() == thread else nullcontext():
                return enter_engine(*args, **kwargs)

        autograd._engine_run_backward = under_this_mode
        try:
            return func(*args, **(kwargs or {}))
        finally:
            autograd._engine_run_backward = enter_engine


@contextmanager
def without_transparent_modes() -> Iterator[None]:
    """Take the innermost modes off for a while, as far as they are `TransparentMode`s."""
    lifted = []
    while isinstance(top_mode(), TransparentMode):
        lifted.append(pop_mode())
    try:
        yield
    finally:
        for mode in reversed(lifted):
            push_mode(mode)


def transformed() -> str | None:
    """What is watching or rewriting this thread's torch calls, if anything."""
    if _C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "a function transform"
    if _C._get_tracing_state() is not None or _C._len_torch_dispatch_stack():
        return "a tracer or dispatch mode"
    if _C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return "a checkpoint or saved-tensor hooks"
    if not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        return "a reentrant checkpoint or another autograd.Function"
    if parametrize._cache_enabled:
        return "parametrize.cached()"
    if _C._len_torch_function_stack() and not all(
        isinstance(mode, DeviceContext | TransparentMode) for mode in _function_modes()
    ):
        return "a TorchFunctionMode"
    return None


def _function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def active_modes() -> list[Any]:
    """The torch function modes that would see a call now, outermost first."""
    return _function_modes() if _C._is_torch_function_mode_enabled() else []


def top_mode() -> Any:
    return (
        _C._get_function_stack_at(depth - 1) if (depth := _C._len_torch_function_stack()) else None
    )


pop_mode: Callable[[], Any] = _C._pop_torch_function_stack
push_mode: Callable[[Any], None] = _C._push_on_torch_function_stack
without_modes: Callable[[], AbstractContextManager[Any]] = _C.DisableTorchFunction


def default_device() -> torch.device | None:
    if not _C._len_torch_function_stack():
        return None
    modes = [mode for mode in _function_modes() if isinstance(mode, DeviceContext)]
    return modes[-1].device if modes else None


with_modes: Callable[[], AbstractContextManager[Any]] = _C._EnableTorchFunction


def in_profile(name: str) -> AbstractContextManager[Any]:
    """`record_function`, which takes its time even when no profiler listens."""
    return (
        torch.profiler.record_function(name) if _C._autograd._profiler_enabled() else nullcontext()
    )
