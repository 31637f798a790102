"""The runs of the user's step that `verify` compares, and the plain copy of the model."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from abreast import torch_private, tree
from abreast.api import Parallel, lookup_or_raise, parallelize, release
from abreast.api.wrap import unwrapped
from abreast.checks.runs import scaled_grad_output
from abreast.mirror.settings import Generators, autocast_dtype
from abreast.mirror.snapshot import Snapshot
from abreast.mirror.tracker import Tracker
from abreast.parameters.weights import memory_layouts_of
from abreast.pool.session import is_oom
from abreast.runtime.replica.graph import nodes_behind
from abreast.sharding.kept import names as kept_names
from abreast.sharding.ops import flex

M = TypeVar("M", bound=nn.Module)
Numbers = dict[str, object]
"""What one run gave, by a name such as `gradient of fc.weight`. Tensors are on the CPU."""


def run_step(
    model: M,
    step: Callable[[M], object],
    parallel: Parallel,
    mode: contextlib.AbstractContextManager[object] | None = None,
) -> Numbers:
    """Run the step once, forward and backward, and leave no trace. `step` runs inside `mode`."""
    inner = unwrapped(model)
    with _preserved(model, parallel):
        with mode or contextlib.nullcontext():
            found = dict(_named(step(model), "result"))
        roots = [x for x in found.values() if isinstance(x, Tensor) and x.requires_grad]
        if roots and all(weight.grad is None for weight in inner.parameters()):
            _backward(roots, inner)
        found.update((f"gradient of {name}", x.grad) for name, x in inner.named_parameters())
        found.update((f"buffer {name}", x) for name, x in inner.named_buffers())
        return {
            name: x.detach().to("cpu", copy=True) if isinstance(x, Tensor) else x
            for name, x in found.items()
            if x is not None
        }


def _backward(roots: list[Tensor], model: nn.Module) -> None:
    """Differentiate a step's results. Leaves outside the model keep the gradients they had."""
    own = {*map(id, model.parameters())}
    nodes = nodes_behind(x.grad_fn for x in roots)
    reached = [getattr(node, "variable", None) for node in nodes]
    leaves = [x for x in (*reached, *roots) if x is not None and x.is_leaf]
    others = [(leaf, leaf.grad) for leaf in leaves if id(leaf) not in own]
    try:
        for leaf, _ in others:
            leaf.grad = None
        grad_outputs = [scaled_grad_output(x, i) for i, x in enumerate(roots)]
        torch.autograd.backward(roots, grad_outputs)
    finally:
        for leaf, gradient in others:
            leaf.grad = gradient


def _named(value: object, name: str) -> Iterator[tuple[str, object]]:
    """Yield each tensor and plain value inside `value`, with a name such as `result['loss']`."""
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            yield from _named(item, f"{name}[{key!r}]")
    elif isinstance(value, (Tensor, *tree.ATOMS)):
        yield name, value
    else:
        yield from _named(tree.flatten(value).tensors, name)


def _snapshot(model: nn.Module, parallel: Parallel) -> tuple[Snapshot, Tracker]:
    tracker = Tracker(["generate", *parallel.choices.methods, *kept_names()])
    return tracker.current(unwrapped(model)), tracker


@contextlib.contextmanager
def plain_copy(model: M, parallel: Parallel) -> Iterator[tuple[M, set[torch.dtype]]]:
    """Yield a copy of the model that is not split, and the dtypes that it computes in.

    The set of dtypes grows as the copy runs.
    """
    plain_model = _deep_copy(model, parallel)
    home = parallel.choices.devices[0]
    dtypes = {torch.float64}

    def note_dtypes(module: nn.Module, _: object) -> None:
        dtypes.add(autocast_dtype(home.type) or torch.float64)

    dtypes.update(weight.dtype for weight in plain_model.parameters())
    for module in unwrapped(plain_model).modules():
        module.register_forward_pre_hook(note_dtypes)
    if home.type != "cpu":  # On one GPU, this only moves the arguments and the results.
        parallelize(plain_model, [home], methods=parallel.choices.methods)
        lookup_or_raise(plain_model).mover.output_device = parallel.mover.output_device
    try:
        with torch_private.eagerly(), flex.as_on_one_device():
            yield plain_model, dtypes
    finally:
        release(plain_model)


def _deep_copy(model: M, parallel: Parallel) -> M:
    """Copy a model, with the attributes and hooks of its parameters, which `deepcopy` drops."""
    snapshot, tracker = _snapshot(model, parallel)
    # `deepcopy` refuses activations that are stored on a module, and resources such as files. So
    # its memo is filled beforehand, with a clone of each activation and each resource itself.
    stored = tree.flatten([[*vars(module).values()] for module in model.modules()]).tensors
    memo: dict[int, object] = {id(x): x.detach().clone() for x in stored if not x.is_leaf}
    for index, key, _ in tracker.lineage.walk.resources:
        resource = snapshot.contents[index][key]
        memo[id(resource)] = resource
    try:
        plain_model = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        if is_oom(error):
            raise
        raise TypeError(
            f"verify needs a copy of the model, but copy.deepcopy fails ({error}). Keep that "
            "object outside the model, or leave it out in the model's __getstate__."
        ) from error
    for weight, copied in zip(model.parameters(), plain_model.parameters(), strict=True):
        vars(copied).update(vars(weight))
        for hook in (torch_private.tensor_hooks(weight) or {}).values():
            copied.register_hook(hook)
    # cuDNN wants a recurrent layer's weights in one buffer, and `deepcopy` gives each its own.
    for module in plain_model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    return plain_model


@contextlib.contextmanager
def _preserved(model: nn.Module, parallel: Parallel) -> Iterator[None]:
    """Clear the model's gradients for the block, and then restore all its state and tensors."""
    snapshot, _ = _snapshot(model, parallel)
    tensors = {id(x): x for x in (*model.parameters(), *model.buffers(), *snapshot.tensors)}
    if any(map(nn.parameter.is_lazy, tensors.values())):
        raise ValueError("The model has lazy layers. Call it once before verify, to set them up.")
    leaves = [x for x in tensors.values() if x.is_leaf and torch_private.has_dense_memory(x)]
    before = [(x.data, x.detach().to("cpu", copy=True), x.grad, x.requires_grad) for x in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        with Generators.preserved(parallel.choices.devices[0]):
            yield
    finally:
        snapshot.roll_back()
        for leaf, (memory, values, gradient, trained) in zip(leaves, before, strict=True):
            if memory_layouts_of([leaf]) != memory_layouts_of([memory]):
                leaf.data = memory
            if not torch.equal(memory.cpu(), values):
                with torch.inference_mode():  # The one mode in which any tensor may be written to.
                    memory.copy_(values)
            leaf.requires_grad_(trained)
            leaf.grad = gradient
