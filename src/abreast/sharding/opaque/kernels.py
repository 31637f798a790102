"""Kernels that the mode cannot see into: Triton, fused attention, an extension's operator.

Such a kernel runs on gathered operands at first. The first call with given shapes also tries it on
each replica's own parts. If the results and gradients agree, and do not change when the other
replicas' rows hold extreme values, the kernel is *proven*, and from then on runs on parts of those
shapes, as long as its other arguments and the Python state that it reads stay the same. This is the
one place where evidence decides and not a rule, so audits go on checking it.
"""

import contextlib
import enum
import re
import types
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast import torch_private, tree
from abreast.sharding import collectives
from abreast.sharding.call import Call
from abreast.sharding.core import ViewCore
from abreast.sharding.draws import generator_of
from abreast.sharding.opaque import synthetic
from abreast.sharding.opaque.synthetic import grad_output_for
from abreast.sharding.operands import map_operands, operands, scan
from abreast.sharding.placement import (
    CONSTANT,
    DATA,
    Shard,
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
    return place_results(call.func(*call.args, **call.kwargs), proof, call.tensors)


def show_whole_gradients(view: ViewCore, result: object, given: Sequence[Tensor]) -> None:
    """Make a gathered operator's backward see one device's gradients, not a replica's terms.

    This matters if that backward is not linear, as when it clips.
    """
    comm, size = view.comm, view.size  # The hooks must not keep the view alive.

    def summed(terms: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        return tuple(x if x is None else collectives.all_reduce(x, comm) for x in terms)

    def shared_out(wholes: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
        return tuple(x if x is None else x / size for x in wholes)

    older = {x.grad_fn for x in given}
    for node in dict.fromkeys(x.grad_fn for x in operands(result)):
        if node is not None and node not in older:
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
    if guards is not None:
        guards.check(kind)
    # A failure is stored under `kind`, so that the kernel is not tried again for other shapes.
    if key not in proofs and kind not in proofs:
        is_new = not any(each.startswith(kind) for each in proofs)
        guarding = guards.proving(kind, kernel) if guards else contextlib.nullcontext()
        with _without_effects(tensors), guarding:
            proof = _Experiment(view, kernel, args, kwargs).prove(is_new)
        all_agree = {*view.comm.meet(("kernel", name), proof)} == {proof}
        if proof is None or not all_agree:
            key = kind
            proof = None
        proofs[key] = proof
        if len(proofs) > PROOFS_KEPT:
            oldest_success = next(filter(proofs.get, proofs), key)
            del proofs[oldest_success]
    return proofs.get(key)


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


@contextlib.contextmanager
def _without_effects(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Keep an experiment from moving generators, adding to a checkpoint, or giving warnings."""
    with contextlib.ExitStack() as stack:
        for generator in map(generator_of, {x.device for x in tensors}):
            stack.callback(generator.set_state, generator.get_state())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(np.errstate(all="ignore"))
        with torch.enable_grad(), torch_private.without_saved_tensor_hooks():
            yield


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


class _KernelRun(NamedTuple):
    """One call of a kernel, on leaves that are detached from the model's graph."""

    results: list[Tensor]
    leaves: list[Tensor]


class _Experiment:
    """Tries a kernel on the operands of one call. Every replica makes one at the same point."""

    def __init__(
        self, view: ViewCore, kernel: Function, args: Sequence[object], kwargs: Kwargs
    ) -> None:
        self._view = view
        self._kernel = kernel
        self._args = args
        self._kwargs = kwargs
        distinct = {id(x): x for x in operands((*args, *kwargs.values()))}
        self._given = [*distinct.values()]
        self._shards = [*map(shard_of, self._given)]
        self._first_shard = next(filter(None, self._shards))

    def prove(self, with_extremes: bool) -> KernelProof:
        """Return the kernel's proof, or None. `with_extremes` adds the synthetic scenarios."""
        wholes = [self._view.gather(x, fresh=True).detach() for x in self._given]
        proof = self._on_parts(wholes, is_real=True)
        # A uniform operand, such as the zeros after a zero-initialised layer, hides any mixing of
        # rows, so the test is repeated with varied values. Home decides which operands are uniform,
        # since the test has collectives and every replica has to take part.
        uniform = self._view.comm.meet("uniform", [*map(synthetic.is_uniform, wholes)])[0]
        if any(uniform):
            wholes = [synthetic.varied(x, i) if uniform[i] else x for i, x in enumerate(wholes)]
            if self._on_parts(wholes, is_real=False) != proof:
                return None
        if proof is not None and (with_extremes or any(uniform)):
            shards = self._shards_at(proof)
            if any(self._notices_others(wholes, shards, each) for each in synthetic.SCENARIOS):
                return None
        return proof

    def _shards_at(self, dims: Sequence[int | None]) -> list[Shard | None]:
        """Return the shards of results that are sharded along these dimensions."""
        return [None if dim is None else self._first_shard.with_dim(dim) for dim in dims]

    def _run(self, values: Sequence[Tensor]) -> _KernelRun:
        """Call the kernel with these values in place of its operands."""
        pairs = zip(self._given, values, strict=True)
        leaves = {id(x): value.detach().requires_grad_(x.requires_grad) for x, value in pairs}
        # Clones, since fused kernels often write over their operands.
        args, kwargs = map_operands(self._args, self._kwargs, lambda x: leaves[id(x)].clone())
        return _KernelRun(operands(self._kernel(*args, **kwargs)), [*leaves.values()])

    def _part(self, whole: Tensor, shard: Shard | None) -> Tensor:
        return shard.take(whole, self._view.rank) if shard else whole

    def _on_parts(self, wholes: Sequence[Tensor], *, is_real: bool) -> KernelProof:
        """Compare the kernel on this replica's parts with the kernel on the whole operands.

        `is_real` says that `wholes` are the model's own values, and not synthetic ones.
        """
        view = self._view
        proof = None
        try:
            whole = self._run(wholes)
            grad_outputs = [*map(grad_output_for, whole.results)]
            expected = _gradients(whole, grad_outputs)
        except Exception:  # The kernel may reject synthetic values, and then on every replica.
            if is_real:
                raise
            return None
        found: list[Tensor | None] = [None] * len(expected)
        with contextlib.suppress(Exception):  # Whatever the reason, the kernel stays gathered.
            own = self._given if is_real else [*map(self._part, wholes, self._shards)]
            local = self._run(own)
            pairs = zip(whole.results, local.results, strict=True)
            dims = [_sharded_dim(one, part, self._first_shard) for one, part in pairs]
            shards = self._shards_at(dims)
            if all(map(_agrees, local.results, map(self._part, whole.results, shards))):
                # A replicated result's gradient is a sum over the replicas.
                parts = [
                    shard.take(grad_output, view.rank) if shard else grad_output / view.size
                    for grad_output, shard in zip(grad_outputs, shards, strict=True)
                ]
                found = _gradients(local, parts)
                proof = tuple(dims)
        # This loop has collectives, so a replica runs it even if its own results have differed.
        for shard, of_whole, of_part in zip(self._shards, expected, found, strict=True):
            if of_whole is None:
                continue
            if shard is None:
                term = torch.zeros_like(of_whole) if of_part is None else of_part
                of_part = collectives.all_reduce(term, view.comm)
            if of_part is None or not _agrees(of_part, self._part(of_whole, shard)):
                proof = None
        return proof

    def _notices_others(
        self, wholes: Sequence[Tensor], shards: Sequence[Shard | None], scenario: synthetic.Scenario
    ) -> bool:
        """Whether this replica's rows get other results or gradients when the other rows change.

        Both runs have the same shapes, so even a kernel that amplifies rounding repeats itself.
        """

        def mixed(x: Tensor, shard: Shard | None, others: synthetic.Change) -> Tensor:
            """Apply the scenario's `own` change to this replica's rows, `others` to the rest."""
            if shard is None or not (x.is_floating_point() or x.dtype == torch.bool):
                return x
            found = torch.empty_like(x).copy_(synthetic.changed(x, others))
            shard.put(found, self._view.rank, self._part(synthetic.changed(x, scenario.own), shard))
            return found

        def own_rows(others: synthetic.Change) -> list[Tensor]:
            """Run the kernel, and return this replica's rows of its results and gradients."""
            given = zip(wholes, self._shards, strict=True)
            run = self._run([mixed(x, shard, others) for x, shard in given])
            pairs = [*zip(run.results, shards, strict=True)]
            grad_outputs = [mixed(grad_output_for(x), shard, others) for x, shard in pairs]
            gradients = zip(_gradients(run, grad_outputs), self._shards, strict=True)
            pairs += [(x, shard) for x, shard in gradients if x is not None and shard]
            return [self._part(x.detach(), shard) for x, shard in pairs]

        try:
            expected = own_rows(scenario.own)
            found = own_rows(scenario.others)
        except Exception:  # A kernel that rejects such values cannot mix them into a result.
            return False
        return len(found) != len(expected) or not all(map(_agrees_where_finite, found, expected))


def _sharded_dim(whole: Tensor, local: Tensor, first_shard: Shard) -> int | None:
    """Return the dimension in which a local result is a part of the whole one, or None."""
    pairs = enumerate(zip(whole.shape, local.shape, strict=True))
    dims = [dim for dim, (one, part) in pairs if one != part]
    if len(dims) > 1 or (dims and whole.shape[dims[0]] != first_shard.length):
        raise ValueError("the result is not sharded as the operands are")
    return dims[0] if dims else None


def _gradients(run: _KernelRun, grad_outputs: Sequence[Tensor]) -> list[Tensor | None]:
    """Run the backward of a kernel's call, and return the gradient of each operand."""
    differentiable = [i for i, x in enumerate(run.results) if x.requires_grad]
    if differentiable:
        roots = tuple(run.results[i] for i in differentiable)
        given = tuple(grad_outputs[i].clone() for i in differentiable)
        torch_private.run_backward(roots, given, None, retain_graph=False)
    return [leaf.grad for leaf in run.leaves]


def _agrees_where_finite(found: Tensor, expected: Tensor) -> bool:
    """Whether two results are finite in the same positions, and agree in those."""
    if found.shape != expected.shape or not expected.is_floating_point():
        return _agrees(found, expected)
    finite = expected.isfinite()
    return torch.equal(found.isfinite(), finite) and _agrees(found[finite], expected[finite])


def _agrees(found: Tensor, expected: Tensor) -> bool:
    """Whether two results are equal, up to rounding."""
    if found.shape != expected.shape:
        return False
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    scale = expected.detach().double().norm()
    gap = (found - expected).detach().double().norm()
    return bool(gap <= torch.finfo(expected.dtype).eps ** 0.75 * scale)
