"""Recognises `torch.compile`, and reads the arguments that it was given.

Importing Dynamo takes seconds, so nothing here imports it before the user has. Its private names
can therefore not be declared ahead: each function reports a missing one when it first needs it.
"""

import functools
import pickle
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import nn

from abreast.torch_private.modules import COMPILED_CALL
from abreast.torch_private.names import note_missing, optional

_disable_dynamo = optional("torch._disable_dynamo", torch.compiler.disable)


FLEX_MODULE = "torch.nn.attention.flex_attention"
FLEX_HELPERS = ("_ordered_to_dense",)
"""The private functions in that module which use `vmap`, and which `BlockMask` calls."""


def _eval_frame() -> ModuleType | None:
    """Return the module of Dynamo that wraps compiled code, or None if it is not imported."""
    return sys.modules.get("torch._dynamo.eval_frame")


def is_compile_wrapper(module: nn.Module) -> bool:
    """Whether this is what `torch.compile(module)` returns."""
    dynamo = _eval_frame()
    try:
        return dynamo is not None and isinstance(module, dynamo.OptimizedModule)
    except AttributeError as error:
        note_missing(error)
        return False


def compiled_original(module: Any) -> nn.Module | None:
    """Return the module inside a `torch.compile` wrapper, or None for any other module."""
    try:
        return module._orig_mod if is_compile_wrapper(module) else None
    except AttributeError:  # `Module.__getattr__` raises an error that does not hold the name.
        note_missing(AttributeError(name="_orig_mod", obj=module))
        return None


class Backend(NamedTuple):
    """The arguments that the user gave `torch.compile`, in a form that hashes and pickles."""

    function: str | Callable[..., object]
    """The `backend` argument."""
    settings: bytes
    """The other keywords, pickled."""

    @property
    def keywords(self) -> dict[str, Any]:
        """The keywords that make `torch.compile` compile in the same way."""
        return {"backend": self.function, **pickle.loads(self.settings)}

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle_backend, (cloudpickle.dumps(self.function), self.settings)


@functools.lru_cache(maxsize=64)
def _unpickle_backend(function: bytes, settings: bytes) -> Backend:
    """Rebuild a backend once. Dynamo would compile again for each new copy of a user's own."""
    return Backend(pickle.loads(function), settings)


def _backend_of(context: object) -> Backend | None:
    """Find the backend of one of Dynamo's contexts, which each stand for a `torch.compile`."""
    try:
        return _read_backend(context)
    except AttributeError as error:
        note_missing(error)
        return None


def _read_backend(context: Any) -> Backend | None:
    wrapper = context.callback
    while hasattr(wrapper, "_torchdynamo_orig_backend"):
        wrapper = wrapper._torchdynamo_orig_backend
    if isinstance(wrapper, torch._TorchCompileInductorWrapper):
        function = "inductor"
        settings = {"options": wrapper.config}
    elif isinstance(wrapper, torch._TorchCompileWrapper):
        is_named = wrapper.compiler_name in torch.compiler.list_backends(exclude_tags=())
        function = wrapper.compiler_name if is_named else wrapper.compiler_fn
        settings = wrapper.kwargs
    else:
        return Backend(wrapper, pickle.dumps({})) if wrapper else None
    return Backend(function, pickle.dumps({**settings, "dynamic": wrapper.dynamic}))


def compile_backend(module: nn.Module) -> Backend | None:
    """Find the backend of a `torch.compile` wrapper, or of a module after its `.compile()`."""
    if compiled_original(module) is not None:
        return _backend_of(getattr(module, "dynamo_ctx", None))
    wrapper = vars(module).get(COMPILED_CALL)
    if wrapper is None or "self" not in wrapper.__code__.co_freevars:
        return None
    # `.compile()` leaves a closure, which holds Dynamo's context as `self`.
    cell = wrapper.__closure__[wrapper.__code__.co_freevars.index("self")]
    return _backend_of(cell.cell_contents)


def calling_backend() -> Backend | None:
    """Find the backend of the innermost `torch.compile` on this thread's stack."""
    dynamo = _eval_frame()
    if dynamo is None:
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(dynamo):
            return _backend_of(frame.f_locals["self"])
        frame = frame.f_back
    return None


def outside_compiler(function: Callable[..., object]) -> Callable[..., Any]:
    """Apply `torch.compiler.disable`, without importing Dynamo until the first call."""
    return _disable_dynamo(function)


def at_trace_time(function: Callable[[], bool]) -> Callable[[], bool]:
    """Apply `torch.compiler.assume_constant_result`, without importing Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def unbreakable_trace() -> Any:
    """Return an object that identifies Dynamo's running trace, if it has `fullgraph=True`."""
    try:
        tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
        return tracer.output if tracer.one_graph else None
    except AttributeError as error:
        note_missing(error)
        return None


def eagerly() -> AbstractContextManager[object]:
    """Have compiled code run without the compiler inside a block."""
    return torch.compiler.set_stance("force_eager") if _eval_frame() else nullcontext()


def graphs_compiled() -> int:
    """Count how often Dynamo has traced something, including the traces that it gave up."""
    utils = sys.modules.get("torch._dynamo.utils")
    if utils is None:
        return 0
    try:
        return int(utils.counters["stats"]["unique_graphs"] + utils.counters["frames"]["total"])
    except AttributeError as error:
        note_missing(error)
        return 0
