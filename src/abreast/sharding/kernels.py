"""Kernels that the mode cannot see into: Triton, fused attention, an extension's operator.

Such a kernel runs on gathered operands at first. Beside that it is tried on each replica's own
parts, and once the two agree, results and gradients, it runs on the parts. This is the one place
where evidence decides and not a rule, so audits go on checking it.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from abreast import torch_private
from abreast.sharding import collectives
from abreast.sharding.call import Call, map_operands, operands, scan
from abreast.sharding.draws import generator_of
from abreast.sharding.placement import CONSTANT, DATA, Shard, place, placement_of, shard_of
from abreast.sharding.settings import KernelProof

if TYPE_CHECKING:
    from abreast.sharding.view import View

_INDICES_AS_FLOATS = ("torchvision",)
"""These libraries pass indices, such as the image of each box, in floating-point tensors."""


def run_if_proven(call: Call) -> Any:
    """For a custom operator with sharded operands: its local result, or `NotImplemented`."""
    if call.targets() or str(call.func).startswith(_INDICES_AS_FLOATS):
        return NotImplemented
    proof = proof_for(call.view, str(call.func), call.func, call.args, call.kwargs)
    if proof is None:
        return NotImplemented
    call.as_written = True
    return place_results(call.func(*call.args, **call.kwargs), proof, call.tensors)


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
    key = f"{name} {forms} {constants}"
    if key not in lessons.kernel_proofs:
        generators = [generator_of(device) for device in {x.device for x in tensors}]
        states = [generator.get_state() for generator in generators]
        with torch.enable_grad(), torch_private.without_saved_tensor_hooks():
            proof = _try_on_parts(view, kernel, args, kwargs)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        found = view.link.meet(("kernel", name), proof)
        lessons.kernel_proofs[key] = proof if len(set(found)) == 1 else None
    return lessons.kernel_proofs[key]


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


def _try_on_parts(
    view: "View", kernel: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> KernelProof:
    given = [*{id(x): x for x in operands((*args, *kwargs.values()))}.values()]
    lead = next(filter(None, map(shard_of, given)))

    def run(values: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        pairs = zip(given, values, strict=True)
        leaves = {id(x): value.detach().requires_grad_(x.requires_grad) for x, value in pairs}
        # Clones, since fused kernels often write over their operands.
        own_args, own_kwargs = map_operands(args, kwargs, lambda x: leaves[id(x)].clone())
        return operands(kernel(*own_args, **own_kwargs)), [*leaves.values()]

    whole, whole_leaves = run([view.gather(x, fresh=True) for x in given])
    seeds = [seed_for(result) for result in whole]
    expected = _gradients(whole, seeds, whole_leaves)
    proof: KernelProof = None
    found = [None if gradient is None else torch.zeros_like(gradient) for gradient in expected]
    try:
        local, local_leaves = run(given)
        dims = [_sharded_dim(one, part, lead) for one, part in zip(whole, local, strict=True)]
        shards = [None if dim is None else lead.at(dim) for dim in dims]
        if all(map(_agrees, local, map(_part_for(view), whole, shards))):
            # A replicated result's gradient is a sum over the replicas.
            parts = [
                shard.take(seed, view.rank) if shard else seed / view.size
                for seed, shard in zip(seeds, shards, strict=True)
            ]
            found, proof = _gradients(local, parts, local_leaves), tuple(dims)
    except Exception:  # Whatever the reason, the kernel stays gathered.
        proof = None
    for x, want, got in zip(given, expected, found, strict=True):
        if want is not None:
            if (shard := shard_of(x)) is None:
                term = torch.zeros_like(want) if got is None else got
                got = collectives.all_reduce(term, view.link)
            if got is None or not _agrees(got, _part_for(view)(want, shard)):
                proof = None
    return proof


def _part_for(view: "View") -> Callable[[Tensor, Shard | None], Tensor]:
    return lambda whole, shard: shard.take(whole, view.rank) if shard else whole


def _sharded_dim(whole: Tensor, local: Tensor, lead: Shard) -> int | None:
    pairs = enumerate(zip(whole.shape, local.shape, strict=True))
    dims = [dim for dim, (one, part) in pairs if one != part]
    if len(dims) > 1 or (dims and whole.shape[dims[0]] != lead.length):
        raise ValueError("the result is not sharded as the operands are")
    return dims[0] if dims else None


def seed_for(result: Tensor, phase: int = 0) -> Tensor:
    """A gradient in which every position counts differently, made without a generator."""
    steps = torch.arange(result.numel(), device=result.device, dtype=torch.float32)
    return steps.mul_(1.7).add_(phase).cos_().view(result.shape).to(result.dtype)


def _gradients(
    results: Sequence[Tensor], seeds: Sequence[Tensor], leaves: Sequence[Tensor]
) -> list[Tensor | None]:
    pairs = [(x, seed.clone()) for x, seed in zip(results, seeds, strict=True) if x.requires_grad]
    if pairs:
        roots, given = zip(*pairs, strict=True)
        torch_private.run_backward(roots, given, None, retain_graph=False)
    return [leaf.grad for leaf in leaves]


def _agrees(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    scale, gap = expected.detach().double().norm(), (found - expected).detach().double().norm()
    return bool(gap <= torch.finfo(expected.dtype).eps ** 0.75 * scale)
