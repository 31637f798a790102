"""Autograd, used from inside a call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast.errors import user_line
from abreast.failures import Refusal, setup_refusal
from abreast.sharding.call import Call, Rule
from abreast.sharding.opaque.functions import as_held, as_seen, hook_under
from abreast.sharding.operands import operands
from abreast.sharding.placement import DATA, place, shape_of, shard_of
from abreast.sharding.rules import op_of
from abreast.sharding.torch_functions import Function

_Tensor: Any = Tensor


def _rule_for(*functions: Function, writes: bool = False) -> Callable[[Rule], Rule]:
    def register(body: Rule) -> Rule:
        for op in map(op_of, functions):
            op.rule, op.always, op.in_place, op.by_identity = body, True, writes, True
        return body

    return register


def _comes_from_outside(call: Call, tensor: Tensor) -> bool:
    """Replicas work on stand-ins for these, so what is done to their gradients would be lost."""
    return id(tensor) in call.view.weight_positions or id(tensor) in call.view.arguments


def _only_inside(call: Call, what: str) -> Tensor:
    if _comes_from_outside(call, call.args[0]):
        raise Refusal(f"it {what} of a weight or an argument", user_line())
    return call.args[0]


def _grad_outputs(
    call: Call, outputs: Sequence[Tensor], given: Tensor | Sequence[Tensor | None] | None
) -> list[Tensor]:
    if given is None or isinstance(given, Tensor):
        given = [given] * len(outputs)
    grad_outputs = []
    for output, grad_output in zip(outputs, given, strict=True):
        if grad_output is None and (shape := shape_of(output)).numel() == 1:
            grad_output = place(output.new_ones(shape), DATA)
        elif grad_output is None:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
        grad_outputs.append(as_held(call.view, grad_output, shard_of(output)))
    return grad_outputs


@_rule_for(torch.autograd.backward, Tensor.backward)
def backward(call: Call) -> object:
    kwargs, outputs = dict(call.kwargs), operands(call.args[0])
    inputs = operands(kwargs.get("inputs"))
    reaches_outside = not inputs or any(_comes_from_outside(call, x) for x in inputs)
    if reaches_outside and not call.view.in_backward:
        raise Refusal("it calls `backward` in its forward", user_line())
    given = kwargs.pop("grad_tensors", kwargs.pop("gradient", None))
    torch.autograd.backward(outputs, _grad_outputs(call, outputs, given), **kwargs)
    return None


@_rule_for(torch.autograd.grad)
def grad(call: Call) -> object:
    view, kwargs, (outputs, inputs) = call.view, dict(call.kwargs), call.args
    are_tensors = all(isinstance(x, Tensor) for x in (*outputs, *inputs))
    if kwargs.get("is_grads_batched") or not are_tensors:
        view.unseen("takes batched gradients, or gradients by an edge")
    outside = {id(x) for x in inputs if _comes_from_outside(call, x)}
    if any(outside - {other} for other in view.has_history):
        raise Refusal("it takes a gradient that may pass through an earlier call", user_line())
    grad_outputs = _grad_outputs(call, outputs, kwargs.pop("grad_outputs", None))
    found = torch.autograd.grad(outputs, inputs, grad_outputs, **kwargs)
    return tuple([as_seen(view, g, shard_of(x)) for g, x in zip(found, inputs, strict=True)])


@_rule_for(Tensor.register_hook)
def register_hook(call: Call) -> object:
    tensor = _only_inside(call, "puts a hook on the gradient")
    return call.func(tensor, hook_under(call.view, call.get(1, "hook"), shard_of(tensor)))


@_rule_for(Tensor.register_post_accumulate_grad_hook)
def after_accumulation(call: Call) -> object:
    raise Refusal("it registers a hook for after a gradient is accumulated", user_line())


@_rule_for(Tensor.retain_grad)
def retain_grad(call: Call) -> object:
    return call.func(_only_inside(call, "retains the gradient"))


@_rule_for(_Tensor.grad.__get__)
def get_grad(call: Call) -> object:
    tensor = _only_inside(call, "reads the gradient")
    if (held := call.func(tensor)) is None or shard_of(tensor):
        return as_seen(call.view, held, shard_of(tensor))
    total = call.view.sum(held)
    call.view.aliases.forbid_writes(total, "a gradient")
    return total


@_rule_for(_Tensor.grad.__set__)
def set_grad(call: Call) -> object:
    tensor = _only_inside(call, "sets the gradient")
    return call.func(tensor, as_held(call.view, call.args[1], shard_of(tensor)))


@_rule_for(Tensor.requires_grad_, _Tensor.requires_grad.__set__)
def set_requires_grad(call: Call) -> object:
    tensor, wanted = call.args[0], bool(call.get(1, "requires_grad", True))
    if wanted != tensor.requires_grad and _comes_from_outside(call, tensor):
        raise setup_refusal("changes whether a weight or an argument needs a gradient", user_line())
    if wanted and id(tensor) in call.view.weight_positions:
        call.view.require_leaves()
    return call.func(*call.args, **call.kwargs)


@_rule_for(_Tensor.data.__set__, writes=True)
def set_data(call: Call) -> object:
    view, (tensor, values) = call.view, call.args
    if id(tensor) in view.weight_positions:
        return call.func(tensor, view.gather(values, fresh=True))
    place(tensor, shard_of(values) or DATA)
    if tensor.requires_grad and tensor.shape != values.shape:
        view.unseen("assigns a part of the batch to `.data`")
    return call.func(tensor, values)
