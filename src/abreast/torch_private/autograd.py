"""Autograd's engine and nodes, hand-written Functions, and checkpoints."""

import functools
import inspect
import sys
import threading
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from types import FrameType, SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.autograd.graph import GradientEdge, Node

_C: Any = torch._C


next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
"""The number that this thread's next autograd node gets."""


def node_number(node: Node) -> int:
    return node._sequence_nr()


def output_count(node: Node) -> int:
    """How many results the op had that made this node."""
    return len(node._input_metadata)


def renumber(node: Node, number: int) -> None:
    node._set_sequence_nr(number)  # type: ignore[attr-defined]


def run_at_once(node: Any) -> None:
    """Have a node run as soon as its gradients are there, before all others, as a leaf's does."""
    renumber(node, (1 << 64) - 1)


def predates(tensor: Tensor, first_node: int) -> bool:
    """Whether a tensor is a leaf, or has a history that this thread made before that node."""
    node = tensor.grad_fn
    return node is None or not first_node <= node_number(node) <= next_node_number()


def saved_by(node: Node) -> list[object]:
    """What a node has saved, as it is stored: no unpack hook runs, and no version is checked."""
    found = []
    for name in _saved_names(type(node)):
        with suppress(RuntimeError):  # A hand-written Function's node raises once it has run.
            saved = getattr(node, name)
            found += [x.data for x in (saved if type(saved) is tuple else [saved]) if x is not None]
    return found


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saves_its_result(node: Node | None) -> bool:
    """Whether a node's backward reads its own output, as those of `tanh` and `softmax` do."""
    return hasattr(type(node), "_raw_saved_result")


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


def node_class(function: Any) -> type:
    return function._backward_cls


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


def post_accumulate_hooks(leaf: Tensor) -> dict[int, Callable[..., Any]] | None:
    return leaf._post_accumulate_grad_hooks


def has_gradient_hooks(leaf: Tensor) -> bool:
    """Whether any hook of the tensor's own runs when it gets a gradient."""
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


current_backward: Callable[[], int] = _C._current_graph_task_id


def after_this_backward(callback: Callable[[], object]) -> None:
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def _backward_calls(top: FrameType) -> Iterator[FrameType]:
    code = torch.autograd.graph._engine_run_backward.__code__
    return (frame for frame, _ in traceback.walk_stack(top) if frame.f_code is code)


def backward_inputs() -> list[Tensor | GradientEdge] | None:
    """The `inputs` of the backward passes that any thread is in, or None if they are not found."""
    frames = [each for top in sys._current_frames().values() for each in _backward_calls(top)]
    return [x for frame in frames for x in frame.f_locals["args"][3]] if frames else None


def waits_for_backward(thread: threading.Thread) -> bool:
    top = sys._current_frames().get(thread.ident or 0)
    return top is not None and any(_backward_calls(top))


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
