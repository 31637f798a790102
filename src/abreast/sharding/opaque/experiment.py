"""Tests whether an opaque kernel gives the same on the replicas' parts as on whole operands.

Its results and gradients have to agree, and must not change when the other replicas' rows hold
extreme values. `kernels` decides when to run this test, and keeps the verdict.
"""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast import torch_private
from abreast.sharding import collectives
from abreast.sharding.core import AroundBackward, ViewCore
from abreast.sharding.draws import generator_of
from abreast.sharding.opaque import synthetic
from abreast.sharding.opaque.synthetic import grad_output_for
from abreast.sharding.operands import map_operands, operands
from abreast.sharding.placement import Shard, shard_of
from abreast.sharding.settings import KernelProof
from abreast.sharding.torch_functions import Function, Kwargs


@contextlib.contextmanager
def without_effects(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Keep an experiment from moving generators, adding to a checkpoint, or giving warnings."""
    with contextlib.ExitStack() as stack:
        for generator in map(generator_of, {x.device for x in tensors}):
            stack.callback(generator.set_state, generator.get_state())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(np.errstate(all="ignore"))
        with torch.enable_grad(), torch_private.without_saved_tensor_hooks():
            yield


class _KernelRun(NamedTuple):
    """One call of a kernel, on leaves that are detached from the model's graph."""

    results: list[Tensor]
    leaves: list[Tensor]


class Experiment:
    """Tries a kernel on the operands of one call. Every replica makes one at the same point."""

    def __init__(
        self,
        view: ViewCore,
        kernel: Function,
        args: Sequence[object],
        kwargs: Kwargs,
        around_backward: AroundBackward | None,
    ) -> None:
        self._view = view
        self._kernel = kernel
        self._args = args
        self._kwargs = kwargs
        self._around_backward = around_backward or contextlib.nullcontext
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

    def _gradients(self, run: _KernelRun, grad_outputs: Sequence[Tensor]) -> list[Tensor | None]:
        """Run the backward of a kernel's call, and return the gradient of each operand."""
        differentiable = [i for i, x in enumerate(run.results) if x.requires_grad]
        if differentiable:
            roots = tuple(run.results[i] for i in differentiable)
            given = tuple(grad_outputs[i].clone() for i in differentiable)
            with self._around_backward():
                torch_private.run_backward(roots, given, None, retain_graph=False)
        return [leaf.grad for leaf in run.leaves]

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
            expected = self._gradients(whole, grad_outputs)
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
                found = self._gradients(local, parts)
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
            gradients = zip(self._gradients(run, grad_outputs), self._shards, strict=True)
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
