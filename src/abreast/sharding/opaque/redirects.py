"""Sends the functions of `flex_attention` through torch function modes, for the length of a pass.

They use `vmap` and the compiler, inside which the view cannot follow a tensor, so each has to reach
the view as one op. Scripts bind them with `from ... import`, which no patch of a name would reach.
So the function objects themselves are given other code.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Iterator

import torch

from abreast import torch_private
from abreast.sharding.call import Rule
from abreast.sharding.rules import op_of
from abreast.sharding.torch_functions import Function

RULES: dict[str, Rule | None] = {}
"""By name: the functions to redirect. One without a rule runs on gathered operands."""


def _redirected(*args: object, abreast_target: Function, **kwargs: object) -> object:
    """Call the target. A redirected function gets this code, and the target as a default."""
    return abreast_target(*args, **kwargs)


def _copy_of(function: types.FunctionType) -> types.FunctionType:
    copy = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _through_modes(real: Function, /, *args: object, **kwargs: object) -> object:
    if not torch_private.active_modes():
        return real(*args, **kwargs)
    return torch.overrides.handle_torch_function(real, (), *args, **kwargs)


@functools.cache
def assignments() -> dict[bool, list[tuple[object, str, object]]]:
    """List the arguments of `setattr` that switch the redirects on (True) and off (False).

    Torch's module has to be loaded. A function that is missing or wrapped is left alone.
    """
    found: dict[bool, list[tuple[object, str, object]]] = {True: [], False: []}
    for name, rule in RULES.items():
        function = getattr(sys.modules[torch_private.FLEX_MODULE], name, None)
        if not isinstance(function, types.FunctionType) or function.__closure__:
            continue
        real = _copy_of(function)
        op = op_of(real)
        op.rule = rule
        op.always = rule is not None
        target = {"abreast_target": functools.partial(_through_modes, real)}
        found[True].append((function, "__code__", _redirected.__code__))
        found[True].append((function, "__kwdefaults__", target))
        found[False].append((function, "__code__", real.__code__))
        found[False].append((function, "__kwdefaults__", real.__kwdefaults__))
    return found


@contextlib.contextmanager
def redirected(function: types.FunctionType, target: Function | None) -> Iterator[None]:
    """Make a function of `RULES` call `target` within the block, or if None, run its own code."""
    own = [each for each in assignments()[False] if each[0] is function]
    before = [(name, getattr(function, name)) for _, name, _ in own]
    other = {"__code__": _redirected.__code__, "__kwdefaults__": {"abreast_target": target}}
    try:
        for _, name, value in own:
            setattr(function, name, other[name] if target else value)
        yield
    finally:
        for name, value in before:
            setattr(function, name, value)
