"""Decides which large outputs of a kind of call stay on the replicas.

One that is returned beside a loss stays from the first call, since most steps never read it. Any
other is about to be used, perhaps by code that needs real storage, such as a loss in C++. So in
the first calls it comes home as a plain tensor, and a `_UseProbe` shows what became of it.
"""

import gc
import math
import weakref
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from abreast import torch_private
from abreast.balancing.ledger import CallRecord
from abreast.runtime.messages import Deferral
from abreast.runtime.replica.results import LARGE_BYTES, Results, is_large_shard
from abreast.torch_private import other_storage_users, storage_key

OBSERVED_CALLS = 2
LEAST_BYTES_ON_A_GPU = 16 << 20
"""A recipe is one more pass for the host. A GPU's link moves a smaller output in less time."""
TOO_LARGE = 1 / 4
"""An output of this fraction of home's GPU is not observed, since its loss would not fit there."""


class _UseProbe:
    """Tells whether the script has used a plain output in a way that needs real storage.

    The output's memory is marked copy-on-write. Torch's kernels read such memory and leave the mark
    alone, but whoever asks for a pointer that could write removes it: an edit, NumPy, DLPack, or a
    hand-written kernel.
    """

    def __init__(self, output: Tensor) -> None:
        self.other_use: str | None = None
        """The use that needs real storage, in words for the report."""
        self.has_outlived_a_call = False
        self._memory: Tensor | None = output.detach()
        """An alias of the output. It is None once the observation has ended."""
        self._output = weakref.ref(output)
        self._graphs_compiled = torch_private.graphs_compiled()
        torch_private.mark_copy_on_write(output)
        weakref.finalize(output, self._dropped).atexit = False

    @property
    def is_done(self) -> bool:
        return self._memory is None

    def review(self, given: Collection[int]) -> None:
        """Look at the output as a later call starts.

        Args:
            given: The storage keys of that call's weights and arguments.
        """
        if not self.has_outlived_a_call:
            self.has_outlived_a_call = True
            if self._graphs_compiled != torch_private.graphs_compiled():
                self.other_use = "compiled code may use it"
        if (memory := self._memory) is None:
            return
        output = self._output()
        # Count the users of the memory that are neither the output nor one of its views.
        if output is None:
            others = other_storage_users(memory)
        elif output.is_inference():
            others = 0  # Such a tensor's views do not hold it, so they cannot be told from others.
        else:
            others = other_storage_users(memory) - torch_private.holders_of(output)
        if storage_key(memory) in given:
            self.other_use = "the next call reads it"
        elif others > 0:
            self.other_use = "the script keeps its memory"
        self._look(memory, is_last_user=output is None)

    def _dropped(self) -> None:
        """Look at the output as the script frees it."""
        if (memory := self._memory) is not None:
            # The dying tensor still counts as a user, and so may the view that held it last.
            dying = 1 if memory.is_inference() else 2
            self._look(memory, is_last_user=other_storage_users(memory) <= dying)

    def _look(self, memory: Tensor, *, is_last_user: bool) -> None:
        """Check the mark, and end the observation if there is nothing more to learn."""
        if not torch_private.is_copy_on_write(memory):
            self.other_use = "the script edits it, or hands its memory on"
        if self.other_use or is_last_user:
            self.end()

    def end(self) -> None:
        """Remove the mark, and let go of the memory."""
        memory, self._memory = self._memory, None
        if memory is not None:
            memory.data_ptr()  # Asking for a writable pointer is what removes the mark.
            if memory.is_cuda:  # `record_stream` has had no effect on the marked memory.
                torch.cuda.synchronize(memory.device)


class DeferralPolicy:
    """What one plan has learnt about its large outputs that have no loss beside them.

    Args:
        record: Is told why an output comes home, for the report.
        home: None for a policy that defers no such output.
    """

    announced_updates = 0
    """Counts the steps of the optimizers that tell just before they change the weights."""
    any_has_deferred = False
    """Whether any call of any model has deferred an output with no loss beside it."""

    def __init__(self, record: CallRecord, home: torch.device | None) -> None:
        self.observes_outputs = home is not None
        """Whether outputs are still observed, to decide if later ones can be deferred."""
        self.deferral = Deferral(too_large=too_large(home) if home else math.inf)
        """What the replicas are told for the script's next call."""
        self.checked: set[tuple[int, ...]] = set()
        """The recipes whose results have been compared with home's own, by their functions."""
        self._record = record
        self._least_bytes = LEAST_BYTES_ON_A_GPU if home and home.type == "cuda" else LARGE_BYTES
        self.probes: dict[int, list[_UseProbe]] = {}
        """By position in the results: the probes of the outputs that have no verdict yet."""
        self._stays: dict[int, bool] = {}
        """By position: the verdict, which is True if the output stays on the replicas."""
        self.calls = 0
        """How many calls have left such outputs on the replicas."""
        self._last_read: dict[int, int] = {}
        """By position: the number of the last call whose output has had to come home."""
        self._updates_at_first = DeferralPolicy.announced_updates

    @property
    def are_updates_announced(self) -> bool:
        """Whether the script has an optimizer that tells just before it changes the weights."""
        return DeferralPolicy.announced_updates != self._updates_at_first

    def for_rehearsal(self, record: CallRecord) -> "DeferralPolicy":
        """Return a policy that defers the same outputs, and whose lessons are thrown away."""
        other = DeferralPolicy(record, None)
        other._stays = {**self._stays}
        other.deferral = self.deferral
        return other

    # The first calls

    def observe(self, results: Results, outputs: Mapping[int, Tensor]) -> None:
        """Start to observe those large outputs of a committed call that have no verdict yet."""
        if results.stores_tensors or results.edited:
            return
        for i, output in outputs.items():
            if i in self._stays or type(output) is not Tensor:
                continue
            if not is_large_shard(results.tensors[i], results.placements[i], self._least_bytes):
                continue
            if len(self.probes.get(i, ())) >= OBSERVED_CALLS:
                continue
            if sum(storage_key(x) == storage_key(output) for x in outputs.values()) > 1:
                self.rule_out(i, "it shares its memory with another output")
                continue
            try:
                probe = _UseProbe(output)
            except RuntimeError:  # Not every allocator's memory can be marked.
                self.rule_out(i, "its memory cannot be watched")
            else:
                self.probes.setdefault(i, []).append(probe)

    def review(self, given: Iterable[Tensor]) -> None:
        """Come to the verdicts that are due, as a call with these weights and arguments starts."""
        storages = {*map(storage_key, given)}
        for i, probes in [*self.probes.items()]:
            is_due = len(probes) == OBSERVED_CALLS and not probes[-1].has_outlived_a_call
            if is_due and not probes[0].is_done:
                gc.collect()  # A first call leaves cycles behind, which may hold its output.
            for probe in probes:
                probe.review(storages)
            uses = [probe.other_use for probe in probes if probe.other_use]
            if uses:
                self.rule_out(i, uses[0])
            elif len(probes) == OBSERVED_CALLS and probes[0].is_done:
                self._decide(i, stays=True)

    def note_backward(self, loss: Iterable[Node]) -> None:
        """Look through the nodes of a loss for hand-written code, which may read any pointer."""
        if any(map(_is_hand_written, loss)):
            for i in [*self.probes]:
                self.rule_out(i, "the loss uses a hand-written or compiled Function")

    # Later calls

    def count_call(self) -> int:
        """Count a call that has deferred such outputs, and return its number."""
        self.calls += 1
        DeferralPolicy.any_has_deferred = True
        return self.calls

    def note_read(self, position: int, call: int) -> None:
        """Stop deferring an output that two calls in a row have had to bring home."""
        if abs(call - self._last_read.get(position, -1)) == 1:
            self._decide(position, stays=False)
        self._last_read[position] = call

    def rule_out(self, position: int, reason: str) -> None:
        """Have an output come home at once from now on."""
        self._record.came_home = reason
        self._decide(position, stays=False)

    def _decide(self, position: int, *, stays: bool) -> None:
        self._stays[position] = stays
        positions = tuple(i for i, verdict in self._stays.items() if verdict)
        # Once an output has to come home, its size is no longer a reason to defer it.
        limit = self.deferral.too_large if stays else math.inf
        self.deferral = Deferral(positions, limit)
        for probe in self.probes.pop(position, ()):
            probe.end()


def _is_hand_written(node: Node) -> bool:
    if isinstance(node, BackwardCFunction):
        # A node with a shortcut is abreast's own, from the loss on another call's output.
        return not hasattr(node, "shortcut")
    return "CppNode" in node.name()


def too_large(home: torch.device) -> float:
    """Return the bytes from which an output should not be brought home just to look at it."""
    if home.type != "cuda":
        return math.inf
    return TOO_LARGE * torch.cuda.get_device_properties(home).total_memory
