"""Kernels that the mode cannot see into: Triton, fused attention, an extension's operator.

Such a kernel runs on gathered operands at first. Beside that it is tried on each replica's own
parts, and once the two agree, results and gradients, it runs on parts of those shapes. It must also
ignore the other replicas' rows when they hold extreme values. This is the one place where evidence
decides and not a rule, so audits go on checking it.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast import torch_private
from abreast.sharding import collectives
from abreast.sharding.call import Call, map_operands, operands, scan
from abreast.sharding.draws import generator_of
from abreast.sharding.opaque import synthetic
from abreast.sharding.opaque.synthetic import grad_output_for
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

if TYPE_CHECKING:
    from abreast.sharding.view import View

_INDICES_AS_FLOATS = ("torchvision",)
"""These libraries pass indices, such as the image of each box, in floating-point tensors."""
PROOFS_KEPT = 512
"""Lengths that vary make a proof each, and all proofs are sent to the workers."""


def run_if_proven(call: Call) -> Any:
    """For a custom operator with sharded operands: its local result, or `NotImplemented`."""
    if call.targets() or str(call.func).startswith(_INDICES_AS_FLOATS):
        return NotImplemented
    proof = proof_for(call.view, str(call.func), call.func, call.args, call.kwargs)
    if proof is None:
        return NotImplemented
    call.as_written = True
    return place_results(call.func(*call.args, **call.kwargs), proof, call.tensors)


def show_whole_gradients(view: "View", result: Any, given: Sequence[Tensor]) -> None:
    """Has a gathered operator's backward see one device's gradients, and not a replica's terms.

    It makes a difference if that backward is not linear, as when it clips.
    """
    link, size = view.link, view.size

    def summed(terms: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        return tuple(x if x is None else collectives.all_reduce(x, link) for x in terms)

    def shared_out(wholes: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
        return tuple(x if x is None else x / size for x in wholes)

    older = {x.grad_fn for x in given}
    for node in dict.fromkeys(x.grad_fn for x in operands(result)):
        if node is not None and node not in older:
            node.register_prehook(summed)
            node.register_hook(shared_out)


def place_results(result: Any, proof: Sequence[int | None], given: Sequence[Tensor]) -> Any:
    lead = next(filter(None, map(shard_of, given)))
    for tensor, dim in zip(operands(result), proof, strict=True):
        place(tensor, DATA if dim is None else lead.at(dim))
    return result


def proof_for(
    view: "View",
    name: str,
    kernel: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> KernelProof:
    """How the kernel's results are sharded, if it can run on these parts. Needs the view off."""
    tensors: list[Tensor] = []
    constants: list[object] = []
    scan((*args, *kwargs.items()), tensors, constants)
    lessons = view.settings.lessons
    if not lessons.shares_kernels or not _is_safe_on_parts(tensors, constants):
        return None
    forms = [(x.dim(), x.dtype, x.requires_grad, (s := shard_of(x)) and s.dim) for x in tensors]
    kind, proofs = f"{name} {forms} {constants}", lessons.kernel_proofs
    key = f"{kind} {[(tuple(shape_of(x)), shard_of(x)) for x in tensors]}"
    # A kernel that has failed for one shape is tried for no new one. That is noted under `kind`.
    if key not in proofs and kind not in proofs:
        is_new = not any(each.startswith(kind) for each in proofs)
        with _without_effects(tensors):
            proof = _Experiment(view, kernel, args, kwargs).prove(is_new)
        if {*view.link.meet(("kernel", name), proof)} != {proof} or proof is None:
            key, proof = kind, None
        proofs[key] = proof
        if len(proofs) > PROOFS_KEPT:
            del proofs[next(filter(proofs.get, proofs), key)]
    return proofs.get(key)


@contextlib.contextmanager
def _without_effects(tensors: Sequence[Tensor]) -> Iterator[None]:
    """A trial moves no generator, adds nothing to a checkpoint, and warns of no overflow."""
    with contextlib.ExitStack() as stack:
        for generator in map(generator_of, {x.device for x in tensors}):
            stack.callback(generator.set_state, generator.get_state())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(np.errstate(all="ignore"))
        with torch.enable_grad(), torch_private.without_saved_tensor_hooks():
            yield


def _is_safe_on_parts(tensors: Sequence[Tensor], constants: Sequence[object]) -> bool:
    """No operand can be an index, an offset or a count that points beyond a replica's part."""
    shards = [*filter(None, map(shard_of, tensors))]
    if not shards or len({shard[1:] for shard in shards}) > 1 or 0 in shards[0].sizes:
        return False
    length = shards[0].length
    if any(type(value) is int and value > 0 and value % length == 0 for value in constants):
        return False
    return all(
        (x.is_floating_point() or x.dtype == torch.bool)
        and x.layout == torch.strided
        and (shard_of(x) or x.dim() == 0 or placement_of(x) in (None, CONSTANT))
        and (shard_of(x) or x.dim() < 2 or x.shape[0] != length or x.is_leaf)
        for x in tensors
    )


class _Run(NamedTuple):
    """One call of a kernel, apart from the model's graph."""

    results: list[Tensor]
    leaves: list[Tensor]


class _Experiment:
    """Tries a kernel on the operands of one call. Every replica makes one at the same point."""

    def __init__(
        self, view: "View", kernel: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._view, self._kernel, self._args, self._kwargs = view, kernel, args, kwargs
        self._given = [*{id(x): x for x in operands((*args, *kwargs.values()))}.values()]
        self._shards = [*map(shard_of, self._given)]
        self._lead = next(filter(None, self._shards))

    def prove(self, with_extremes: bool) -> KernelProof:
        wholes = [self._view.gather(x, fresh=True).detach() for x in self._given]
        proof = self._on_parts(wholes, is_real=True)
        # Zeros, as behind a layer that starts at zero, give zeros whatever a kernel mixes. All
        # replicas have to agree on this, since the comparison on parts has collectives.
        uniform = self._view.link.meet("uniform", [*map(synthetic.is_uniform, wholes)])[0]
        if any(uniform):
            pairs = enumerate(zip(wholes, uniform, strict=True))
            wholes = [synthetic.varied(x, at) if is_same else x for at, (x, is_same) in pairs]
            if self._on_parts(wholes, is_real=False) != proof:
                return None
        if proof is not None and (with_extremes or any(uniform)):
            shards = [None if dim is None else self._lead.at(dim) for dim in proof]
            if any(self._notices_others(wholes, shards, each) for each in synthetic.TRIALS):
                return None
        return proof

    def _run(self, values: Sequence[Tensor]) -> _Run:
        pairs = zip(self._given, values, strict=True)
        leaves = {id(x): value.detach().requires_grad_(x.requires_grad) for x, value in pairs}
        # Clones, since fused kernels often write over their operands.
        args, kwargs = map_operands(self._args, self._kwargs, lambda x: leaves[id(x)].clone())
        return _Run(operands(self._kernel(*args, **kwargs)), [*leaves.values()])

    def _part(self, whole: Tensor, shard: Shard | None) -> Tensor:
        return shard.take(whole, self._view.rank) if shard else whole

    def _on_parts(self, wholes: Sequence[Tensor], *, is_real: bool) -> KernelProof:
        """Compares the kernel on this replica's parts with the kernel on the whole operands."""
        view, proof = self._view, None
        try:
            whole = self._run(wholes)
            seeds = [*map(grad_output_for, whole.results)]
            expected = _gradients(whole, seeds)
        except Exception:  # Synthetic values may be none that it accepts, on any replica.
            if is_real:
                raise
            return None
        found: list[Tensor | None] = [None] * len(expected)
        with contextlib.suppress(Exception):  # Whatever the reason, the kernel stays gathered.
            local = self._run(self._given if is_real else [*map(self._part, wholes, self._shards)])
            pairs = zip(whole.results, local.results, strict=True)
            dims = [_sharded_dim(one, part, self._lead) for one, part in pairs]
            shards = [None if dim is None else self._lead.at(dim) for dim in dims]
            if all(map(_agrees, local.results, map(self._part, whole.results, shards))):
                # A replicated result's gradient is a sum over the replicas.
                parts = [
                    shard.take(seed, view.rank) if shard else seed / view.size
                    for seed, shard in zip(seeds, shards, strict=True)
                ]
                found, proof = _gradients(local, parts), tuple(dims)
        for shard, want, got in zip(self._shards, expected, found, strict=True):
            if want is not None:
                if shard is None:
                    term = torch.zeros_like(want) if got is None else got
                    got = collectives.all_reduce(term, view.link)
                if got is None or not _agrees(got, self._part(want, shard)):
                    proof = None
        return proof

    def _notices_others(
        self, wholes: Sequence[Tensor], shards: Sequence[Shard | None], trial: synthetic.Trial
    ) -> bool:
        """Whether this replica's rows get other results or gradients when the other rows change.

        Both runs have the same shapes, so even a kernel that amplifies rounding repeats itself.
        """

        def mixed(x: Tensor, shard: Shard | None, others: synthetic.Change) -> Tensor:
            if shard is None or not (x.is_floating_point() or x.dtype == torch.bool):
                return x
            found = torch.empty_like(x).copy_(synthetic.changed(x, others))
            shard.put(found, self._view.rank, self._part(synthetic.changed(x, trial.own), shard))
            return found

        def own_rows(others: synthetic.Change) -> list[Tensor]:
            run = self._run(
                [mixed(*pair, others) for pair in zip(wholes, self._shards, strict=True)]
            )
            pairs = [*zip(run.results, shards, strict=True)]
            seeds = [mixed(grad_output_for(x), shard, others) for x, shard in pairs]
            gradients = zip(_gradients(run, seeds), self._shards, strict=True)
            pairs += [(x, shard) for x, shard in gradients if x is not None and shard]
            return [self._part(x.detach(), shard) for x, shard in pairs]

        try:
            expected, found = own_rows(trial.own), own_rows(trial.others)
        except Exception:  # It rejects such values, so it will not compute with them either.
            return False
        return len(found) != len(expected) or not all(map(_repeats, found, expected))


def _sharded_dim(whole: Tensor, local: Tensor, lead: Shard) -> int | None:
    pairs = enumerate(zip(whole.shape, local.shape, strict=True))
    dims = [dim for dim, (one, part) in pairs if one != part]
    if len(dims) > 1 or (dims and whole.shape[dims[0]] != lead.length):
        raise ValueError("the result is not sharded as the operands are")
    return dims[0] if dims else None


def _gradients(run: _Run, seeds: Sequence[Tensor]) -> list[Tensor | None]:
    pairs = [
        (x, seed.clone()) for x, seed in zip(run.results, seeds, strict=True) if x.requires_grad
    ]
    if pairs:
        roots, given = zip(*pairs, strict=True)
        torch_private.run_backward(roots, given, None, retain_graph=False)
    return [leaf.grad for leaf in run.leaves]


def _repeats(found: Tensor, expected: Tensor) -> bool:
    """`_agrees`, for results of extreme operands: where one is not finite, both must not be."""
    if found.shape != expected.shape or not expected.is_floating_point():
        return _agrees(found, expected)
    finite = expected.isfinite()
    return torch.equal(found.isfinite(), finite) and _agrees(found[finite], expected[finite])


def _agrees(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    scale, gap = expected.detach().double().norm(), (found - expected).detach().double().norm()
    return bool(gap <= torch.finfo(expected.dtype).eps ** 0.75 * scale)
