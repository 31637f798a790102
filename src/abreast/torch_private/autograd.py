"""Autograd's engine and nodes, hand-written Functions, and checkpoints."""

import functools
import inspect
import operator
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from operator import attrgetter
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node

from abreast.stacks import innermost_frames
from abreast.torch_private.names import optional, required, required_attributes

HookTable = dict[int, Callable[..., Any]]

required_attributes(
    "torch.autograd.function.BackwardCFunction",
    *("_sequence_nr", "_set_sequence_nr", "_input_metadata"),
    *("_register_hook_dict", "_raw_saved_tensors"),
)
required_attributes("torch._C._functions.TanhBackward0", "_raw_saved_result")
required_attributes("torch.autograd.Function", "_backward_cls", "_backward_cls._forward_cls")
required_attributes("torch.Tensor", "_backward_hooks", "_post_accumulate_grad_hooks")
required_attributes("torch.autograd.Variable", "_execution_engine")

_engine_run_backward = required("torch.autograd.graph._engine_run_backward")
_keeps_graph = required("torch._C._autograd._get_current_graph_task_keep_graph")
_is_checkpoint_valid = required("torch.autograd._is_checkpoint_valid")
_will_execute = required("torch._C._will_engine_execute_node")
_FunctionBase = optional("torch._C._FunctionBase", None)

# `torch.func.vmap` batches tensors in one way, and `is_grads_batched=True` in an older one.
_is_vmap_batched = required("torch._C._functorch.is_batchedtensor")
_vmap_level = required("torch._C._functorch.maybe_get_level")
_add_vmap_dim = required("torch._C._functorch._add_batch_dim")
_remove_vmap_dim = required("torch._C._functorch._remove_batch_dim")
_outside_vmap = required("torch._functorch.pyfunctorch.temporarily_pop_interpreter_stack")
_is_legacy_batched = required("torch._C._functorch.is_legacy_batchedtensor")
_add_legacy_dim = required("torch._add_batch_dim")
_remove_legacy_dim = required("torch._remove_batch_dim")
_DispatchKeySet = required("torch._C.DispatchKeySet")
_parse_dispatch_key = required("torch._C._parse_dispatch_key")
_without_dispatch_keys = required("torch._C._ExcludeDispatchKeyGuard")

next_node_number: Callable[[], int] = required("torch._C._autograd._get_sequence_nr")
"""Return the sequence number that this thread's next autograd node will get."""
current_backward: Callable[[], int] = required("torch._C._current_graph_task_id", lambda: -1)
"""Return the id of the backward pass that this thread is in, or -1 outside of one."""
node_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")
"""Return a node's sequence number. Of the nodes that are ready, the highest runs first."""


def output_count(node: Node) -> int:
    """Count the results of the op that made this node."""
    return len(node._input_metadata)


def renumber(node: Node, number: int) -> None:
    """Give a node another sequence number, and so another place in a backward pass."""
    node._set_sequence_nr(number)  # type: ignore[attr-defined]


def run_at_once(node: Any) -> None:
    """Have a node run as soon as its gradients are ready, before all others, as a leaf's does."""
    renumber(node, (1 << 64) - 1)


def predates(tensor: Tensor, first_node: int) -> bool:
    """Whether a tensor is a leaf, or comes from a node that was not made since `first_node`."""
    node = tensor.grad_fn
    return node is None or not first_node <= node_number(node) <= next_node_number()


def saved_by(node: Node) -> list[object]:
    """List what a node has saved, without running unpack hooks or checking versions."""
    found = []
    for name in _saved_names(type(node)):
        with suppress(RuntimeError):  # A hand-written Function's node raises once it has run.
            saved = getattr(node, name)
            entries = saved if type(saved) is tuple else [saved]
            found += [entry.data for entry in entries if entry is not None]
    return found


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saves_its_result(node: Node | None) -> bool:
    """Whether a node's backward reads its own output, as those of `tanh` and `softmax` do."""
    return hasattr(type(node), "_raw_saved_result")


def saves_a_result(node: Node | None) -> bool:
    """Whether a node's backward reads any of its outputs, such as the indices from `topk`."""
    kind: type = type(node)
    names = _saved_names(kind)
    return any(name.startswith(("_raw_saved_result", "_raw_saved_indices")) for name in names)


def run_backward(
    roots: Sequence[GradientEdge | Tensor],
    gradients: Sequence[Tensor],
    leaves: Sequence[Tensor | GradientEdge] | None,
    *,
    retain_graph: bool,
    create_graph: bool = False,
) -> Sequence[Tensor | None]:
    """Run `autograd.grad`, or `backward` without `leaves`, on this thread and under its modes.

    The public functions will not do. They hand themselves to a `TorchFunctionMode`, which is then
    switched off for the whole pass, including the recomputation of checkpoints.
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


def without_saved_tensor_hooks() -> AbstractContextManager[object]:
    """Hide a block from saved-tensor hooks, since a checkpoint counts the saved tensors."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def in_backward() -> bool:
    """Whether this thread is inside a backward pass."""
    return current_backward() != -1


def backward_keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return bool(_keeps_graph())


def backward_reaches_every_leaf() -> bool:
    """Whether this is a plain `backward()`, and not `autograd.grad` or `backward(inputs=)`."""
    return bool(_is_checkpoint_valid())


def backward_needs(node: Node | None) -> bool:
    """Whether the running backward pass wants a gradient for this node."""
    try:
        return node is not None and bool(_will_execute(node))
    except RuntimeError:  # Raised for exactly the leaves that `autograd.grad` was asked about.
        return True


def is_batched(tensor: Tensor) -> bool:
    """Whether `vmap` or `is_grads_batched=True` has hidden a dimension of this tensor."""
    return bool(_is_vmap_batched(tensor) or _is_legacy_batched(tensor))


def one_by_one(
    function: Callable[[list[Tensor]], Sequence[Tensor | None]], tensors: list[Tensor]
) -> list[Tensor | None]:
    """Call a function on each slice of batched tensors, as if the innermost `vmap` were a loop."""
    with ExitStack() as stack:
        if any(map(_is_vmap_batched, tensors)):
            level = max(map(_vmap_level, tensors))
            add, remove = _add_vmap_dim, _remove_vmap_dim
            stack.enter_context(_outside_vmap())
        else:
            add, remove = _add_legacy_dim, _remove_legacy_dim
            # Torch counts the levels for each thread, and a GPU's backward has a thread of its own.
            # So the level is found by trying which one the tensor is batched at.
            batched = next(filter(is_batched, tensors))
            level = next(i for i in range(1, 64) if not is_batched(remove(batched, i, 1, 0)))
            mode = _DispatchKeySet(_parse_dispatch_key("VmapMode"))
            stack.enter_context(_without_dispatch_keys(mode))
        size = max(len(remove(tensor, level, 1, 0)) for tensor in tensors)
        slices = zip(*(remove(tensor, level, size, 0) for tensor in tensors), strict=True)
        results: Any = zip(*(function(list(each)) for each in slices), strict=True)
        stacked = [None if parts[0] is None else torch.stack(parts) for parts in results]
    return [None if result is None else add(result, 0, level) for result in stacked]


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return a Function's `apply`, without the Python wrapper that only `torch.func` needs."""
    if _FunctionBase is None or "apply" not in vars(_FunctionBase):
        return function.apply
    return vars(_FunctionBase)["apply"].__get__(None, function)


def node_class(function: Any) -> type:
    """Return the class of the autograd nodes that a hand-written Function makes."""
    try:
        return function._backward_cls
    except AttributeError:  # Modules of ours adapt this class on import, so they need some class.
        return type("UnusedNode", (BackwardCFunction,), {})


def set_backward(ctx: Any, backward: Callable[..., object]) -> None:
    """Have this one node of a hand-written Function call another backward."""
    cls = ctx._forward_cls
    ctx._forward_cls = SimpleNamespace(
        __name__=cls.__name__, backward=backward, vjp=torch.autograd.Function.vjp, jvp=cls.jvp
    )


def hook_table(tensor: Tensor) -> HookTable:
    """Return the table that `register_hook` will add to. Like the hooks, it outlives the tensor."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = OrderedDict()
        if tensor.grad_fn is not None:
            tensor.grad_fn._register_hook_dict(tensor)
    return tensor._backward_hooks


def tensor_hooks(tensor: Tensor) -> HookTable | None:
    """Return the hooks from `register_hook`, or None if the tensor never had any."""
    return tensor._backward_hooks


def post_accumulate_hooks(leaf: Tensor) -> HookTable | None:
    """Return the hooks from `register_post_accumulate_grad_hook`, or None if it never had any."""
    return leaf._post_accumulate_grad_hooks


def has_gradient_hooks(leaf: Tensor) -> bool:
    """Whether any hook of the tensor's own runs when it gets a gradient."""
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


_HOOK_TABLES = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")


def any_gradient_hooks(leaves: Sequence[Tensor]) -> bool:
    """`has_gradient_hooks` for many tensors, with loops that run in C."""
    return any(any(map(table_of, leaves)) for table_of in _HOOK_TABLES)


def node_hook_tables(node: Node) -> list[HookTable]:
    """Return the tables of a node's hooks and pre-hooks, which later hooks will be added to."""
    tables: list[Any] = []
    for register in node.register_hook, node.register_prehook:
        with register(lambda *_: None) as handle:
            tables.append(handle.hooks_dict_ref())
    return tables


def after_this_backward(callback: Callable[[], object]) -> None:
    """Have autograd call a function when the running backward pass ends."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def _backward_calls(top: FrameType) -> Iterator[FrameType]:
    """Yield the frames on a stack at which Python has entered autograd's engine."""
    code = _engine_run_backward.__code__
    return (frame for frame, _ in traceback.walk_stack(top) if frame.f_code is code)


def backward_inputs() -> list[Tensor | GradientEdge] | None:
    """List the `inputs` of the backward passes on all threads, or return None if none is found.

    The engine does not tell them, so they are read from the frames of the calls that entered it.
    """
    frames = [each for top in innermost_frames().values() for each in _backward_calls(top)]
    return [x for frame in frames for x in frame.f_locals["args"][3]] if frames else None


def backward_roots() -> list[Tensor | GradientEdge]:
    """List the tensors at which the backward passes on all threads have started."""
    frames = [each for top in innermost_frames().values() for each in _backward_calls(top)]
    return [x for frame in frames for x in frame.f_locals["t_outputs"]]


def waits_for_backward(thread: threading.Thread) -> bool:
    """Whether a thread is inside a call of `backward` or `autograd.grad`."""
    top = innermost_frames().get(thread.ident or 0)
    return top is not None and any(_backward_calls(top))


CHECKPOINT_FRAME = required("torch.utils.checkpoint._CheckpointFrame")
"""The class of a non-reentrant checkpoint's state. It is given the function that recomputes."""
DEFAULT_SETUP_CONTEXT = torch.autograd.Function.setup_context
"""The `setup_context` of a Function that defines none."""


def checkpoint_makers() -> list[FunctionType]:
    """Find the functions of torch that make a `CHECKPOINT_FRAME`."""
    found = filter(inspect.isfunction, vars(torch.utils.checkpoint).values())
    return [each for each in found if CHECKPOINT_FRAME.__name__ in each.__code__.co_names]


def checkpoint_arguments(frame: FrameType) -> Sequence[object]:
    """Return a checkpoint's positional arguments, given the frame that makes its state."""
    return frame.f_locals["args"]
