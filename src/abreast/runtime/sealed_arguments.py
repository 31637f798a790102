"""Arguments whose contents cannot be inspected, but that survive pickling.

A fast tokenizer's `Encoding`, a `Decimal` or an image is such a *sealed* value. Every replica gets
a copy. Home's copy shows whether the forward has changed it, in which case the call is refused.
"""

import io
import pickle
import zlib
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from abreast.failures import Refusal
from abreast.mirror.holders import Sealed
from abreast.mirror.sendable import is_resource


class _WithoutTensors(pickle.Pickler):
    """A pickler that rejects tensors, modules and resources such as files.

    A copy of one would lose its link to the batch, to autograd or to the model.
    """

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Tensor | nn.Module | torch.UntypedStorage) or is_resource(value):
            raise pickle.PicklingError(f"it holds a {type(value).__name__}")
        return NotImplemented


def pickle_of(value: object) -> bytes | None:
    """Pickle a sealed value. Returns None for any other object."""
    # A copy is of no use for a bare `object()`, which only has an identity, or for a random
    # generator, which each use changes.
    if callable(value) or type(value) is object or isinstance(value, Sealed.RESTORABLE):
        return None
    file = io.BytesIO()
    try:
        _WithoutTensors(file).dump(value)
    except Exception:
        return None
    return file.getvalue()


class SealedArguments:
    """The sealed values among one call's arguments. Raises `Refusal` if a value is not sealed."""

    def __init__(self, values: Iterable[object]) -> None:
        self._pickles: list[tuple[object, bytes]] = []
        self._copies: list[tuple[object, int]] = []
        """The latest copies, each with its checksum when it was made."""
        for value in values:
            if (data := pickle_of(value)) is None:
                raise _cannot_share(value)
            self._pickles.append((value, data))

    def copies(self) -> dict[int, object]:
        """Make a new copy of each value, and return the copies by the ids of the originals."""
        made = {}
        for value, data in self._pickles:
            try:
                made[id(value)] = pickle.loads(data)
            except Exception:
                raise _cannot_share(value) from None
            if made[id(value)] is value:  # It is pickled by name, so each process has its own.
                raise _cannot_share(value)
        # An equal object need not give an equal pickle, so each copy is compared with itself.
        self._copies = [(copy, _checksum(copy)) for copy in made.values()]
        return made

    def check(self, in_model: Container[int]) -> None:
        """Raise `Refusal` if the forward has changed a copy, or could tell it from the original.

        Args:
            in_model: The ids of the objects that the model can reach, and may compare with.
        """
        for (value, _), (copy, before) in zip(self._pickles, self._copies, strict=True):
            if id(value) in in_model:
                raise _cannot_share(value)
            if _checksum(copy) != before:
                raise Refusal(f"it changes a {type(value).__name__} that it was given")


def _checksum(value: object) -> int:
    return zlib.crc32(pickle_of(value) or b"")


def _cannot_share(value: object) -> Refusal:
    return Refusal(f"an argument is a {type(value).__name__}, whose effects a worker cannot share")
