"""Runs the update of one of torch's own optimizers on other tensors than its parameters."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

State = dict[str, object]
"""What an optimizer keeps for one parameter."""
Selection = Sequence[tuple[int, Tensor]]
"""Some of an optimizer's parameters, each after the index of its group."""


def _classes(*names: str) -> frozenset[type[Optimizer]]:
    return frozenset(getattr(torch.optim, name) for name in names if hasattr(torch.optim, name))


ELEMENTWISE = _classes(
    *("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam"),
    *("RMSprop", "Adagrad", "Adadelta", "ASGD", "Rprop"),
)
"""These update each value of a weight on its own, so they can run on chunks."""
KNOWN = ELEMENTWISE | _classes("Adafactor", "Muon")
"""These call their closure once, and then read nothing but their groups, state and gradients."""

_SET_BY_GRAD_SCALER = "grad_scale", "found_inf"


class UpdateInput(NamedTuple):
    """One parameter's part in an update. The update changes `values` and `state` in place."""

    group: int
    values: Tensor
    gradient: Tensor
    state: State


class OptimizerUpdate(NamedTuple):
    """All that one `optimizer.step()` depends on, beside weights, gradients and state."""

    optimizer_class: type[Optimizer]
    defaults: Mapping[str, object]
    groups: Sequence[Mapping[str, object]]
    """The hyperparameters of each group."""
    attributes: Mapping[str, object]

    @classmethod
    def of(cls, optimizer: Optimizer) -> "OptimizerUpdate":
        """Describe the step that an optimizer of a `KNOWN` class is about to take."""
        defaults, own = optimizer.defaults, vars(optimizer)
        groups = [
            {name: group[name] for name in defaults if name in group}
            for group in optimizer.param_groups
        ]
        attributes = {name: own[name] for name in _SET_BY_GRAD_SCALER if name in own}
        return cls(type(optimizer), defaults, groups, attributes)

    def writes_to_gradients(self) -> bool:
        """Whether the update may leave other values in `.grad`: unscaled, or with momentum."""
        return bool(self.attributes) or any(group.get("nesterov") for group in self.groups)

    def run(self, inputs: Sequence[UpdateInput]) -> None:
        """Take the step, with an optimizer that is made for it and that no hook knows of."""
        members: list[list[Tensor]] = [[] for _ in self.groups]
        for each in inputs:
            each.values.grad = each.gradient
            members[each.group].append(each.values)
        optimizer = object.__new__(self.optimizer_class)
        vars(optimizer).update(
            self.attributes,
            defaults=self.defaults,
            param_groups=[
                {**group, "params": own} for group, own in zip(self.groups, members, strict=True)
            ],
            state=defaultdict(dict, {each.values: each.state for each in inputs}),
        )
        try:
            with torch.no_grad():
                inspect.unwrap(self.optimizer_class.step)(optimizer)
        finally:
            for each in inputs:
                each.values.grad = None


def why_unknown(optimizer: Optimizer) -> str | None:
    """Say why only the optimizer itself can take its step, if that is so."""
    if type(optimizer) not in KNOWN:
        return f"abreast does not know how {type(optimizer).__name__} steps"
    if optimizer.defaults.get("differentiable"):
        return "the optimizer is differentiable"
    return None


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    """Iterate over the parameters of all of an optimizer's groups."""
    return chain.from_iterable(map(itemgetter("params"), optimizer.param_groups))


def with_gradients(optimizer: Optimizer) -> Selection:
    """List the parameters that a step would update, each with its group."""
    return [
        (index, weight)
        for index, group in enumerate(optimizer.param_groups)
        for weight in group["params"]
        if weight.grad is not None
    ]
