"""Every use of a private torch name, so that a new torch release is checked in one place."""

import datetime
import functools
import inspect
import pickle
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from operator import attrgetter
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.autograd import forward_ad
from torch.autograd.graph import GradientEdge, Node
from torch.distributions import Distribution
from torch.nn.utils import parametrize
from torch.utils import _pytree
from torch.utils._device import DeviceContext

_C: Any = torch._C

# Modules

CALL = "_call_impl"
"""`Module.__call__` and Dynamo both look this up on the instance, so no class has to change."""
COMPILED_CALL = "_compiled_call_impl"
APPLY = "_apply"
REPLICATE = "_replicate_for_data_parallel"
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
REGISTRIES = ("_parameters", "_buffers", "_modules")
BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", *CALL_HOOKS, *REGISTRIES}
"""Attributes of every module that no forward pass reads."""


class Ours:
    """The base of what abreast keeps in a module's `__dict__`. It is not part of the model."""


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def has_global_hooks() -> bool:
    hooks = nn.modules.module
    return bool(
        hooks._global_forward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_backward_pre_hooks
        or hooks._global_backward_hooks
    )


# Tensors


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


raw_version: Callable[[Tensor], int] = attrgetter("_version")


def own_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """A tensor's attributes without the marks that Dynamo leaves on it."""
    return {name: value for name, value in attributes.items() if not name.startswith("_dynamo")}


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def alias(tensor: Tensor) -> Tensor:
    """A new leaf that needs a gradient and shares the memory and version counter of `tensor`."""
    if not isinstance(tensor, nn.Parameter):
        return tensor.detach().requires_grad_()
    leaf = Tensor._make_subclass(nn.Parameter, tensor, True)
    vars(leaf).update(vars(tensor))
    return leaf


def leaf_of(kind: type[Tensor], values: Tensor, requires_grad: bool) -> Any:
    """A new leaf of this class, with the memory and version counter of `values`."""
    return Tensor._make_subclass(kind, values, requires_grad)


def only_labels(kind: Any) -> bool:
    """Whether a class of tensors leaves all arithmetic to torch, as those of image libraries do."""
    if kind is Tensor or kind.__torch_function__ is _C._disabled_torch_function_impl:
        return kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    return bool(kind.__torch_function__.__module__.startswith(("torch._tensor", "torchvision.")))


def is_plain(tensor: Tensor) -> bool:
    """Whether torch's own kernels run on this tensor's own memory."""
    kind: Any = type(tensor)
    ordinary = only_labels(kind)
    wrapper = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    # A device written in Python can only hold its data in a wrapper class.
    in_python = tensor.device.type == _C._get_privateuse1_backend_name()
    exotic = tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_mkldnn
    return (in_python or (ordinary and not wrapper)) and not exotic


def storage_key(tensor: Tensor) -> int:
    """Equal for tensors that share a storage, for as long as it lives."""
    return _C._storage_id(tensor) if _C._has_storage(tensor) else id(tensor)


def swap_memory(storage: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    """Exchange the memory of two storages, so that all views of the first follow."""
    storage._swap_data_ptr_(other)  # type: ignore[attr-defined]


CAN_SWAP_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
NO_TORCH_FUNCTION = _C._disabled_torch_function_impl


def tensor_without_data(
    kind: type[Any], shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Any:
    """Its class answers for its device. Over any other device than meta, `y.data = x` would accept
    it and later read a null pointer."""
    autocast = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU).add(_C.DispatchKey.AutocastCUDA)
    tensor = Tensor._make_wrapper_subclass(
        kind,
        shape,
        strides,
        dtype=dtype,
        device=torch.device("meta"),
        dispatch_device=True,
        _extra_dispatch_keys=autocast,
    )
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def set_geometry(tensor: Tensor, like: Tensor) -> None:
    """Give a `tensor_without_data` another tensor's shape and strides."""
    with _C._DisableTorchDispatch():
        tensor.as_strided_(like.shape, like.stride(), 0)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values, without the sort that coalescing costs."""
    return tensor._indices(), tensor._values()


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def add_all(targets: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
    torch._foreach_add_(list(targets), list(terms))


def storage_users(tensor: Tensor) -> int:
    """Grows with each other tensor that shares this one's storage."""
    return int(_C._storage_Use_Count(tensor.untyped_storage()._cdata))


def pytree_node(kind: type) -> Any:
    """The `flatten_fn` and `unflatten_fn` that torch's pytree knows for a class, or None."""
    return _pytree.SUPPORTED_NODES.get(kind)


map_tensors: Callable[[Callable[[Any], Any], Any], Any] = _pytree.tree_map

# Operators

NATIVE_NAMESPACES = (_C._nn, _C._VariableFunctions)
GROUPED_MM = "_grouped_mm"
TRUTH_TESTS = ("_is_any_true", "_is_all_true")
"""Distributions validate their arguments with these."""


def is_custom_op(func: object) -> bool:
    """Whether this is an operator that an extension or `torch.library` has registered."""
    packet = getattr(func, "overloadpacket", func)
    return isinstance(packet, torch._ops.OpOverloadPacket) and not (
        packet._qualified_op_name.startswith(("aten::", "prims::"))
    )


def written_by_schema(func: object, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """For a function of `torch.ops`: the arguments that its schema says it writes to."""
    if isinstance(func, torch._ops.OpOverload):
        schemas = [func._schema]
    elif isinstance(func, torch._ops.OpOverloadPacket):
        schemas = [*func._schemas.values()]
    else:
        return []
    return [
        args[at] if at < len(args) and not argument.kwarg_only else kwargs.get(argument.name)
        for schema in schemas
        for at, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


# Autograd

next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
"""The number that this thread's next autograd node gets."""


def node_number(node: Node) -> int:
    return node._sequence_nr()


def renumber(node: Node, number: int) -> None:
    node._set_sequence_nr(number)  # type: ignore[attr-defined]


def predates(tensor: Tensor, first_node: int) -> bool:
    """Whether a tensor is a leaf, or has a history that this thread made before that node."""
    node = tensor.grad_fn
    return node is None or not first_node <= node_number(node) <= next_node_number()


def run_backward(
    roots: Sequence[GradientEdge | Tensor],
    gradients: Sequence[Tensor],
    leaves: Sequence[Tensor | GradientEdge] | None,
    *,
    retain_graph: bool,
    create_graph: bool = False,
) -> Sequence[Tensor | None]:
    """`autograd.grad`, or `backward` without `leaves`, on this thread and under the active modes.

    The public functions hand themselves to a `TorchFunctionMode`, which is then switched off for
    the whole pass, checkpoint recomputation included.
    """
    engine: Any = torch.autograd.Variable._execution_engine
    with torch.autograd.set_multithreading_enabled(False):
        found = engine.run_backward(
            tuple(roots),
            tuple(gradients),
            retain_graph,
            create_graph,
            tuple(leaves or ()),
            allow_unreachable=True,
            accumulate_grad=leaves is None,
        )
    return found or ()


def without_saved_tensor_hooks() -> AbstractContextManager[Any]:
    """For work of our own inside a checkpoint, which counts the tensors that are saved."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def backward_keeps_graph() -> bool:
    return bool(_C._autograd._get_current_graph_task_keep_graph())


def backward_reaches_every_leaf() -> bool:
    """True under a plain `backward()`, false under `autograd.grad` and `backward(inputs=)`."""
    return bool(torch.autograd._is_checkpoint_valid())


def backward_needs(node: Node | None) -> bool:
    try:
        return node is not None and bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # Raised for exactly the leaves that `autograd.grad` was asked about.
        return True


def is_batched(tensor: Tensor) -> bool:
    """Whether `vmap` or `is_grads_batched=True` has hidden a dimension of this tensor."""
    return bool(
        _C._functorch.is_batchedtensor(tensor) or _C._functorch.is_legacy_batchedtensor(tensor)
    )


def one_by_one(
    function: Callable[[list[Tensor]], Sequence[Tensor | None]], tensors: list[Tensor]
) -> list[Tensor | None]:
    """Call a function on each slice of batched tensors, as if the innermost `vmap` were a loop."""
    with ExitStack() as stack:
        if any(map(_C._functorch.is_batchedtensor, tensors)):
            level = max(map(_C._functorch.maybe_get_level, tensors))
            add, remove = _C._functorch._add_batch_dim, _C._functorch._remove_batch_dim
            stack.enter_context(temporarily_pop_interpreter_stack())
        else:
            add, remove = torch._add_batch_dim, torch._remove_batch_dim
            # The depth is counted per thread, and a GPU's backward has a thread of its own.
            batched = next(filter(is_batched, tensors))
            level = next(at for at in range(1, 64) if not is_batched(remove(batched, at, 1, 0)))
            mode = _C.DispatchKeySet(_C._parse_dispatch_key("VmapMode"))
            stack.enter_context(_C._ExcludeDispatchKeyGuard(mode))
        size = max(len(remove(tensor, level, 1, 0)) for tensor in tensors)
        slices = zip(*(remove(tensor, level, size, 0) for tensor in tensors), strict=True)
        results: Any = zip(*(function(list(each)) for each in slices), strict=True)
        stacked = [None if parts[0] is None else torch.stack(parts) for parts in results]
    return [None if result is None else add(result, 0, level) for result in stacked]


def quick_apply(function: Any) -> Callable[..., Any]:
    """A Function's `apply`, without the Python in front of it that only `torch.func` needs."""
    return vars(_C._FunctionBase)["apply"].__get__(None, function)


def set_backward(ctx: Any, backward: Callable[..., Any]) -> None:
    """Have this one node of a hand-written Function call another backward."""
    cls = ctx._forward_cls
    ctx._forward_cls = SimpleNamespace(
        __name__=cls.__name__, backward=backward, vjp=torch.autograd.Function.vjp, jvp=cls.jvp
    )


def hook_table(tensor: Tensor) -> dict[int, Callable[..., Any]]:
    """The table that `register_hook` will add to. It outlives the tensor, as its hooks do."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = OrderedDict()
        if tensor.grad_fn is not None:
            tensor.grad_fn._register_hook_dict(tensor)
    return tensor._backward_hooks


def tensor_hooks(tensor: Tensor) -> dict[int, Callable[..., Any]] | None:
    return tensor._backward_hooks


current_backward: Callable[[], int] = _C._current_graph_task_id


def after_this_backward(callback: Callable[[], object]) -> None:
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def backward_inputs() -> list[Tensor | GradientEdge] | None:
    """The `inputs` of the backward passes that any thread is in, or None if they are not found."""
    found = None
    for top in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(top):
            if frame.f_code is torch.autograd.graph._engine_run_backward.__code__:
                found = [*(found or ()), *frame.f_locals["args"][3]]
    return found


CHECKPOINT_FRAME = torch.utils.checkpoint._CheckpointFrame
"""Its constructor takes the function that a non-reentrant checkpoint recomputes with."""
DEFAULT_SETUP_CONTEXT = torch.autograd.function._SingleLevelFunction.setup_context


def checkpoint_makers() -> list[Any]:
    """The functions of torch that make a `CHECKPOINT_FRAME`."""
    found = filter(inspect.isfunction, vars(torch.utils.checkpoint).values())
    return [each for each in found if CHECKPOINT_FRAME.__name__ in each.__code__.co_names]


def checkpoint_arguments(frame: FrameType) -> Sequence[Any]:
    """The checkpoint's positional arguments, given the frame that makes its `CHECKPOINT_FRAME`."""
    return frame.f_locals["args"]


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
        isinstance(mode, DeviceContext) for mode in _function_modes()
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
    modes = [mode for mode in _function_modes() if isinstance(mode, DeviceContext)]
    return modes[-1].device if modes else None


with_modes: Callable[[], AbstractContextManager[Any]] = _C._EnableTorchFunction


def in_profile(name: str) -> AbstractContextManager[Any]:
    """`record_function`, which takes its time even when no profiler listens."""
    return (
        torch.profiler.record_function(name) if _C._autograd._profiler_enabled() else nullcontext()
    )


# Backend flags


def _flag(name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")


def _precision(backend: str, op: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return (
        lambda: _C._get_fp32_precision_getter(backend, op),
        lambda value: _C._set_fp32_precision_setter(backend, op, value),
    )


def _attention(name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return getattr(_C, f"_get_{name}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{name}")


def _reduction(dtype: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    read, write = _flag(f"cublas_allow_{dtype}_reduced_precision_reduction")
    return read, lambda value: write(*value)


def _set_matmul_precision(value: str | None) -> None:
    torch.set_float32_matmul_precision(value or "highest")


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # Torch refuses to answer once the per-backend flags are in use.
        return None


def _cudnn_allow_tf32() -> bool | None:
    try:
        return bool(_C._get_cudnn_allow_tf32())
    except RuntimeError:  # Torch refuses to answer while it disagrees with the per-op flags.
        return None


def _set_cudnn_allow_tf32(value: bool | None) -> None:
    if value is not None:
        _C._set_cudnn_allow_tf32(value)


BACKEND_FLAGS = (
    *map(_flag, ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")),
    *map(_flag, ("mkldnn_enabled", "mkldnn_deterministic")),
    *map(_attention, ("flash", "mem_efficient", "math", "cudnn")),
    *map(_reduction, ("fp16", "bf16")),
    _flag("cublas_allow_fp16_accumulation"),
    # These two overwrite the per-op precisions, so they come before those.
    (_matmul_precision, _set_matmul_precision),
    (_cudnn_allow_tf32, _set_cudnn_allow_tf32),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    (lambda: Distribution._validate_args, Distribution.set_default_validate_args),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    *(_precision(kind, op) for kind in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")),
    (
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda value: _C._set_deterministic_algorithms(value[0], warn_only=value[1]),
    ),
)
"""A getter and a setter for each flag that changes which kernels run."""


def rounds_float32(device: torch.device, ops: Sequence[str] = ("matmul", "conv", "rnn")) -> bool:
    """Whether these kinds of op may compute float32 with fewer bits on this device.

    Name only the kinds that ran: by default cuDNN uses TF32, but matrix products do not.
    """
    backend, kinds = "mkldnn", set(ops)
    if device.type == "cuda":
        if torch.cuda.get_device_capability(device) < (8, 0):  # TF32 came with Ampere.
            return False
        backend = "cuda"
        if kinds & {"conv", "rnn"}:  # Without cuDNN they are matrix products.
            kinds = kinds | {"matmul"} if _C._get_cudnn_enabled() else {"matmul"}
    return any(_C._get_fp32_precision_getter(backend, op) in ("tf32", "bf16") for op in kinds)


# torch.compile. Importing Dynamo takes seconds, so it is only touched once the user has.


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


def called_modules(frame: FrameType | None) -> Iterator[nn.Module]:
    """The modules whose calls are on the stack, innermost first."""
    while frame is not None:
        if frame.f_code is nn.Module._wrapped_call_impl.__code__:
            yield frame.f_locals["self"]
        frame = frame.f_back


# Process groups that torch.distributed does not know of


def gloo_group(
    store: dist.Store, rank: int, size: int, timeout: datetime.timedelta, *, loopback: bool
) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    if not loopback:
        return gloo(store, rank, size, timeout)
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._timeout = timeout
    return gloo(store, rank, size, options)


def nccl_group(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    return nccl(store, rank, size, options)
