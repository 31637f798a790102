"""The tensors that hooks have kept for the script, which stay on home until a call reads one.

Any other tensor in a model's Python state is a weight, and is copied to every worker. For the
features that a hook collects, that would double the traffic of a step, and a list of them would
make each call slower than the last. So a worker holds an `Unsent` in place of each. The first use
of either stops the attempt, and from then on the tensors that are kept under that name are sent.
"""

import weakref
from typing import NoReturn

import torch
from torch import Tensor

from abreast import torch_private
from abreast.failures import NotShipped

_kept: dict[int, tuple[str, weakref.ref[Tensor]]] = {}
"""By the id of each kept tensor: the name of the place in which a call has stored it."""


class Unsent(Tensor):
    """Takes the place of a kept tensor on a worker. Any use of it raises `NotShipped`."""

    kept_as: str

    @classmethod
    def __torch_function__(cls, func: object, types: object, *given: object) -> NoReturn:
        raise NotShipped(cls.kept_as)


_classes: dict[str, type[Unsent]] = {}


def unsent(name: str) -> Unsent:
    """Make the placeholder for a tensor that is kept under this name."""
    if name not in _classes:  # With the name on the class, no search of an op's operands is needed.
        _classes[name] = type("Unsent", (Unsent,), {"kept_as": name})
    return torch_private.leaf_of(_classes[name], torch.empty(0, device="cpu"), False)


def note(tensor: Tensor, name: str) -> None:
    """Record that a call has stored a tensor under this name."""
    key, table = id(tensor), _kept
    table[key] = name, weakref.ref(tensor, lambda _: table.pop(key, None))


def names() -> set[str]:
    """List the names under which any tensor is kept."""
    return {name for name, _ in [*_kept.values()]}


def name_of(value: object) -> str | None:
    """Return the name under which a tensor is kept, or None for any other value."""
    if (entry := _kept.get(id(value))) is not None:
        return entry[0]
    return value.kept_as if issubclass(type(value), Unsent) else None  # type: ignore[attr-defined]
