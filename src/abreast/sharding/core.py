"""The state of a view, and the operations that rules are made of: gather, distribute, choose, sum.

`View` adds the dispatch of ops on top. Rules see only this part, as `call.view`.

Nothing forces the replicas to run the same ops, so each keeps a *digest*: a hash of its ops, with
their operands and other arguments. The controller compares the digests at the vote.
"""

import contextlib
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from abreast import torch_private
from abreast.errors import user_line
from abreast.failures import NotShipped, Refusal, Remedy, Retry, setup_refusal
from abreast.sharding import collectives, kept
from abreast.sharding.aliases import Aliases
from abreast.sharding.collectives import Communicator
from abreast.sharding.draws import Draws
from abreast.sharding.flow import Flow
from abreast.sharding.operands import operands
from abreast.sharding.placement import (
    ATTRIBUTE,
    CONSTANT,
    DATA,
    Placement,
    Replicate,
    Shard,
    divide,
    place,
    shape_of,
    shard_of,
)
from abreast.sharding.settings import Findings, ViewSettings

T = TypeVar("T")

USES_AN_UNKNOWN_TENSOR = "uses a tensor that was made outside torch's Python API"


def refusal_for_unseen(what: str) -> Refusal:
    """Refuse a call that the view cannot follow. `what` says what the model does."""
    return Refusal(f"it {what}", user_line())


class RuleLog(Protocol):
    """What rules write down while a module is being proven to be a region."""

    batchnorm_counts: list[tuple[int, ...]]
    """For each BatchNorm that summed its statistics over the replicas: every replica's count."""
    parts: dict[int, Tensor]
    """By the id of a replicated tensor: the part that `distribute` has just taken of it."""


AroundBackward = Callable[[], contextlib.AbstractContextManager[None]]
"""Makes the context that surrounds each backward within a kernel's experiment."""


class ProofGuards(Protocol):
    """Watches the Python state that opaque kernels read. See `regions/kernel_guards.py`."""

    def proving(
        self, kind: str, kernel: object
    ) -> contextlib.AbstractContextManager[AroundBackward]:
        """Surround the experiment that proves a kernel."""

    def drop_if_stale(self, kind: str) -> bool:
        """Drop a kernel's proofs if they no longer hold, and return whether that is so."""

    def note_on_parts(self, kind: str) -> None:
        """Record that a kernel runs on parts, and so will its backward."""


class ViewCore(TorchFunctionMode):
    """All of a `View` but its `__torch_function__`.

    Args:
        weight_positions: By id. Weights are replicated, with no placement attached.
        read_only_storages: For each storage of a read-only weight, the weight's position.
    """

    def __init__(
        self,
        settings: ViewSettings,
        comm: Communicator,
        device: torch.device,
        weight_positions: Mapping[int, int] | None = None,
        read_only_storages: Mapping[int, int] | None = None,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.comm = comm
        self.rank, self.size = comm.rank, comm.size
        self.rows = settings.rows
        self.device = device
        self.device_type = device.type  # Torch formats this string anew for each read.
        self.weight_positions = weight_positions or {}
        self.aliases = Aliases(read_only_storages or {})
        self.draws = Draws(
            comm.rank, device, exact=settings.exact_random, same_gpu_model=settings.same_gpu_model
        )

        # Set by the runtime, before or during a pass
        self.arguments: Mapping[int, int] = {}
        """The positions of the call's tensor arguments, by id."""
        self.used: list[int] | None = None
        """If this is a list, the position of each weight is appended when an op uses it."""
        self.has_bundles = False
        """Whether some stand-ins are not leaves, since one autograd node makes several of them."""
        self.has_history: Collection[int] = ()
        """The ids of the arguments and weights whose autograd history lies outside the call."""
        self.recorder: RuleLog | None = None
        self.before_use: Callable[[Iterable[Tensor]], None] | None = None
        """While weights are still being broadcast: waits for those among an op's operands."""
        self.time_redundant_op: Callable[[str], contextlib.AbstractContextManager[None]] | None = (
            None
        )
        """If set, times each large op that every replica repeats, for the report."""
        self.kernel_guards: ProofGuards | None = None
        """Set on home only."""
        self.in_backward = False

        # What the pass has done so far
        self.findings = Findings()
        self.flow = Flow(self.weight_positions)
        self.nonlocal_events = 0
        """Counts all that a region cannot do: to communicate, to shard, or to read a value."""
        self.local_batchnorms = 0
        """Counts the layers that normalised with this replica's own statistics."""
        self.values_read = 0
        """A hash of the values that Python has read, which its later branches may depend on."""
        self.ops_run = 0
        self.op_name = "an output"
        """The latest op, which the report names as the cause of a gather."""

        # For code that the mode cannot see into
        self.unsharded_depth = 1 if comm.size == 1 else 0
        """The depth of `unsharded` blocks, inside which every tensor is replicated."""
        self.failure_for_unseen: Callable[[str], BaseException] = refusal_for_unseen
        """Makes the exception for code that used a shard, or may have, outside the mode."""
        self.applications: list[Any] = []
        """The calls of Functions whose `forward` has run and whose `setup_context` is about to."""

        self._digest_items: list[object] = []
        """What has yet to be hashed: ops' names, their arguments other than tensors, and facts."""
        self._digest = 0
        self._turn = 0
        self._first_node = torch_private.next_node_number()
        """Autograd nodes with a lower number were made before this pass."""
        self._names_devices = self.device_type != "cpu" or settings.home.type != "cpu"
        """Whether a device that the model's code names may have to be rewritten."""
        self._knows_batch_dim = False
        """Whether an op that can be sharded along only one dimension has chosen a shard."""

    def begin(self) -> None:
        """Start a pass, with an empty digest.

        Call it on the thread that runs the pass, since each thread numbers its own autograd nodes.
        """
        self._first_node = torch_private.next_node_number()
        self._digest = 0
        self._digest_items = []
        self.flow = Flow(self.weight_positions)

    def end(self) -> None:
        """Finish a pass: leave the private random streams, and drop what only the pass needed."""
        self.draws.rejoin()
        self.aliases.gathered.clear()
        self.before_use = self.time_redundant_op = self.kernel_guards = self.used = None

    def digest(self) -> int:
        """Return the hash of the ops so far, which must be the same on every replica."""
        path = repr((self._digest_items, self.flow.operands))
        self._digest = zlib.crc32(path.encode(), self._digest)
        self._digest_items.clear()
        self.flow.operands.clear()
        return self._digest

    def add_to_digest(self, fact: object) -> None:
        """Add something to the digest that the replicas have to agree on."""
        self._digest_items.append(fact)

    def note_region(self, index: int, given: Sequence[Tensor]) -> None:
        """Add a module that runs with the view off to the digest."""
        self._digest_items.append(index)
        self.flow.use(given)

    def require_leaves(self) -> None:
        """Make sure that the weights are leaves of the graph, as they are on one device.

        Call it before anything that could tell the difference. If they are not, the pass is
        repeated with stand-ins that are leaves.
        """
        self.findings.needs_leaves = True
        if self.has_bundles:
            raise Retry(Remedy.NO_BUNDLES)

    def note_python_in_backward(self) -> None:
        """Record that the backward will run the model's code: a Function, hook or checkpoint."""
        self.require_leaves()
        self.findings.backward_runs_code = True

    # Tensors that the view has not made

    def placement(self, tensor: Tensor) -> Placement:
        """Return a tensor's placement. A tensor that has none attached goes through `admit`."""
        return getattr(tensor, ATTRIBUTE, None) or self.admit(tensor)

    def admit(self, tensor: Tensor) -> Placement:
        """Return the placement of a tensor that has none attached, or stop the pass.

        Such a tensor is a weight, or was made where the mode could not see. In the second case it
        is known to be replicated only if the code that made it cannot have read a shard.
        """
        if id(tensor) in self.weight_positions:
            return CONSTANT
        if (name := kept.name_of(tensor)) is not None:
            if not self.in_backward:
                raise NotShipped(name)
            if self.size > 1:  # It is too late to send it, so home has to repeat the call alone.
                raise Refusal(f"its backward reads `{name}`, from an earlier call", user_line())
        if isinstance(tensor, Parameter):
            raise setup_refusal(
                "creates a parameter, or uses one from outside the model", user_line()
            )
        if tensor.requires_grad and torch_private.predates(tensor, self._first_node):
            raise Refusal(
                "it uses a tensor that needs a gradient, and that is neither an argument nor "
                "an attribute of the model",
                user_line(),
            )
        if self.findings.batch_sharding is not None and not self.unsharded_depth:
            self.unseen(USES_AN_UNKNOWN_TENSOR)
        if self.before_use is not None:
            raise Retry(Remedy.AWAIT_WEIGHTS)
        self.require_leaves()
        self.findings.saw_unknown = True
        self.nonlocal_events += 1
        return DATA

    def unseen(self, what: str) -> NoReturn:
        """Stop the pass, because the model did something that the view cannot follow."""
        raise self.failure_for_unseen(what)

    @contextlib.contextmanager
    def unsharded(self) -> Iterator[None]:
        """Shard nothing in the block, which runs code that the mode cannot see into.

        The caller has gathered that code's operands.
        """
        if self.before_use is not None:
            raise Retry(Remedy.AWAIT_WEIGHTS)
        self.require_leaves()
        self.nonlocal_events += 1
        self.unsharded_depth += 1
        try:
            yield
        finally:
            self.unsharded_depth -= 1

    def replicated(self, result: T, kind: Replicate = DATA) -> T:
        """Mark the new tensors in a result as replicated."""
        for tensor in operands(result):
            if not hasattr(tensor, ATTRIBUTE) and id(tensor) not in self.weight_positions:
                setattr(tensor, ATTRIBUTE, kind)
        return result

    # What rules are made of

    def gather(self, tensor: Tensor, *, fresh: bool = False) -> Tensor:
        """Return the whole tensor.

        The copy may be shared with other ops, so ask for a `fresh` one in order to write to it.
        """
        if (shard := shard_of(tensor)) is None:
            return tensor
        self.nonlocal_events += 1
        needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
        if not fresh:
            for known, copy in self.aliases.gathered:
                if known is tensor and copy.requires_grad == needs_gradient:
                    return copy
        copy = collectives.AllGather.apply(tensor, shard, self.comm)
        if type(copy) is not type(tensor):
            copy = copy.as_subclass(type(tensor))
            vars(copy).update(vars(tensor))
        place(copy, DATA)
        self.findings.gather_count += 1
        if self.rank == 0:
            self.findings.gathers[self.op_name, user_line()] += copy.nbytes
        if not fresh:
            self.aliases.gathered.append((tensor, copy))
        return copy

    def distribute(self, tensor: Tensor, shard: Shard) -> Tensor:
        """Return the tensor with this placement. Only a tensor sharded another way is gathered."""
        if getattr(tensor, ATTRIBUTE, None) == shard:
            return tensor
        self.nonlocal_events += 1
        whole = self.gather(tensor)
        if whole.shape[shard.dim] != shard.length:  # A narrower part would hide the user's mistake.
            raise RuntimeError(
                f"expected size {shard.length} in dimension {shard.dim}, got {tuple(whole.shape)}"
            )
        if id(tensor) in self.arguments:
            self.findings.split_arguments.setdefault(self.arguments[id(tensor)], shard)
        self.aliases.note_sharded_view(whole)
        self.note_sharding(shard)
        part = place(shard.take(whole, self.rank), shard)
        if self.recorder is not None and whole is tensor:
            self.recorder.parts[id(tensor)] = part
        return part

    def note_sharding(self, shard: Shard) -> None:
        """Record a new sharding, as opposed to one that a result inherits from an operand."""
        if self.findings.batch_sharding is None:
            self.findings.batch_sharding = shard
        self.findings.used_workers |= any(shard.sizes[1:])

    def choose(self, tensor: Tensor, dims: Sequence[int]) -> Shard | None:
        """Choose how a heavy op shards an operand, given the dimensions that it can work along.

        Every choice gives the right numbers, so a poor one costs only time. Returns None if
        sharding is not worth it.
        """
        current = getattr(tensor, ATTRIBUTE, CONSTANT)
        if type(current) is Shard and current.dim in dims:
            return current
        if self.unsharded_depth or not dims:
            return None
        if type(current) is not Shard and (tensor.layout != torch.strided or not tensor.numel()):
            return None
        shape, batch = shape_of(tensor), sum(self.rows)
        order = sorted(dims, key=lambda dim: dim != self.settings.dim)
        if current is CONSTANT:  # A constant is worth sharding only if it looks like the batch.
            found = [dim for dim in order[:1] if shape[dim] == batch]
        else:  # From the likeliest batch dimension down to any that can be split at all.
            found = [dim for dim in order if shape[dim] == batch]
            found += [dim for dim in order if shape[dim] and shape[dim] % batch == 0]
            found += [dim for dim in order if shape[dim] >= self.size]
            found += [dim for dim in order if shape[dim] > 1]
        if not found:
            return None
        shard = Shard(found[0], 1, divide(shape[found[0]], self.rows))
        if type(current) is Shard and len(dims) == 1 and not self._knows_batch_dim:
            # Earlier ops could take any dimension, whereas this op shows which one is the batch.
            self.findings.batch_sharding, self.findings.split_arguments = shard, {}
        self._knows_batch_dim |= len(dims) == 1
        return shard

    def in_turn(self, dim: int) -> Shard:
        """Return a shard that gives a dimension of size 1 to the next replica in rotation.

        This spreads the work of a model that loops over a list of images, one at a time.
        """
        owner = self._turn % self.size
        self._turn += 1
        return Shard(dim, 1, tuple(int(rank == owner) for rank in range(self.size)))

    def sum(self, term: Tensor) -> Tensor:
        """Add up every replica's partial result, and return the sum, replicated."""
        self.nonlocal_events += 1
        return place(collectives.all_reduce(term, self.comm), DATA)

    def stack(self, term: Tensor) -> Tensor:
        """Return every replica's partial result, stacked along a new first dimension."""
        self.nonlocal_events += 1
        shard = Shard(0, 1, (1,) * self.size)
        return place(collectives.AllGather.apply(term.unsqueeze(0), shard, self.comm), DATA)

    def counts(self, count: int) -> tuple[int, ...]:
        """Return every replica's count, such as the number of rows that a mask has selected."""
        self.nonlocal_events += 1
        found = tuple(self.comm.meet("counts", count))
        self.values_read = hash((self.values_read, found))
        return found
