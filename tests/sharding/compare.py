"""Compares a function on one device with the same function on replicas that hold parts."""

import dataclasses

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from abreast.sharding.placement import DATA, place, placement_of, shape_of, shard_of, strides_like
from abreast.torch_private import storage_key
from tests.sharding.threads import on_replicas


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


@dataclasses.dataclass
class Outcome:
    """What a run gave on one device, or on one replica."""

    results: list
    operands: list
    """As they were after the call, which may have written to them."""
    gradients: list
    aliases: list
    """For each result, the operands whose memory it shares. None if that cannot be seen."""
    placements: list = dataclasses.field(default_factory=list)
    gathers: int = 0
    steps: int = 0
    """Communication, sharding and reads of values: all that a region cannot do."""
    as_written: bool = True
    digest: int = 0


class Witness:
    """Stands where a region's recorder does, and tests each rule's claim to be `as_written`."""

    def __init__(self, view):
        self.view, self.steps, self.not_as_written = view, 0, []
        self.parts, self.joins = {}, []

    def note_query(self, op, args, kwargs):
        pass

    def note(self, call, described, result, writes):
        steps, self.steps = self.view.nonlocal_events - self.steps, self.view.nonlocal_events
        parts, self.parts = self.parts if call.on_parts else {}, {}
        joins, self.joins = self.joins, []  # A region has its own stand-in for such an op.
        if steps or not call.as_written:
            self.not_as_written.append(call.op.name)
        can_repeat = not (writes or call.op.takes_sizes or call.draws or "empty" in call.op.name)
        if call.as_written and steps == len(parts) and can_repeat and not joins:
            args, kwargs = call.mapped(lambda x: parts.get(id(x), x).detach().clone())
            native = call.func(*args, **kwargs)
            assert_same(tensors_in(result), tensors_in(native), "`as_written`")


def assert_same(found, expected, what):
    assert len(found) == len(expected), f"{what}: {len(found)} items for {len(expected)}"
    for got, want in zip(found, expected, strict=True):
        if not isinstance(want, Tensor):
            assert got == want, f"{what}: {got} for {want}"
            continue
        assert (got.shape, got.dtype) == (want.shape, want.dtype), (
            f"{what}: {got.shape} {got.dtype} for {want.shape} {want.dtype}"
        )
        got, want = got.detach().to_dense(), want.detach().to_dense()
        if not torch.equal(got, want):
            assert want.is_floating_point() or want.is_complex(), f"{what}: {got} for {want}"
            tolerance = torch.finfo(want.dtype).eps ** 0.6
            scale = max(float(want.abs().nan_to_num(0, 0, 0).max()), 1)
            close = torch.allclose(got, want, tolerance, tolerance * scale, equal_nan=True)
            assert close, f"{what}: {got} for {want}"


def _leaves(arguments, gradients):
    def leaf(x):
        can_have_gradient = gradients and (x.is_floating_point() or x.is_complex())
        return x.detach().clone().requires_grad_(can_have_gradient)

    return tree_map_only(Tensor, leaf, arguments)


def _seed(result, rank, replicas):
    """This replica's part or term of a gradient for the result. It is exact in any type."""
    shape = shape_of(result)
    steps = torch.arange(3, shape.numel() + 3).view(shape)
    whole = ((steps * steps % 11 - 2) * 6 / 16).to(result.dtype)
    return shard.take(whole, rank) if (shard := shard_of(result)) else whole / replicas


def _gradients(results, leaves, rank=0, replicas=1):
    roots = [x for x in results if isinstance(x, Tensor) and x.requires_grad]
    wanted = [x for x in leaves if x.requires_grad]
    if not roots or not wanted:
        return [None] * len(wanted)
    seeds = [_seed(x, rank, replicas) for x in roots]
    return list(torch.autograd.grad(roots, wanted, seeds, allow_unused=True))


def _aliases(results, operands):
    return [
        [at for at, x in enumerate(operands) if storage_key(x) == storage_key(result)]
        if isinstance(result, Tensor) and result.numel()
        else None
        for result in results
    ]


def on_one_device(function, arguments, *, gradients=True):
    leaves = _leaves(arguments, gradients)
    given = tree_map_only(Tensor, Tensor.clone, leaves)
    results, operands = tree_leaves(function(*given)), tensors_in(given)
    found = _gradients(results, tensors_in(leaves))
    return Outcome(results, operands, found, _aliases(results, operands))


def _on_replica(view, function, arguments, placements, gradients):
    leaves = _leaves(arguments, gradients)
    flat, structure = tree_flatten(leaves)
    positions = [at for at, leaf in enumerate(flat) if isinstance(leaf, Tensor)]
    for number, at in enumerate(positions):
        whole, placement = flat[at], placements.get(number, DATA)
        if isinstance(placement, tuple):
            part = placement.take(whole, view.rank)
            dense = part.new_empty_strided(part.shape, strides_like(whole, part.shape))
            flat[at] = place(dense.copy_(part), placement)
            view.note_sharding(placement)
        else:
            flat[at] = place(whole.clone(), placement)
    given = tree_unflatten(flat, structure)
    view.draws.states = list  # Nothing draws here, and the threads share their generator's lock.
    view.recorder = witness = Witness(view)
    with view:
        results = tree_leaves(function(*given))
    gathers, steps = sum(view.findings.gathers.values()), view.nonlocal_events
    for x in tensors_in(results):
        assert placement_of(x) is not None, "a result has no placement"
        if shard := shard_of(x):
            assert x.size(shard.dim) == shard.outer * shard.sizes[view.rank], "a wrong placement"
    operands = tensors_in(given)
    # The view itself answers for writes through a gathered copy.
    aliases = [
        found if shard_of(x) or not steps else None
        for x, found in zip(results, _aliases(results, operands), strict=True)
    ]
    return Outcome(
        results,
        operands,
        _gradients(results, tensors_in(leaves), view.rank, view.size),
        aliases,
        [placement_of(x) for x in tensors_in(results)],
        gathers,
        steps,
        not witness.not_as_written,
        view.digest(),
    )


def on_shards(function, arguments, placements, rows, *, gradients=True):
    """Each replica's outcome. `placements` is by the tensors' order, and the rest are DATA."""
    return on_replicas(
        lambda view: _on_replica(view, function, arguments, placements, gradients), rows
    )


def _parts(wholes, found, rank):
    """What a replica should hold, given the placements that its tensors have."""
    assert len(found) == len(wholes), f"{len(found)} items for {len(wholes)}"
    parts = []
    for whole, x in zip(wholes, found, strict=True):
        if shard := shard_of(x):
            assert shape_of(x) == whole.shape, f"the shape {shape_of(x)} for {whole.shape}"
        parts.append(shard.take(whole, rank) if shard else whole)
    return parts


def compare(function, arguments, placements, rows, *, expected=None, gradients=True):
    """Assert that the replicas give one device's results, writes, aliases and gradients.

    It returns home's outcome.
    """
    expected = expected or on_one_device(function, arguments, gradients=gradients)
    outcomes = on_shards(function, arguments, placements, rows, gradients=gradients)
    home = outcomes[0]
    for rank, outcome in enumerate(outcomes):
        assert_same(outcome.results, _parts(expected.results, outcome.results, rank), "results")
        assert_same(outcome.operands, _parts(expected.operands, outcome.operands, rank), "operands")
        for found, want in zip(outcome.aliases, expected.aliases, strict=True):
            assert None in (found, want) or found == want, f"aliases: {found} for {want}"
        assert (outcome.digest, outcome.placements) == (home.digest, home.placements)
        assert (outcome.steps, outcome.as_written) == (home.steps, home.as_written)
        reached = [[x is not None for x in each.gradients] for each in (outcome, home)]
        assert reached[0] == reached[1], "the replicas' autograd graphs differ"
    for at, want in enumerate(expected.gradients):
        terms = [each.gradients[at] for each in outcomes if each.gradients[at] is not None]
        if want is None or not terms:
            given = terms if want is None else [want]
            assert not any(x.to_dense().any() for x in given), f"gradient {at} is missing"
        else:
            assert_same([sum(term.to_dense() for term in terms)], [want], f"gradient {at}")
    return home
