"""The table of torch functions that the view knows, and how a rule is registered in it.

    @rule("softmax log_softmax")
    def along_another_dimension(call: Call) -> object:
        shard = shard_of(call.args[0])
        if call.get(1, "dim") % call.args[0].dim() == shard.dim:
            return NotImplemented  # The view gathers the operands instead.
        return call.local(shard)

A rule runs with the view off, so `x.shape` is the local shape and `shape_of(x)` the whole one. It
must take the same path on every replica, also on one whose shard is empty: the replicas' autograd
graphs have to match, or their collectives would come in different orders in the backward pass.
"""

from collections.abc import Callable

from abreast import torch_private
from abreast.sharding.call import Call, Op, Query, Rule
from abreast.sharding.torch_functions import Function, functions, is_in_place, name_of

OPS: dict[Function, Op] = {}


def op_of(func: Function) -> Op:
    """Return the table's entry for a function. An unknown function gets an entry with no rule."""
    if (op := OPS.get(func)) is None:
        op = OPS[func] = Op(name_of(func), is_in_place(func))
        op.writes_unasked = op.name == "batch_norm" or torch_private.has_schema(func)
    return op


def rule(
    names: str,
    *,
    always: bool = False,
    takes_sizes: bool = False,
    draws: Callable[[Call], bool] | None = None,
) -> Callable[[Rule], Rule]:
    """Register a rule for these space-separated names. The keywords are described on `Op`."""

    def register(body: Rule) -> Rule:
        for func in functions(names):
            op = op_of(func)
            if op.in_place and op.name in RESHAPES_IN_PLACE:
                continue
            op.rule, op.always, op.takes_sizes = body, always, takes_sizes
            op.draws = draws or op.draws
        return body

    return register


def query(names: str) -> Callable[[Query], Query]:
    """Register the answer to a question about metadata, such as `shape`. See `Op.query`."""

    def register(body: Query) -> Query:
        for func in functions(names):
            if not (op_of(func).in_place or op_of(func).always):
                op_of(func).query = body
        return body

    return register


RESHAPES_IN_PLACE = frozenset(
    {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"}
    | {"resize_", "resize_as_", "set_"}
)
"""In-place ops that change a tensor's shape or storage. The rules for their plain forms do not
expect that, so these ops get no rule."""
