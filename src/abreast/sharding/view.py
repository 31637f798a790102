"""The view: a torch function mode under which every replica sees the whole batch.

    op ─ has it a rule for these placements? ─ yes ─ run it on the local parts
                                             └ no ── gather its operands, and run it whole

Shapes, lengths and Python values are one device's, so the model's code takes one device's path on
every replica. A missing rule costs time, never a number.
"""

import contextlib
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from abreast import torch_private
from abreast.errors import user_line
from abreast.failures import Refusal, Remedy, Retry, sets_up
from abreast.sharding import collectives, devices
from abreast.sharding.aliases import Aliases
from abreast.sharding.call import Call, operands, scan
from abreast.sharding.collectives import Link
from abreast.sharding.draws import Draws
from abreast.sharding.flow import Flow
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
from abreast.sharding.replicated import run_gathered, run_replicated
from abreast.sharding.rules import OPS, Function, Op, op_of
from abreast.sharding.settings import Findings, Settings

_NO_KEYWORDS: dict[str, Any] = {}


class Recorder(Protocol):
    """Is told of each op while a module is being proven to be a region."""

    joins: list[tuple[int, ...]]
    parts: dict[int, Tensor]

    def note(
        self, call: Call, constants: list[object], result: Any, written: Sequence[Tensor]
    ) -> None: ...

    def note_query(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None: ...

    def renumber(self, tensor: Tensor) -> None: ...


class View(TorchFunctionMode):
    """One replica's view of one call. It lives on for the model's code in the backward pass.

    Args:
        state: By id, the positions of the model's tensors, which are replicated without a mark.
        weights: For each storage of the model that has no backup, the number of its tensor.
    """

    def __init__(
        self,
        settings: Settings,
        link: Link,
        device: torch.device,
        state: Mapping[int, int] | None = None,
        weights: Mapping[int, int] | None = None,
    ) -> None:
        super().__init__()
        self.settings, self.link, self.device, self.state = settings, link, device, state or {}
        self.device_type = device.type  # Torch formats this string anew for each read.
        self.rank, self.size, self.rows = link.rank, link.size, settings.rows
        self.aliases, self.findings = Aliases(weights or {}), Findings()
        self.draws = Draws(link.rank, device, exact=settings.exact_random, alike=settings.alike)
        self.arguments: Mapping[int, int] = {}
        """The positions of the call's tensor arguments, by id."""
        self.used: list[int] | None = None
        """Set to a list, it is filled with the positions of the weights as ops use them."""
        self.has_bundles = False
        """Some of the weights that the model is given are not leaves."""
        self.has_history: Collection[int] = ()
        """The ids of the arguments and model tensors whose history lies outside the call."""
        self.applications: list[Any] = []
        """Functions whose `forward` has run and whose `setup_context` is about to."""
        self.recorder: Recorder | None = None
        self.before_use: Callable[[Iterable[Tensor]], None] | None = None
        """Is shown each op's operands while weights are still on their way."""
        self.time_repeated: Callable[[str], contextlib.AbstractContextManager[None]] | None = None
        self.whole_depth = int(link.size == 1)
        """Above 0, nothing is sharded, and so any tensor is known to be replicated."""
        self.blame: Callable[[str], BaseException] = lambda what: Refusal(what, user_line())
        """Gives the failure for code that used a shard, or may have, outside the mode."""
        self.in_backward = False
        self.collective_steps = 0
        """Counts all that a region cannot do: communication, sharding, reading values."""
        self.inexact_steps = 0
        """Counts the layers that normalised with this replica's own statistics."""
        self.values_read = 0
        """A hash of the values that Python has read, which its later branches may depend on."""
        self.op_name, self.ops_run = "an output", 0
        self._constants: list[object] = []
        self.flow = Flow(self.state)
        self._digest = self._turn = 0
        self._first_node = torch_private.next_node_number()
        self._names_devices = self.device_type != "cpu" or settings.home.type != "cpu"
        self._first_is_settled = False

    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        op, kwargs = OPS.get(func) or op_of(func), kwargs or _NO_KEYWORDS
        if op.query is not None:
            if self.recorder is not None:
                self.recorder.note_query(op, args, kwargs)
            return op.query(self, func, args, kwargs)
        tensors: list[Tensor] = []
        constants = self._constants
        start = len(constants)
        constants.append(op.name)
        scan(args, tensors, constants)
        if kwargs:
            constants += kwargs
            scan(kwargs.values(), tensors, constants)
        sharded, kind = False, CONSTANT
        for tensor in tensors:
            placement = getattr(tensor, ATTRIBUTE, None) or self.admit(tensor)
            if placement is DATA:
                kind = DATA
            elif placement is not CONSTANT:
                sharded = True
            elif isinstance(tensor, Parameter):
                if self.used is not None and (position := self.state.get(id(tensor))) is not None:
                    self.used.append(position)
                if op.rule is None and tensor.requires_grad:
                    self.require_leaves()
        call = Call(self, op, func, args, kwargs, tensors)
        self.op_name, self.ops_run = op.name, self.ops_run + 1
        if self._names_devices:
            devices.keep_on_own_device(call)
        if self.before_use is not None:
            self.before_use(tensors)
        if op.rule is None and torch_private.is_custom_op(func):
            self.require_leaves()  # Its backward may write over a gradient that a weight shares.
        may_write = op.in_place or bool(kwargs) or op.rule is None
        if targets := call.targets() if may_write else ():
            self.aliases.before_write(targets)
        described = constants[start:] if self.recorder is not None else None

        result: Any = NotImplemented
        try:
            if op.rule is not None and (sharded or op.always) and "out" not in kwargs:
                result = op.rule(call)
            if result is NotImplemented:
                result = run_gathered(call) if sharded else run_replicated(call, kind)
        except Exception:  # The model may catch it, and then all replicas have to.
            self.note("an error")
            raise
        self.flow.note(op.name, tensors, result)

        if targets:
            self.aliases.after_write(self, targets)
            if sharded or kind is DATA:
                _mark_as_data(targets)
        if described is not None and self.recorder is not None:
            self.recorder.note(call, described, result, targets)
        if len(constants) > 4096:
            self.digest()
        return result

    def begin(self) -> None:
        """Before each pass, on the thread that runs it."""
        self._first_node, self._digest = torch_private.next_node_number(), 0
        self._constants, self.flow = [], Flow(self.state)

    def end(self) -> None:
        self.draws.rejoin()
        self.aliases.gathered.clear()
        self.before_use = self.time_repeated = self.used = None

    def digest(self) -> int:
        """A hash of the ops so far, with their constants and operands. All replicas must agree."""
        path = repr((self._constants, self.flow.operands))
        self._digest = zlib.crc32(path.encode(), self._digest)
        self._constants.clear()
        self.flow.operands.clear()
        return self._digest

    def note(self, fact: object) -> None:
        """Add something to the digest that the replicas have to agree on."""
        self._constants.append(fact)

    def note_region(self, index: int, given: Sequence[Tensor]) -> None:
        """Add a module that runs with the view off to the digest."""
        self._constants.append(index)
        self.flow.use(given)

    def require_leaves(self) -> None:
        """Before anything for which it may matter that a weight is a leaf of the graph."""
        self.findings.needs_leaves = True
        if self.has_bundles:
            raise Retry(Remedy.NO_BUNDLES)

    def note_python_in_backward(self) -> None:
        """The backward pass will run code of the model's: a Function, a hook or a checkpoint."""
        self.require_leaves()
        self.findings.runs_python = True

    # Tensors that the view has not made

    def placement(self, tensor: Tensor) -> Placement:
        return getattr(tensor, ATTRIBUTE, None) or self.admit(tensor)

    def admit(self, tensor: Tensor) -> Placement:
        """The placement of a tensor that has none attached, if it is certain to be replicated."""
        if id(tensor) in self.state:
            return CONSTANT
        if isinstance(tensor, Parameter):
            raise sets_up("creates a parameter, or uses one from outside the model", user_line())
        if tensor.requires_grad and torch_private.predates(tensor, self._first_node):
            raise Refusal(
                "it uses a tensor that needs a gradient, and that is neither an argument nor "
                "an attribute of the model",
                user_line(),
            )
        if self.findings.first is not None and not self.whole_depth:
            self.unseen("uses a tensor that was made outside torch's Python API")
        if self.before_use is not None:
            raise Retry(Remedy.AWAIT_WEIGHTS)
        self.require_leaves()
        self.findings.saw_unknown = True
        self.collective_steps += 1
        return DATA

    def unseen(self, what: str) -> NoReturn:
        raise self.blame(f"it {what}")

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """For code that the mode cannot see into, and whose operands have been gathered."""
        if self.before_use is not None:
            raise Retry(Remedy.AWAIT_WEIGHTS)
        self.require_leaves()
        self.collective_steps += 1
        self.whole_depth += 1
        try:
            yield
        finally:
            self.whole_depth -= 1

    def replicated(self, result: Any, kind: Replicate = DATA) -> Any:
        """Mark the new tensors in a result as replicated."""
        for tensor in operands(result):
            if not hasattr(tensor, ATTRIBUTE) and id(tensor) not in self.state:
                setattr(tensor, ATTRIBUTE, kind)
        return result

    # What rules are made of

    def gather(self, tensor: Tensor, *, fresh: bool = False) -> Tensor:
        """The whole tensor. Unless it is `fresh`, the copy may be in use and is not for writing."""
        if (shard := shard_of(tensor)) is None:
            return tensor
        self.collective_steps += 1
        needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
        for known, copy in () if fresh else self.aliases.gathered:
            if known is tensor and copy.requires_grad == needs_gradient:
                return copy
        copy = collectives.AllGather.apply(tensor, shard, self.link)
        copy = place(copy if type(copy) is type(tensor) else copy.as_subclass(type(tensor)), DATA)
        self.findings.gather_count += 1
        if self.rank == 0:
            self.findings.gathers[self.op_name, user_line()] += copy.nbytes
        if not fresh:
            self.aliases.gathered.append((tensor, copy))
        return copy

    def distribute(self, tensor: Tensor, shard: Shard) -> Tensor:
        """The tensor with this placement. Only one that is sharded otherwise has to move."""
        if getattr(tensor, ATTRIBUTE, None) == shard:
            return tensor
        self.collective_steps += 1
        whole = self.gather(tensor)
        if whole.shape[shard.dim] != shard.length:  # A narrower part would hide the user's mistake.
            raise RuntimeError(
                f"expected size {shard.length} in dimension {shard.dim}, got {tuple(whole.shape)}"
            )
        if id(tensor) in self.arguments:
            self.findings.split_arguments.setdefault(self.arguments[id(tensor)], shard)
        self.aliases.note_cut(whole)
        self.note_sharding(shard)
        part = place(shard.take(whole, self.rank), shard)
        if self.recorder is not None and whole is tensor:
            self.recorder.parts[id(tensor)] = part
        return part

    def note_sharding(self, shard: Shard) -> None:
        """To be called for a shard that is made from no other."""
        self.findings.first = self.findings.first or shard
        self.findings.shared |= any(shard.sizes[1:])

    def choose(self, tensor: Tensor, dims: Sequence[int]) -> Shard | None:
        """How a heavy op should shard an operand, given the dimensions that it can work along.

        Any choice is exact. None means that sharding is not worth it.
        """
        current = getattr(tensor, ATTRIBUTE, CONSTANT)
        if type(current) is Shard and current.dim in dims:
            return current
        if self.whole_depth or not dims:
            return None
        if type(current) is not Shard and (tensor.layout != torch.strided or not tensor.numel()):
            return None
        shape, batch = shape_of(tensor), sum(self.rows)
        order = sorted(dims, key=lambda dim: dim != self.settings.dim)
        found = [
            dim for dim in (order[:1] if current is CONSTANT else order) if shape[dim] == batch
        ]
        if current is not CONSTANT:
            found += [dim for dim in order if shape[dim] and shape[dim] % batch == 0]
            found += [dim for dim in order if shape[dim] >= self.size]
            found += [dim for dim in order if shape[dim] > 1]
        if not found:
            return None
        shard = Shard(found[0], 1, divide(shape[found[0]], self.rows))
        if type(current) is Shard and len(dims) == 1 and not self._first_is_settled:
            # The first op took any dimension, and this one shows which is the batch.
            self.findings.first, self.findings.split_arguments = shard, {}
        self._first_is_settled |= len(dims) == 1
        return shard

    def in_turn(self, dim: int) -> Shard:
        """For a dimension of size 1, as of each image in a list: the next replica takes it."""
        owner, self._turn = self._turn % self.size, self._turn + 1
        return Shard(dim, 1, tuple(int(rank == owner) for rank in range(self.size)))

    def sum(self, term: Tensor) -> Tensor:
        """Join the replicas' partial results by adding them."""
        self.collective_steps += 1
        return place(collectives.all_reduce(term, self.link), DATA)

    def stack(self, term: Tensor) -> Tensor:
        """Every replica's partial result, along a new first dimension."""
        self.collective_steps += 1
        shard = Shard(0, 1, (1,) * self.size)
        return place(collectives.AllGather.apply(term.unsqueeze(0), shard, self.link), DATA)

    def counts(self, count: int) -> tuple[int, ...]:
        """Every replica's count, such as that of the rows which a mask has left it."""
        self.collective_steps += 1
        found = tuple(self.link.meet("counts", count))
        self.values_read = hash((self.values_read, found))
        return found


def _mark_as_data(written: Iterable[Tensor]) -> None:
    """Such as `torch.zeros(...)` that is filled from the batch, directly or through a view."""
    for target in written:
        for tensor in target, torch_private.base_of(target):
            if getattr(tensor, ATTRIBUTE, None) is CONSTANT:
                setattr(tensor, ATTRIBUTE, DATA)
