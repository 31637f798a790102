"""What rules out a split, and can be seen without a rehearsal."""

import enum
import types
from typing import Any

import numpy as np
from torch import Tensor, nn

from abreast import torch_private
from abreast.execution.job import Job
from abreast.execution.program import Void
from abreast.execution.shard import SETS_UP, is_transferable
from abreast.execution.state import mirror
from abreast.execution.state.snapshot import hooked_part
from abreast.execution.state.walk import is_importable
from abreast.execution.values import tree
from abreast.planning.refusal import Refusal, definition


def obstacle(job: Job) -> Refusal | None:
    """One that may be gone by the next call. Raises `Void` for one that stays."""
    snapshot = job.snapshot
    if any(map(nn.parameter.is_lazy, snapshot.tensors)):
        raise Void(SETS_UP)
    if torch_private.has_global_hooks() and len(snapshot.modules) > 1:
        return Refusal("a global module hook must see each part's whole batch", called(job))
    if hooked := hooked_part(snapshot, job.lineage.walk):
        reason = f"a hook on a {type(hooked[0]).__name__} inside it must see the whole batch"
        return Refusal(reason, definition(hooked[1]), "Remove the hook when it is not needed.")
    if lasting := job.lineage.walk.obstacle or _foreign_argument(job.arguments):
        raise Void(lasting)
    passing = mirror.obstacle(snapshot, job.home)
    return Refusal(passing, called(job)) if passing else None


def called(job: Job) -> str | None:
    """File and line of the method that was called."""
    module = job.snapshot.modules[0]
    return definition(getattr(type(module), job.method, None) or getattr(module, job.method))


def _foreign_argument(arguments: Any) -> str | None:
    for leaf in tree.leaves(arguments):
        if isinstance(leaf, Tensor):
            if not is_transferable(leaf):
                return f"an argument is a {type(leaf).__name__} that is not a plain tensor"
        elif not _is_the_same_everywhere(leaf):
            return f"an argument is a {type(leaf).__name__}, whose effects a worker cannot share"
    return None


def _is_the_same_everywhere(value: Any) -> bool:
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType | None)
    plain = isinstance(value, (*tree.ATOMS, np.ndarray, slice, enum.Enum, type))
    return plain or is_importable(value)
