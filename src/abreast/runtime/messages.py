"""What the controller sends to the workers for a pass, and what each replica answers."""

import functools
import math
import pickle
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from abreast.balancing.clock import PhaseTime
from abreast.mirror.settings import Generators, Modes, ProcessEnvironment
from abreast.mirror.snapshot import Override
from abreast.regions.dispatch import Stage
from abreast.runtime.recipes import Recipe
from abreast.sharding.placement import Shard
from abreast.sharding.settings import ViewSettings
from abreast.torch_private import Backend
from abreast.transport import Transfer
from abreast.transport.communicator import Schedule
from abreast.transport.interface import ReductionKind

# Most parts of a message are the same in every step, and a lookup is far quicker than pickling.
pickled = functools.lru_cache(maxsize=256)(pickle.dumps)
unpickled = functools.lru_cache(maxsize=32)(pickle.loads)

NamedPlace = tuple[int, object, str]
"""The index of a holder in the snapshot, a key in that holder, and a name for messages."""


class Deferral(NamedTuple):
    """Which outputs stay on the replicas, apart from the large ones beside a loss."""

    positions: Sequence[int] = ()
    """Those at these positions in the results stay, if they are large and sharded."""
    too_large: float = math.inf
    """So does any sharded one of at least so many bytes."""
    is_replay: bool = False
    """Just the `positions` stay, whatever their placements are now."""


class ForwardOrders(NamedTuple):
    """What the controller has decided about a forward. Every replica gets the same."""

    method: str
    settings: ViewSettings
    cuts: Sequence[Shard | None]
    """For each tensor among the arguments: how it was sharded before it was sent, if it was."""
    editable: Mapping[int, tuple[int, ...] | None]
    """The tensors among the arguments that the forward may write to. See `replica.editable`."""
    stage: Stage
    excluded_modules: frozenset[int]
    """The modules that are too large to be regions, or only wrap another, by index."""
    exposed: frozenset[int]
    """The modules that can be reached in more ways than through one parent."""
    backends: Mapping[int, Backend]
    """The modules that the user has compiled."""
    begins_step: bool
    """CUDA graphs may reuse their outputs' memory, since no compiled call awaits its backward."""
    resources: Sequence[NamedPlace]
    """Where the model holds what workers lack, such as open files. Home must not use it either."""
    streams_weights: bool
    """The forward may start while weights are still arriving."""
    defers_beside_a_loss: bool
    """Large outputs beside a loss stay on the replicas."""
    deferral: Deferral
    quiet: bool
    """Home prints nothing, since this attempt is not the one that the script has asked for."""
    traced: bool
    """Home records which functions run. To prove regions, all replicas do."""
    rowwise: bool
    """An audit runs on the batch's first rows only. So the forward is stopped at an op that selects
    rows by index, since those rows may have been cut off."""


class BackwardOrders(NamedTuple):
    """What the controller has decided about a backward. Every replica gets the same.

    Tensors go by their numbers as endpoints of the replicas' graphs (see `replica.graph`).
    """

    roots: Sequence[int]
    """The endpoints that are given a `grad_output`."""
    with_inflow: Sequence[int]
    """The roots whose `grad_output` already includes what flows in from inside the call."""
    past_sum: Sequence[int]
    """The roots that are all-reduced sums, as a loss is. The pass starts at each replica's term
    instead, with the same `grad_output`, and so saves the collective of that sum's backward."""
    tracked: Sequence[int]
    """The roots whose `grad_output` needs a gradient itself."""
    buckets: tuple[tuple[int, ...], ...]
    """The weights whose gradients are reduced while the pass runs, in that order."""
    others: Sequence[int]
    """All other endpoints whose gradients are wanted."""
    hooked: Sequence[int]
    """The weights with hooks, which get the gradient of each nested backward separately."""
    uses_backward: bool
    """Replicas run `backward()`, which a reentrant checkpoint needs, and not `autograd.grad`."""
    retain_graph: bool
    create_graph: bool


class PassSetup(NamedTuple):
    """What a worker needs for any pass, and what seldom differs from the step before."""

    times_waits: bool
    """Whether waits for other replicas have to be timed separately, which takes events on a GPU."""
    schedule: Schedule
    """The collectives that the last such pass has made."""
    torch_modes: Modes
    environment: ProcessEnvironment | None
    """None for a backward that runs no code of the model's."""
    home: torch.device
    logs: bool
    """The script has set the `abreast` logger to `DEBUG`."""


class PassHeader(NamedTuple):
    """The part that the messages for a forward and a backward have in common."""

    timing_key: int
    setup: bytes
    """A pickled `PassSetup`."""
    generators: Generators | None
    threads: int
    broadcast: tuple[int, ...]
    """The buckets of read-only weights that are being broadcast."""
    stepped: tuple[int, ...]
    """The buckets of which the vote needs a digest, since the worker has stepped them itself."""
    transfer: bytes
    """A pickled `Transfer`: the writable weights, and then the message's own tensors."""


class ForwardMessage(NamedTuple):
    """Has a worker run the model's forward on its shard of the batch."""

    header: PassHeader
    call_key: int
    """The worker keeps the graph and the deferred outputs of this call under this key."""
    lineage_key: int
    plan_key: int
    region_resets: int
    """The worker forgets the plan's regions when this changes."""
    layout: bytes
    orders: bytes
    arguments: bytes
    """These three are pickled. The arguments lack their tensors, which are in the transfer."""


class BackwardWork(NamedTuple):
    """The part of a `BackwardMessage` that is the same in every steady step."""

    orders: BackwardOrders
    sent: tuple[bool, ...]
    """For each root: whether the transfer has a `grad_output` for it. If not, that is zero."""
    gradient_transfer: Transfer
    """The buckets' sizes and dtypes, and on the shared transport their place in shared memory."""
    kind: ReductionKind


class SumKeys(NamedTuple):
    """Names the entries of `worker.SUMS` that a reduction writes and reads."""

    result: int | None = None
    terms: int | None = None
    chunks: int | None = None
    """`result` is where a worker keeps the sums. `terms` and `chunks` name earlier gradients that
    it adds in first: unreduced ones, and those of a reduce-scatter."""


class BackwardMessage(NamedTuple):
    """Has a worker run a backward pass on a graph that it has kept."""

    header: PassHeader
    call_key: int
    work: bytes
    """A pickled `BackwardWork`."""
    sum_keys: SumKeys
    rebound: Sequence[int]
    """The weights whose `.data` was replaced since the forward. The transfer ends with those."""
    overrides: Sequence[Override]
    """What the script has changed in the model's Python state since the forward."""
    withheld: Sequence[NamedPlace]
    """Where it has put something that cannot be sent."""
    argument_changes: bytes
    """What it has changed in the containers among the arguments."""


class RecipeOrders(NamedTuple):
    """What the controller has decided about a recipe. Every replica gets the same."""

    recipe: Recipe
    settings: ViewSettings
    cuts: Sequence[Shard | None]
    """For each operand: how it was sharded before it was sent, if it was."""
    outputs: Sequence[int]
    """The endpoints of the outputs that the recipe reads."""
    first_endpoint: int
    """The number that its first result gets in the graph."""
    with_vote: bool
    """Small results travel with the vote."""
    schedule: Schedule


class RecipeMessage(NamedTuple):
    """Has a worker run a recipe on its parts of a call's deferred outputs."""

    key: int
    """The worker keeps the results' endpoints for as long as this key."""
    outputs_key: int
    graph_key: int | None
    """None if the results need no gradients."""
    orders: RecipeOrders
    transfer: Transfer
    """The operands."""


class Vote(NamedTuple):
    """A replica's vote on a pass that it has finished."""

    ops_digest: int = 0
    """A hash of the ops and regions that it ran, and of its outputs' placements, but of no tensor's
    values. All replicas have to agree on it."""
    payload: bytes = b""
    """A worker's parts of small outputs, if they travel with the vote."""
    phase_times: Sequence[PhaseTime] = ()
    """The times of a worker's earlier passes that its device has finished since its last vote."""
    weights_digest: int = 0
    """A worker's hash of the checksums of the buckets that it has stepped."""
