"""Guesses where the batch lies in a call's arguments, the likeliest guess first."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.execution.values.layout import ITEMS, Axis, Branch
from abreast.execution.values.tree import Node, leaves

MAX_SIZES, MAX_GUESSES_PER_SIZE = 4, 10


def signature(arguments: Node) -> Any:
    """What makes a kind of call. Sizes, lengths, numbers and strings may vary within one.

    Zero and one are kinds of their own: nothing shows what is added to it, and one broadcasts.
    """
    return tuple([(part.key, *map(_kind, part.children)) for part in arguments.children])


def _kind(tree: Any) -> Any:
    if isinstance(tree, Tensor):
        sizes = () if tree.is_nested else tuple([min(size, 2) for size in tree.shape])
        return tree.dtype, sizes, tree.requires_grad, tree.is_cpu
    if type(tree) is not Node:
        return type(tree), bool(tree) if isinstance(tree, int) else getattr(tree, "ndim", 0)
    if tree.is_sequence:
        return _item_kind(tree), min(len(tree.children), 2)
    return tree.key, *map(_kind, tree.children)


def _item_kind(tree: Any) -> Any:
    """Coarser still: the samples of one batch may have one box, or five, or none."""
    if isinstance(tree, Tensor):
        return tree.dtype, tree.dim(), tree.requires_grad, tree.is_cpu
    if type(tree) is Node:
        return tree.key, frozenset(map(_item_kind, tree.children))
    return type(tree)


def _shape(leaf: Any) -> tuple[int, ...]:
    dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided
    return tuple(leaf.shape) if dense or isinstance(leaf, np.ndarray) else ()


def _votes(tree: Any, weight: float, hint: int) -> Iterator[tuple[int, float]]:
    if type(tree) is Node:
        if tree.is_sequence and len(tree.children) > 1:
            # A pair or a triple is more often a record than a batch.
            yield len(tree.children), weight * (1.05 if len(tree.children) > 3 else 0.5)
        for child in tree.children:
            yield from _votes(
                child, weight / len(tree.children) if tree.is_sequence else weight, hint
            )
        return
    shape = _shape(tree)
    for dim, size in enumerate(shape):
        if size not in shape[:dim] or dim == hint:
            yield size, weight * (1 if dim == hint else 0.45 if dim < 2 else 0.1)


def batch_sizes(arguments: Node, hint: int) -> list[int]:
    """The likeliest first. The first may be 0 or 1, which no one can split."""
    votes: Counter[int] = Counter()
    given = [child for part in arguments.children for child in part.children]
    for position, argument in enumerate(given):
        for size, weight in _votes(argument, 2 if position == 0 else 1, hint):
            votes[size] += weight  # type: ignore[assignment]
    return [size for size, _ in votes.most_common(MAX_SIZES)]


def layouts(arguments: Node, total: int, hint: int) -> Iterator[Any]:
    """Layouts for a batch of this size: everything that fits is cut, then ever less of it."""
    choices: dict[Any, list[Any]] = {}

    def layout(tree: Any, place: Any, chosen: dict[Any, Any]) -> Any:
        is_list = type(tree) is Node and tree.is_sequence and len(place) > 1
        options = [ITEMS, None] if is_list and len(tree.children) == total else [None]
        if type(tree) is not Node:
            # The same tensor, and tensors of one shape in one list, are cut alike.
            place = first_places.setdefault(id(tree), (place, _shape(tree)))
            options = _options(_shape(tree), total, hint, isinstance(tree, Tensor))
        elif is_list and len(tree.children) <= 3 and any(total in _shape(x) for x in leaves(tree)):
            options.reverse()
        if len(options) > 1:
            choices.setdefault(place, options)
        choice = chosen.get(place, options[0])
        if choice is not None or type(tree) is not Node:
            return choice
        together = is_list and len(tree.children) > 3
        children = tuple(
            layout(child, (*place, None if together else at), chosen)
            for at, child in enumerate(tree.children)
        )
        return Branch(tree.key, children) if any(c is not None for c in children) else None

    first_places: dict[int, Any] = {}
    guesses = [layout(arguments, (), {})]
    if guesses[0] is not None:
        yield guesses[0]
    # Later arguments are likelier to be masks and tables, so they are the first to be left whole.
    singles = [(place, option) for place in reversed(choices) for option in choices[place][1:]]
    singles.sort(key=lambda single: single[1] is not None)
    same_dim = ({at: Axis(dim) for at in choices if Axis(dim) in choices[at]} for dim in (1, 2))
    pairs = map(dict, itertools.combinations(singles, 2))
    for chosen in itertools.chain((dict([single]) for single in singles), same_dim, pairs):
        guess = layout(arguments, (), chosen)
        if guess is not None and guess not in guesses:
            guesses.append(guess)
            yield guess
        if len(guesses) > MAX_GUESSES_PER_SIZE + len(singles):
            return


def _options(shape: tuple[int, ...], total: int, hint: int, is_tensor: bool) -> list[Any]:
    dims = sorted((dim for dim, size in enumerate(shape) if size == total), key=lambda d: d != hint)
    several_each = is_tensor and not dims and shape and shape[0] > total and shape[0] % total == 0
    return [*map(Axis, dims), None, *([Axis(0)] if several_each else [])]
