"""Runs a few rows whole and split, and compares results, buffers and gradients.

This catches what a trace cannot see: mixing in Python, in an extension, or in a backward written by
hand. Weights that are all alike, such as a gate at zero, are perturbed so that they hide nothing.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from abreast.execution.job import Job, writable_buffers
from abreast.execution.outcome import merge
from abreast.execution.program import Program, Script
from abreast.execution.replica import Pass, Replica
from abreast.execution.state.settings import Generators
from abreast.execution.values import layout, ports, tree
from abreast.planning import assembly, comparison
from abreast.planning.comparison import Run
from abreast.planning.lockstep import Lockstep
from abreast.transport.interface import Summation


class _Sketches(Summation):
    def __init__(self) -> None:
        self.sums: dict[Any, Tensor] = {}

    def add(self, position: int, gradient: Tensor) -> None:
        self.sums[position] = comparison.sketch(gradient) + self.sums.get(position, 0)

    def drain(self) -> None:
        pass

    def totals(self, added: Mapping[int, Iterable[int]]) -> dict[int, Tensor]:
        return self.sums


@dataclasses.dataclass
class LocalRun:
    """A call on the controller alone, whole or as two replicas, with nothing left behind."""

    job: Job
    inputs: Any
    program: Program
    script: Script
    weights: Mapping[int, Tensor] = dataclasses.field(default_factory=dict)
    """Stand-ins for some of the model's tensors."""
    keeps_graph: bool = True
    differentiates: bool = True

    def run(self, counts: Sequence[int]) -> Run:
        job, rows = self.job, dict(enumerate(counts))
        program = self.program if len(rows) > 1 else assembly.undivided(self.program)
        seat = job.seat(
            sum(counts), checking=True, script=self.script, keeps_graph=self.keeps_graph
        )
        buffers = writable_buffers(job.snapshot) if program.writes_buffers else []
        replicas, shards, copies = {}, {}, {}
        for rank, span in ports.spans(rows).items():
            place = seat._replace(start=span.start, stop=span.stop)
            replicas[rank] = Replica(job.snapshot, program, place, rank, len(rows))
            shards[rank] = job.shard(self.inputs, place).mapped(job.at_home)
            copies[rank] = {at: job.snapshot.tensors[at].clone() for at in buffers}

        def forward(rank: Any, link: Any) -> Any:
            stand_ins = {**self.weights, **copies[rank]}
            return replicas[rank].forward(link, rank, -1, job.method, shards[rank], stand_ins)

        reports = dict(enumerate(self._together(forward, len(rows))))
        skeleton, _, outputs = merge(self.program, reports, rows)
        results = {}
        for at, port in enumerate(outputs):
            parts = {
                rank: replicas[rank].shard.results[part] for rank, part in port.sources.items()
            }
            results[at] = port.combine(parts, rows, next(iter(parts.values())).device)
        gradients: dict[Any, Tensor] = {}
        if self.differentiates and any(report.strands for report in reports.values()):
            skeletons = {rank: shard.skeleton for rank, shard in shards.items()}
            first = len(job.snapshot.tensors)
            inputs = ports.input_ports(self.inputs, job.arguments, skeletons, rows, first)
            seeds = ports.deal(outputs, _seeds(results), rows)
            gradients = self._backward(replicas, seeds, inputs, rows)
        return Run(skeleton, results, [*copies[0].values()], gradients)

    def _together(self, part: Any, count: int) -> list[Any]:
        lockstep = Lockstep(self.job.snapshot, self.job.home)
        parts = [functools.partial(part, rank, lockstep) for rank in range(count)]
        with Generators.preserved(self.job.home):
            return lockstep.run(parts) if count > 1 else [parts[0]()]

    def _backward(
        self,
        replicas: Mapping[int, Replica],
        seeds: Mapping[int, Mapping[int, Tensor | None]],
        inputs: Sequence[tuple[Tensor, ports.Port]],
        rows: dict[int, int],
    ) -> dict[Any, Tensor]:
        sketches, weights = _Sketches(), range(len(self.job.snapshot.tensors))

        def backward(rank: Any, link: Any) -> dict[int, Tensor]:
            graph, given = replicas[rank].shard.graph, seeds[rank]
            seeded = {root: seed for root, seed in given.items() if seed is not None}
            task = Pass([*given], [*seeded], weights, range(len(graph.leaves)), True, False, False)
            with torch.autocast(self.job.home.type, enabled=False):
                return replicas[rank].backward(
                    link, rank, -1, graph, task, [*seeded.values()], {}, sketches
                )[1]

        others = dict(enumerate(self._together(backward, len(rows))))
        for leaf, sparse in (item for found in others.values() for item in found.items()):
            if leaf in weights:
                sketches.add(leaf, sparse)
        for at, (_, port) in enumerate(inputs):
            parts = {r: others[r][leaf] for r, leaf in port.parts.items() if leaf in others[r]}
            if parts:
                sketches.sums["input", at] = port.combine(parts, rows, self.job.home)
        return sketches.sums

    def jittered(self, eps: float) -> "LocalRun":
        generator = torch.Generator().manual_seed(0)

        def jitter(tensor: Tensor) -> Tensor:
            dense = tensor.is_floating_point() and not tensor.is_sparse
            return comparison.jittered(tensor, eps, generator) if dense else tensor

        weights = {
            at: _like(tensor, jitter(self.weights.get(at, tensor).detach()))
            for at, tensor in enumerate(self.job.snapshot.tensors)
            if isinstance(tensor, nn.Parameter)
        }
        job = dataclasses.replace(self.job, arguments=tree.map_tensors(self.job.arguments, jitter))
        return dataclasses.replace(self, job=job, weights=weights)


def _like(parameter: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, parameter.requires_grad)


def _seeds(results: Mapping[int, Tensor]) -> dict[int, Tensor]:
    seeds = {}
    for at, result in results.items():
        if result.is_floating_point() or result.is_complex():
            generator = torch.Generator().manual_seed(result.numel())
            noise = torch.rand(result.shape, generator=generator, dtype=torch.float32, device="cpu")
            seeds[at] = noise.sub_(0.3).to(result.device, result.dtype)
    return seeds


def perturbed(job: Job, inputs: Any) -> tuple[Job, dict[int, Tensor]]:
    """Arguments whose rows differ, and stand-ins for the weights that are all one value."""
    generator = torch.Generator().manual_seed(0)

    def varied(tensor: Tensor) -> Tensor:
        noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float32, device="cpu")
        noise = noise.to(tensor.device, tensor.dtype)
        return tensor * (1 - 0.2 * noise) + 0.1 * noise

    def is_flat(tensor: Tensor) -> bool:
        usable = tensor.is_floating_point() and tensor.numel() > 0
        return usable and bool(tensor.flatten()[0] == tensor.flatten()[-1])

    cut = {id(part) for place, part in layout.places(inputs, job.arguments) if place is not None}
    arguments = tree.map_tensors(
        job.arguments, lambda x: varied(x) if id(x) in cut and is_flat(x) else x
    )
    weights = {
        at: _like(tensor, varied(tensor.detach()))
        for at, tensor in enumerate(job.snapshot.tensors)
        if isinstance(tensor, nn.Parameter) and is_flat(tensor.detach())
    }
    return dataclasses.replace(job, arguments=arguments), weights


def check(local: LocalRun, counts: Sequence[int], eps: float) -> str | None:
    """What differs between the whole run and the one with shards of these sizes."""
    everything = [sum(counts)]
    whole, split = local.run(everything), local.run(counts)
    return comparison.difference(whole, split, eps, lambda: local.jittered(eps).run(everything))
