"""Finds what rules out a split before it is tried, such as a backward hook on a submodule."""

import traceback
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from abreast import torch_private
from abreast.errors import definition
from abreast.failures import Refusal, setup_refusal
from abreast.mirror.snapshot import Snapshot
from abreast.mirror.walk import Walk


class Obstacle(NamedTuple):
    """A reason for a refusal that may be gone by the next call, such as a hook."""

    refusal: Refusal
    still_holds: Callable[[], bool]


class _ModuleHook(NamedTuple):
    """A hook on a module, as an entry in one of that module's tables of hooks."""

    module: nn.Module
    table: dict[int, Callable[..., object]]
    key: int


class Obstacles:
    """Looks for obstacles in one module's snapshots, and skips what it has checked before."""

    def __init__(self, home: torch.device) -> None:
        self._home = home
        self._seen: Snapshot | None = None
        self._hooks: list[_ModuleHook] = []

    def find(self, snapshot: Snapshot, walk: Walk) -> Obstacle | None:
        """Find an obstacle that may be gone by the next call. A lasting one raises `Refusal`."""
        if walk.obstacle:
            raise Refusal(walk.obstacle)
        if self._seen is None or self._seen.tensors is not snapshot.tensors:
            _check_tensors(snapshot, self._home)
        if self._seen is None or self._seen.holders is not snapshot.holders:
            self._hooks = _hooks_on_submodules(snapshot, walk)
        self._seen = snapshot
        if torch_private.has_global_hooks() and len(snapshot.module_holders) > 1:
            reason = "a global module hook must see each part's whole batch"
            return Obstacle(Refusal(reason), torch_private.has_global_hooks)
        # A hook that the model's own package has installed can run on every replica. But if the
        # caller is a module of that package, it may be waiting for what the hook collects.
        waiting = _packages_in_a_forward() - {"torch"} if self._hooks else set()
        for module, table, key in self._hooks:
            if walk.own_hooks.get(id(table[key]), "") in {"", *waiting}:
                hook = f"a hook on a {type(module).__name__} inside it"
                reason = f"{hook} must see the whole batch"
                if used := walk.hooks_for_home.get(id(table[key])):
                    reason = f"{hook} uses {used}, and so must run only once"
                own = id(table[key]) in walk.own_hooks
                refusal = Refusal(reason, definition(table[key]))
                return Obstacle(refusal, lambda: key in table and not own)  # noqa: B023
        return None


def _check_tensors(snapshot: Snapshot, home: torch.device) -> None:
    """Raise `Refusal` if the model holds a tensor that workers cannot have a copy of."""
    if any(map(nn.parameter.is_lazy, snapshot.tensors)):
        raise setup_refusal("has lazy layers that are not set up yet")
    for tensor in snapshot.tensors:
        if not torch_private.has_dense_memory(tensor):
            trained = ", and is trained" if tensor.requires_grad else ""
            raise Refusal(f"it holds a {type(tensor).__name__} that is not a dense tensor{trained}")
        if not tensor.is_cpu and tensor.device != home:
            raise Refusal(f"it holds a tensor on {tensor.device}, not on {home}", lasting=False)


def _hooks_on_submodules(snapshot: Snapshot, walk: Walk) -> list[_ModuleHook]:
    """List the hooks of the modules that the root may call. Its own run around the split call.

    The script's forward hooks that run on every replica are left out.
    """
    root, *submodules = snapshot.modules
    return [
        _ModuleHook(module, vars(module)[name], key)
        for module in filter(torch_private.has_hooks, submodules)
        if not any(inner is root for inner in module.modules())
        for name in torch_private.CALL_HOOKS
        for key, hook in vars(module)[name].items()
        if "forward" not in name or id(hook) not in walk.script_hooks
    ]


def _packages_in_a_forward() -> set[str]:
    """Name the packages that have a method of a module on this thread's stack."""
    return {
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in traceback.walk_stack(None)
        if frame.f_code.co_varnames[:1] == ("self",)
        and isinstance(frame.f_locals.get("self"), nn.Module)
    }
