"""Kernels that the mode cannot see into: Triton, fused attention, an extension's operator.

Such a kernel runs on gathered operands at first. The first call with given shapes also tries it on
each replica's own parts (see `experiment`). If that gives the same, the kernel is *proven*, and
from then on runs on parts of those shapes, as long as its other arguments and the Python state that
it reads stay the same. This is the one place where evidence decides and not a rule, so audits go on
checking it.
"""

import contextlib
import enum
import re
import types
import zlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import Node

from abreast import tree
from abreast.failures import Remedy, Retry
from abreast.sharding import collectives
from abreast.sharding.call import Call
from abreast.sharding.core import ViewCore
from abreast.sharding.opaque.experiment import Experiment, without_effects
from abreast.sharding.operands import operands, scan
from abreast.sharding.placement import (
    CONSTANT,
    DATA,
    place,
    placement_of,
    shape_of,
    shard_of,
)
from abreast.sharding.settings import KernelProof
from abreast.sharding.torch_functions import Function, Kwargs

_INDICES_AS_FLOATS = ("torchvision",)
"""These libraries pass indices, such as the image of each box, in floating-point tensors."""
PROOFS_KEPT = 512
"""A limit on the proofs kept, since each new shape adds one and all are sent to the workers."""


def run_if_proven(call: Call) -> object:
    """Run a custom operator on the local parts if it is proven, else return `NotImplemented`."""
    if call.targets() or str(call.func).startswith(_INDICES_AS_FLOATS):
        return NotImplemented
    proof = proof_for(call.view, str(call.func), call.func, call.args, call.kwargs)
    if proof is None:
        return NotImplemented
    call.as_written = True
    result = call.func(*call.args, **call.kwargs)
    _note_backward(call.view, result, call.tensors)
    return place_results(result, proof, call.tensors)


def _note_backward(view: ViewCore, result: object, given: Sequence[Tensor]) -> list[Node]:
    """Record that a custom operator's backward will run, if it will, and return its nodes.

    That backward may be written in Python, and so counts as the model's own code: it has to find
    home's Python state, and a region would hide it from the view.
    """
    older = {x.grad_fn for x in given}
    found = dict.fromkeys(x.grad_fn for x in operands(result))
    nodes = [node for node in found if node is not None and node not in older]
    if nodes:
        view.note_python_in_backward()
        view.nonlocal_events += 1
    return nodes


def show_whole_gradients(view: ViewCore, result: object, given: Sequence[Tensor]) -> None:
    """Make the backward of a custom operator on whole operands see one device's gradients.

    It would see a replica's terms, which matters if it is not linear, as when it clips.
    """
    comm, size = view.comm, view.size  # The hooks must not keep the view alive.

    def summed(terms: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        return tuple(x if x is None else collectives.all_reduce(x, comm) for x in terms)

    def shared_out(wholes: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
        return tuple(x if x is None else x / size for x in wholes)

    for node in _note_backward(view, result, given):
        node.register_prehook(summed)
        node.register_hook(shared_out)


def place_results(result: object, proof: Sequence[int | None], given: Sequence[Tensor]) -> object:
    """Attach to a kernel's results the placements that its proof gives."""
    first_shard = next(filter(None, map(shard_of, given)))
    for tensor, dim in zip(operands(result), proof, strict=True):
        place(tensor, DATA if dim is None else first_shard.with_dim(dim))
    return result


def proof_for(
    view: ViewCore,
    name: str,
    kernel: Function,
    args: Sequence[object],
    kwargs: Kwargs,
) -> KernelProof:
    """Return the proof that a kernel can run on these parts, testing the kernel if need be.

    Returns None if the kernel has to run on gathered operands. Call it with the view off.
    """
    tensors: list[Tensor] = []
    constants: list[object] = []
    scan((*args, *kwargs.items()), tensors, constants)
    lessons = view.settings.lessons
    if not lessons.shares_kernels or not _is_safe_on_parts(tensors, constants):
        return None
    contents = _hash_of_contents((args, kwargs), tensors)
    if contents is None:
        return None
    forms = [*map(_form_without_sizes, tensors)]
    proofs = lessons.kernel_proofs
    kind = f"{name} {forms} {constants} {contents}"
    key = f"{kind} {[(tuple(shape_of(x)), shard_of(x)) for x in tensors]}"
    guards = view.kernel_guards
    if guards and guards.drop_if_stale(kind) and not view.in_backward:
        raise Retry(Remedy.PROVE_KERNEL)
    status, proof = _status_of(proofs, kind, key), proofs.get(key)
    if view.in_backward:
        # A worker's proofs date from the forward, and only home checks guards. A backward cannot
        # start again as cheaply as a forward, so all replicas follow home's verdict on this call.
        status, proof = view.comm.meet(("proof", name), (status, proof))[0]
    if status is not _Status.SETTLED:
        guarding = guards.proving(kind, kernel) if guards else contextlib.nullcontext(None)
        with without_effects(tensors), guarding as around_backward:
            experiment = Experiment(view, kernel, args, kwargs, around_backward)
            proof = experiment.prove(with_extremes=status is _Status.NEW_KIND)
        if {*view.comm.meet(("kernel", name), proof)} != {proof}:
            proof = None
        # A failure is stored under `kind`, so that the kernel is not tried again for other shapes.
        _store(proofs, kind if proof is None else key, proof)
    if guards and proof is not None:
        guards.note_on_parts(kind)
    return proof


class _Status(enum.Enum):
    """What the proofs say of a call of a kernel."""

    SETTLED = "it has a proof, or has to be gathered"
    NEW_SHAPES = "such a call is proven, but not for these shapes"
    NEW_KIND = "no such call is proven"


def _status_of(proofs: Mapping[str, KernelProof], kind: str, key: str) -> _Status:
    if key in proofs or kind in proofs:
        return _Status.SETTLED
    is_known = any(each.startswith(f"{kind} ") for each in proofs)
    return _Status.NEW_SHAPES if is_known else _Status.NEW_KIND


def _store(proofs: dict[str, KernelProof], key: str, proof: KernelProof) -> None:
    proofs[key] = proof
    if len(proofs) > PROOFS_KEPT:
        oldest_success = next(filter(proofs.get, proofs), key)
        del proofs[oldest_success]


def _hash_of_contents(arguments: object, given: Sequence[Tensor]) -> int | None:
    """Hash what a kernel's arguments hold, such as a config's fields, but for tensors' values.

    Returns None if a change in them could go unnoticed, or if they hide data that is no operand.
    """
    operand_ids = {*map(id, given)}
    try:
        flat = tree.flatten(arguments, closed=operand_ids, repeats=True)
    except tree.TooDeep:
        return None
    hidden = [x for x in flat.tensors if id(x) not in operand_ids]
    if any(placement_of(x) not in (None, CONSTANT) for x in hidden):
        return None
    names = [_name_of(item) for item in (*flat.outline, *flat.others)]
    if None in names:
        return None
    return zlib.crc32(repr((names, [(x.shape, x.dtype) for x in hidden])).encode())


def _name_of(item: object) -> object:
    """Describe an item of a `tree.Flat` alike on all replicas. Returns None for an unknown one."""
    if isinstance(item, type):  # A weight's class on a replica need not be home's.
        return "Tensor" if issubclass(item, Tensor) else item.__name__
    if isinstance(item, types.FunctionType):  # A lambda or an inner function has `<` in its name.
        return None if "<" in item.__qualname__ else (item.__module__, item.__qualname__)
    if isinstance(item, types.BuiltinFunctionType):
        is_method = not isinstance(item.__self__, types.ModuleType | None)
        return None if is_method else (item.__module__, item.__name__)
    if isinstance(item, np.ndarray):
        return (
            None if item.dtype.hasobject else (item.shape, item.dtype, zlib.crc32(item.tobytes()))
        )
    if isinstance(item, str | torch.device) and re.fullmatch(r"(cpu|cuda)(:\d+)?", str(item)):
        return "device"
    return repr(item) if isinstance(item, (*tree.ATOMS, enum.Enum, tuple)) else None


def _form_without_sizes(tensor: Tensor) -> tuple[int, torch.dtype, bool, int | None]:
    shard = shard_of(tensor)
    return tensor.dim(), tensor.dtype, tensor.requires_grad, None if shard is None else shard.dim


def _is_safe_on_parts(tensors: Sequence[Tensor], constants: Sequence[object]) -> bool:
    """Whether no argument can be an index, an offset or a count that points beyond a part.

    A kernel that reads out of bounds can end the process, so it must not even be tried.
    """
    shards = [*filter(None, map(shard_of, tensors))]
    layouts = {(shard.outer, shard.sizes) for shard in shards}
    if len(layouts) != 1 or 0 in shards[0].sizes:
        return False
    length = shards[0].length
    # A multiple of the batch's length may be a count of rows or of elements.
    if any(type(value) is int and value > 0 and value % length == 0 for value in constants):
        return False
    return all(_is_safe_operand(tensor, length) for tensor in tensors)


def _is_safe_operand(tensor: Tensor, batch_length: int) -> bool:
    """Whether a tensor holds no indices, and is either sharded or independent of the rows."""
    if not (tensor.is_floating_point() or tensor.dtype == torch.bool):
        return False
    if tensor.layout != torch.strided:
        return False
    if shard_of(tensor) or tensor.dim() == 0:
        return True
    if placement_of(tensor) not in (None, CONSTANT):
        return False
    # A computed constant with a row for each sample would not line up with a part of the batch.
    return tensor.dim() < 2 or tensor.shape[0] != batch_length or tensor.is_leaf
