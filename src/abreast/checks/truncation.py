"""Truncates a call to the first rows of its batch, for an audit that cannot afford them all."""

import copy
from typing import NamedTuple

from torch import Tensor, nn

from abreast import tree
from abreast.checks.schedule import AuditSchedule
from abreast.runtime.arguments import Arguments
from abreast.runtime.controller.call import Rows, SplitCall
from abreast.runtime.controller.plan import CallContext, Plan


class AuditedCall(NamedTuple):
    """A call that an audit runs split and whole, with all its rows or with the first ones."""

    context: CallContext
    plan: Plan
    truncated_dims: dict[int, int] | None = None
    """By the position of a tensor argument: the dimension along which it has been truncated."""
    rows: Rows | None = None
    """The rows of each device. By default the plan's balancer deals them."""


def truncate(context: CallContext, plan: Plan, schedule: AuditSchedule) -> AuditedCall | None:
    """Truncate a call to as many rows as home's share. Returns None if that is not possible."""
    given = context.arguments
    if not all(map(_is_plain, given.tensors)):
        return None
    call = SplitCall(context, plan)
    shares = call.deal()
    count = shares[0]
    if not 2 <= count < call.batch_size:
        return None
    rows = None
    if plan.calls_using_workers or count < 2 * len(shares):
        # Home shares these few rows with one worker, and the workers take turns.
        workers = [*shares][1:]
        worker = workers[schedule.turn % len(workers)]
        rows = {0: count - count // 2, worker: count // 2}
        schedule.turn += 1
    candidates = {**plan.batch.likely_dims(given.tensors), **plan.batch.dims}
    dims = {i: dim for i, dim in candidates.items() if _has_size(given, i, dim, call.batch_size)}
    context = context._replace(arguments=_first_rows(given, dims, count))
    if plan.calls_using_workers:
        plan = _spare_plan(plan, context)
    return AuditedCall(context, plan, dims, rows)


def is_too_small_for_batch_norm(call: SplitCall) -> bool:
    """Whether the batch is so small that BatchNorm leaves only rounding in the gradients.

    BatchNorm turns any two rows into 1 and -1, whatever the layers before it have computed.
    """
    layers = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
    return call.batch_size < 4 and any(isinstance(x, layers) for x in call.context.module.modules())


def _is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is dense, and has no subclass or attributes that a slice would lose."""
    return type(tensor) is Tensor and not tensor.is_sparse and not vars(tensor)


def _has_size(given: Arguments, position: int, dim: int, size: int) -> bool:
    """Whether the tensor argument at `position` exists, and has this size along `dim`."""
    return position < len(given.tensors) and given.tensors[position].shape[dim:][:1] == (size,)


def _first_rows(given: Arguments, dims: dict[int, int], count: int) -> Arguments:
    """Return the arguments with only `count` rows in each tensor that `dims` lists."""
    shortened = {
        id(x): x.detach().narrow(dims[i], 0, count).requires_grad_(x.requires_grad)
        for i, x in enumerate(given.tensors)
        if i in dims
    }
    replaced = tree.replace(given.given, lambda leaf: leaf, done=shortened)
    return Arguments(replaced, lambda _: given.on_cpu)


def _spare_plan(plan: Plan, context: CallContext) -> Plan:
    """Make a plan with the same lessons. Another team would end the regions of the real plan."""
    shares = [1] * len(context.pool.devices)
    spare = Plan(plan.store, shares, context.options.dim, copy.deepcopy(plan.lessons))
    spare.batch = copy.copy(plan.batch)
    return spare
