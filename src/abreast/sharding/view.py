"""The view: a torch function mode under which every replica sees the whole batch.

    op ─ has it a rule for these placements? ─ yes ─ run it on the local parts
                                             └ no ── gather its operands, and run it on each replica

Shapes, lengths and Python values are one device's, so the model's code takes one device's path on
every replica. A missing rule costs time, never a number.
"""

from collections.abc import Iterable, Sequence
from typing import Protocol

from torch import Tensor
from torch.nn import Parameter

from abreast import torch_private
from abreast.sharding import devices
from abreast.sharding.call import Call, Op
from abreast.sharding.core import RuleLog, ViewCore
from abreast.sharding.opaque import subclasses
from abreast.sharding.operands import scan
from abreast.sharding.placement import ATTRIBUTE, CONSTANT, DATA, keep_placements_apart
from abreast.sharding.replicated import run_gathered, run_replicated
from abreast.sharding.rules import OPS, op_of
from abreast.sharding.torch_functions import Args, Function, Kwargs

_NO_KEYWORDS: Kwargs = {}
_NO_SUBCLASS = (Tensor,)
_ITEMS_KEPT = 4096
"""Beyond so many, the pending items are hashed, which bounds their memory."""


class OpObserver(RuleLog, Protocol):
    """Is told of each op while a module is being proven to be a region."""

    def note(
        self, call: Call, constants: list[object], result: object, written: Sequence[Tensor]
    ) -> None:
        """Record an op that has run."""

    def note_query(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        """Record a question about metadata, such as `x.shape`."""

    def renumber(self, tensor: Tensor) -> None:
        """Forget the number kept under a new tensor's id, which a dead tensor may have had."""


class View(ViewCore):
    """One replica's view of one call. It lives on for the model's code in the backward pass.

    This class only dispatches ops. Its state, and the gathers and sums, are in `ViewCore`.
    """

    recorder: OpObserver | None

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        # This runs for every op of the model. It is one function, and inlines `op_of` and
        # `placement`, because each further Python call would show in the time of a step.
        op = OPS.get(func) or op_of(func)
        kwargs = kwargs or _NO_KEYWORDS
        if op.query is not None:
            if self.recorder is not None:
                self.recorder.note_query(op, args, kwargs)
            return op.query(self, func, args, kwargs)
        if types and types != _NO_SUBCLASS and torch_private.would_call_override(types):
            for subclass in types:
                keep_placements_apart(subclass)
            return subclasses.run_handlers(self, op, func, types, args, kwargs)

        # Find the operands, and add the op and its other arguments to the digest.
        tensors: list[Tensor] = []
        items = self._digest_items
        start = len(items)
        items.append(op.name)
        scan(args, tensors, items)
        if kwargs:
            items += kwargs
            scan(kwargs.values(), tensors, items)

        # Read the placements. If no operand is sharded, the result's is `if_replicated`.
        sharded = has_subclass = False
        if_replicated = CONSTANT
        for tensor in tensors:
            if type(tensor) is not Tensor and type(tensor) is not Parameter:
                has_subclass = True
            placement = getattr(tensor, ATTRIBUTE, None) or self.admit(tensor)
            if placement is DATA:
                if_replicated = DATA
            elif placement is not CONSTANT:
                sharded = True
            elif isinstance(tensor, Parameter):
                if self.used is not None and id(tensor) in self.weight_positions:
                    self.used.append(self.weight_positions[id(tensor)])
                if op.rule is None and tensor.requires_grad:
                    self.require_leaves()

        call = Call(self, op, func, args, kwargs, tensors)
        self.op_name = op.name
        self.ops_run += 1
        if self._names_devices:
            devices.keep_on_own_device(call)
        if self.before_use is not None:
            self.before_use(tensors)
        if op.rule is None and torch_private.is_custom_op(func):
            self.require_leaves()  # Its backward may write over a gradient that a weight shares.
        may_write = op.in_place or bool(kwargs) or op.rule is None
        targets = call.targets() if may_write else ()
        if targets:
            self.aliases.before_write(targets)
        own_items = items[start:] if self.recorder is not None else None

        result: object = NotImplemented
        try:
            if has_subclass and any(map(torch_private.overrides_torch_dispatch, tensors)):
                result = subclasses.run_opaque(call, if_replicated)
            elif op.rule is not None and (sharded or op.always) and "out" not in kwargs:
                result = subclasses.apply_rule(op.rule, call) if has_subclass else op.rule(call)
            if result is NotImplemented:
                result = run_gathered(call) if sharded else run_replicated(call, if_replicated)
        except Exception:  # The model may catch the error, so all replicas must have raised it.
            self.add_to_digest("an error")
            raise
        self.flow.note(op.name, tensors, result)

        if targets:
            self.aliases.after_write(targets, self.rank, self.gather)
            if sharded or if_replicated is DATA:
                _mark_as_data(targets)
        if own_items is not None and self.recorder is not None:
            self.recorder.note(call, own_items, result, targets)
        if len(items) > _ITEMS_KEPT:
            self.digest()
        return result


def _mark_as_data(written: Iterable[Tensor]) -> None:
    """Mark constants that were written from the batch, such as a `torch.zeros` that is filled in.

    The write may have gone through a view, so the view's base is marked too.
    """
    for target in written:
        for tensor in target, torch_private.base_of(target):
            if getattr(tensor, ATTRIBUTE, None) is CONSTANT:
                setattr(tensor, ATTRIBUTE, DATA)
