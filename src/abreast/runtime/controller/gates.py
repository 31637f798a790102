"""Lets the chains of one call share a backward pass.

Outputs that depend on different inputs get a chain each (see `autograd_node`), as when the model
maps a list of inputs to a list of outputs. A pass for each chain would cost a round trip and a
reduction of all the weights' gradients. So each chain ends at a *gate*, a node that leads to the
chain's own inputs and to one common gate for the weights:

    input 1 ──────────── gate ─ chain 1
    weights ─ gate ─┬─────┘
                    └─────┐
    input 2 ──────────── gate ─ chain 2

A chain only leaves its request at its gate. All gates are older than all chains, and autograd runs
the newest node that is ready, so the first gate to run finds every request and serves them in one
pass. That order saves time only: a gate whose request has not been served runs a pass of its own.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import torch_private
from abreast.runtime.controller.backward import BackwardRequest
from abreast.runtime.controller.missing_gradients import skip_missing_gradients_of

RunPass = Callable[[BackwardRequest], dict[int, Tensor]]
"""Runs a backward pass on the replicas, and returns the gradients by endpoint."""


class _Waiting(NamedTuple):
    """A chain's request that no pass has served yet."""

    request: BackwardRequest
    run_pass: RunPass


@dataclass
class _Traffic:
    """What one run of autograd's engine has left at the gates of a call."""

    waiting: dict["Gate", _Waiting] = field(default_factory=dict)
    gradients: dict[int, Tensor] = field(default_factory=dict)
    """By endpoint: what passes have computed, and no gate has returned to autograd yet."""


def gates(
    weights: Mapping[int, Tensor], inputs: Sequence[Mapping[int, Tensor]], home: torch.device
) -> list[tuple["Gate", Tensor]]:
    """Make a gate for each chain, with the empty tensor that the chain has to start from.

    Args:
        weights: The leaves that any chain may depend on, by endpoint.
        inputs: For each chain: its other inputs.
    """
    common = Gate(weights, None)
    # An output can need a gradient although no input does, so a dummy input ensures a node.
    dummy = torch.empty(0, device="cpu", requires_grad=True)
    token = common.attach(weights, dummy, home)
    made = [Gate(own, common) for own in inputs]
    return [(gate, gate.attach(own, token, home)) for gate, own in zip(made, inputs, strict=True)]


class Gate:
    """The autograd node through which some inputs of a call get their gradients.

    Args:
        common: The gate of the weights, or None for that gate itself.
    """

    def __init__(self, inputs: Mapping[int, Tensor], common: "Gate | None") -> None:
        self._devices = {i: x.device for i, x in inputs.items()}
        self._leaves = {i: x for i, x in inputs.items() if x.is_leaf}
        self._common = common
        self._runs: dict[int, _Traffic] = common._runs if common else {}
        """By the engine's id for each run. All gates of a call share this."""
        self._node: Callable[[], Any]
        """A weak reference to the autograd node. `attach` sets it."""

    def attach(self, inputs: Mapping[int, Tensor], earlier: Tensor, home: torch.device) -> Tensor:
        """Make the node, with an edge to each input and then one to `earlier`."""
        token: Tensor = _apply((self, home), *inputs.values(), earlier)
        self._node = weakref.ref(token.grad_fn)
        return token

    def postpone(self, request: BackwardRequest, run_pass: RunPass) -> None:
        """Keep the request of this gate's chain. The gate decides which gradients are wanted."""
        run_id = torch_private.current_backward()
        if run_id not in self._runs:
            self._runs[run_id] = _Traffic()
            torch_private.after_this_backward(functools.partial(self._runs.pop, run_id))
        self._runs[run_id].waiting[self] = _Waiting(request, run_pass)

    def backward(self) -> list[Tensor | None]:
        """Return the gradients of this gate's inputs, after a pass if its request still waits."""
        traffic = self._runs.get(torch_private.current_backward()) or _Traffic()
        if self in traffic.waiting:
            self._serve(traffic)
        gradients: list[Tensor | None] = []
        for endpoint, device in self._devices.items():
            gradient = traffic.gradients.pop(endpoint, None)
            if gradient is None and endpoint in self._leaves:
                skip_missing_gradients_of(self._leaves[endpoint])
            gradients.append(None if gradient is None else gradient.to(device))
        return gradients

    def _serve(self, traffic: _Traffic) -> None:
        """Run one pass for this gate's request, and for all others that can share it."""
        assert self._common is not None
        request, run_pass = traffic.waiting[self]
        # With `create_graph` the gradients get a node that leads back to their chain. One node for
        # several chains would lead a second derivative into inputs that it does not depend on.
        served = [self] if request.create_graph else [*traffic.waiting]
        requests = [traffic.waiting.pop(gate).request for gate in served]
        wanted = dict.fromkeys(i for gate in (self._common, *served) for i in gate._wanted())
        if not wanted:
            return
        merged = request._replace(
            grad_outputs={i: x for each in requests for i, x in each.grad_outputs.items()},
            with_inflow=[i for each in requests for i in each.with_inflow],
            wanted=[*wanted],
        )
        found = traffic.gradients
        for endpoint, gradient in run_pass(merged).items():
            found[endpoint] = found[endpoint] + gradient if endpoint in found else gradient

    def _wanted(self) -> list[int]:
        """List the inputs whose gradients the running backward needs."""
        if torch_private.backward_reaches_every_leaf():
            return [*self._devices]
        edges = zip(self._devices, self._node().next_functions, strict=False)
        return [i for i, (node, _) in edges if torch_private.backward_needs(node)]


class _GateNode(torch.autograd.Function):
    """A gate's node in the script's graph. Its output is an empty tensor."""

    @staticmethod
    def forward(ctx: Any, gate_and_home: tuple[Gate, torch.device], *inputs: Tensor) -> Tensor:
        ctx.gate, home = gate_and_home
        ctx.set_materialize_grads(False)
        # Autograd orders only the nodes of one device, so a gate has to be on that of its chain.
        return torch.empty(0, device=home)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        return None, *ctx.gate.backward(), None


_apply = torch_private.quick_apply(_GateNode)
