"""`torch.compile`. Importing Dynamo takes seconds, so it is only touched once the user has."""

import functools
import pickle
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

import cloudpickle
import torch
import torch.utils.checkpoint
from torch import nn

from abreast.torch_private.modules import COMPILED_CALL


def _eval_frame() -> Any:
    return sys.modules.get("torch._dynamo.eval_frame")


def is_compile_wrapper(module: nn.Module) -> bool:
    """Whether this is what `torch.compile(module)` returns."""
    return bool(dynamo := _eval_frame()) and isinstance(module, dynamo.OptimizedModule)


def compiled_original(module: Any) -> nn.Module | None:
    return module._orig_mod if is_compile_wrapper(module) else None


class Backend(NamedTuple):
    """The arguments that the user gave `torch.compile`, in a form that hashes and travels."""

    function: Any
    settings: bytes

    @property
    def keywords(self) -> dict[str, Any]:
        return {"backend": self.function, **pickle.loads(self.settings)}

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (cloudpickle.dumps(self.function), self.settings)


@functools.lru_cache(maxsize=64)
def _arrived(function: bytes, settings: bytes) -> Backend:
    """A new copy of a user's own backend in each call would compile everything again."""
    return Backend(pickle.loads(function), settings)


def _backend_of(context: Any) -> Backend | None:
    wrapper = context.callback
    while hasattr(wrapper, "_torchdynamo_orig_backend"):
        wrapper = wrapper._torchdynamo_orig_backend
    if isinstance(wrapper, torch._TorchCompileInductorWrapper):
        function, settings = "inductor", {"options": wrapper.config}
    elif isinstance(wrapper, torch._TorchCompileWrapper):
        is_named = wrapper.compiler_name in torch.compiler.list_backends(exclude_tags=())
        function, settings = (
            wrapper.compiler_name if is_named else wrapper.compiler_fn,
            wrapper.kwargs,
        )
    else:
        return Backend(wrapper, pickle.dumps({})) if wrapper else None
    return Backend(function, pickle.dumps({**settings, "dynamic": wrapper.dynamic}))


def compile_backend(module: nn.Module) -> Backend | None:
    """The backend, if this module is a `torch.compile` wrapper or had `.compile()` called."""
    if compiled_original(module) is not None:
        return _backend_of(module.dynamo_ctx)
    wrapper = vars(module).get(COMPILED_CALL)
    if wrapper is None or "self" not in wrapper.__code__.co_freevars:
        return None
    return _backend_of(
        wrapper.__closure__[wrapper.__code__.co_freevars.index("self")].cell_contents
    )


def calling_backend() -> Backend | None:
    """The backend of the innermost `torch.compile` on this thread's stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(_eval_frame()):
            return _backend_of(frame.f_locals["self"])
        frame = frame.f_back
    return None


def outside_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without importing Dynamo until the first call."""
    return torch._disable_dynamo(function)


def at_trace_time(function: Callable[[], bool]) -> Callable[[], bool]:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def unbreakable_trace() -> Any:
    """While Dynamo traces with `fullgraph=True`: an object that stands for that trace."""
    tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    return tracer.output if tracer.one_graph else None


DYNAMO_TAG = "___needs_generation_tag_patch"
"""The attribute that `nn.Module` gets when a process first calls compiled code."""


def eagerly() -> AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager") if _eval_frame() else nullcontext()


def graphs_compiled() -> int:
    """Grows whenever Dynamo traces something, also when it gives up on it."""
    utils = sys.modules.get("torch._dynamo.utils")
    if utils is None:
        return 0
    return int(utils.counters["stats"]["unique_graphs"] + utils.counters["frames"]["total"])
