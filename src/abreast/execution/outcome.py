"""Puts the replicas' results together, if they agree on what the call did."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from abreast.execution.exchange import Exchange, Held
from abreast.execution.program import Program, Void
from abreast.execution.shard import Report
from abreast.execution.values import ports
from abreast.execution.values.ports import Port
from abreast.transport import Spec


@dataclass
class Outcome:
    """The results of a forward that every replica has finished, wherever they are."""

    rows: dict[int, int]
    reports: dict[int, Report]
    at_hand: dict[int, list[Tensor]]
    """By rank: home's own results, and those that came with a vote."""
    results: Held
    skeleton: Any
    layout: Any
    outputs: list[Port]
    tensors: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    """The outputs that have been gathered."""

    def gather(self, exchange: Exchange, wanted: Sequence[int]) -> None:
        remote: dict[int, dict[int, Spec]] = {rank: {} for rank in exchange.workers}
        for port in (self.outputs[at] for at in wanted):
            for rank, position in port.sources.items():
                if rank not in self.at_hand:
                    remote[rank][position] = self.reports[rank].specs[position]
        with torch.no_grad():
            parts = exchange.fetch(self.results.key, remote)
            for rank, results in self.at_hand.items():
                parts.update(((rank, at), result) for at, result in enumerate(results))
            for at in wanted:
                port = self.outputs[at]
                found = {rank: parts[rank, part] for rank, part in port.sources.items()}
                first = next(iter(found))
                on_host = self.reports[first].specs[port.parts[first]].on_host
                device = torch.device("cpu") if on_host else exchange.pool.devices[0]
                self.tensors[at] = port.combine(found, self.rows, device).detach()


def merge(
    program: Program, reports: dict[int, Report], rows: dict[int, int]
) -> tuple[Any, Any, list[Port]]:
    """The whole call's skeleton, its layout and its ports, if the shards agree."""
    if len({(report.digest, report.assigned) for report in reports.values()}) > 1:
        raise Void(
            "its shards make different calls, or pass different numbers to them",
            fix="Let no branch or number depend on which samples or process it runs with.",
        )
    skeletons = {rank: report.skeleton for rank, report in reports.items()}
    for candidate in program.results:
        if all(ports.matches(candidate, skeleton) for skeleton in skeletons.values()):
            merger = ports.Merger({rank: report.specs for rank, report in reports.items()}, rows)
            return merger.merge(candidate, skeletons), candidate, merger.ports
    raise Void("it returns or stores something that no rehearsal has seen")
