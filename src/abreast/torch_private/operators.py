"""Torch's operators and their schemas."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from abreast.torch_private.names import required, required_attributes

required_attributes("torch.ops.aten.add", "_qualified_op_name", "_schemas", "Tensor._schema")
required_attributes("torch.ops.aten.add.Tensor", "_op_dk")

_OpOverload = required("torch._ops.OpOverload")
_OpOverloadPacket = required("torch._ops.OpOverloadPacket")
_DispatchKey = required("torch._C.DispatchKey")
_has_kernel = required("torch._C._dispatch_has_kernel_for_dispatch_key")

OPERATOR_TYPES = (required("torch._ops._OpNamespace"), _OpOverloadPacket, _OpOverload)
"""The classes of `torch.ops.aten`, `torch.ops.aten.mm` and `torch.ops.aten.mm.default`."""

NATIVE_NAMESPACES = (required("torch._C._nn"), required("torch._C._VariableFunctions"))
"""Where torch keeps the C++ functions that its Python functions call."""

SET_GRAD_ENABLED = required("torch._C._set_grad_enabled")
"""The function that a function mode sees for `torch.no_grad()` and its relatives."""

# These only name ops that have a rule. If torch lacks such an op, no model can call it.
GROUPED_MM = "_grouped_mm"
TRUTH_TESTS = ("_is_any_true", "_is_all_true")
"""The ops with which `torch.distributions` validates arguments."""


def is_custom_op(func: object) -> bool:
    """Whether this is an operator that an extension or `torch.library` has registered."""
    packet = getattr(func, "overloadpacket", func)
    return isinstance(packet, _OpOverloadPacket) and not (
        packet._qualified_op_name.startswith(("aten::", "prims::"))
    )


def has_schema(func: object) -> bool:
    """Whether this is a function of `torch.ops`."""
    return isinstance(func, (_OpOverload, _OpOverloadPacket))


def path_in_ops(value: object) -> list[str]:
    """List the attributes that lead from `torch.ops` to an instance of the `OPERATOR_TYPES`."""
    name = getattr(value, "name", None) if isinstance(value, OPERATOR_TYPES[0]) else value
    return str(name).split(".")


def aten_name(op: object) -> tuple[str, str]:
    """Return the name and the overload of one of torch's own operators, or two empty strings."""
    namespace, _, rest = str(op).partition(".")
    name, _, overload = rest.partition(".")
    return (name, overload) if namespace == "aten" else ("", "")


@functools.cache
def composite_kernel(op: Any, device_type: str) -> Callable[..., object] | None:
    """Return the C++ kernel that runs an aten op as other ops, if autocast gets to see those."""
    own = "CUDA" if device_type == "cuda" else "CPU"
    name, composite = op.name(), _DispatchKey.CompositeImplicitAutograd
    if not name.startswith("aten::") or not _has_kernel(name, composite):
        return None
    if any(_has_kernel(name, getattr(_DispatchKey, key)) for key in (own, f"Autocast{own}")):
        return None
    return functools.partial(op._op_dk, composite)


def written_by_schema(
    func: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[object]:
    """List the arguments that a function of `torch.ops` writes to, according to its schema."""
    if isinstance(func, _OpOverload):
        schemas = [func._schema]
    elif isinstance(func, _OpOverloadPacket):
        schemas = [*func._schemas.values()]
    else:
        return []
    return [
        args[i] if i < len(args) and not argument.kwarg_only else kwargs.get(argument.name)
        for schema in schemas
        for i, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
