"""Torch's operators and their schemas."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.utils.checkpoint

_C: Any = torch._C


NATIVE_NAMESPACES = (_C._nn, _C._VariableFunctions)
GROUPED_MM = "_grouped_mm"
TRUTH_TESTS = ("_is_any_true", "_is_all_true")
"""Distributions validate their arguments with these."""


def is_custom_op(func: object) -> bool:
    """Whether this is an operator that an extension or `torch.library` has registered."""
    packet = getattr(func, "overloadpacket", func)
    return isinstance(packet, torch._ops.OpOverloadPacket) and not (
        packet._qualified_op_name.startswith(("aten::", "prims::"))
    )


def written_by_schema(func: object, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """For a function of `torch.ops`: the arguments that its schema says it writes to."""
    if isinstance(func, torch._ops.OpOverload):
        schemas = [func._schema]
    elif isinstance(func, torch._ops.OpOverloadPacket):
        schemas = [*func._schemas.values()]
    else:
        return []
    return [
        args[at] if at < len(args) and not argument.kwarg_only else kwargs.get(argument.name)
        for schema in schemas
        for at, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
