"""Checks the table of rules against torch's OpInfo database.

    python -m tests.sharding.opinfo [--seeded] [NAME ...]

Every sample of every op that has a rule runs on one device and on replicas. Each operand is
sharded along each dimension: alone and with the others, unevenly, with an empty part, and in
several runs. An input that is an error on one device must be one on the replicas too.
All of it takes about six minutes, and the seeded part some seconds.
"""

import collections
import functools
import random
import re
import sys
import time
import warnings

import torch

from abreast.failures import Refusal
from abreast.sharding.placement import CONSTANT, Shard
from abreast.sharding.rules import OPS
from tests.sharding.compare import compare, on_one_device, on_shards, tensors_in

LARGEST = 20_000
"""Elements. Larger samples are there to reach other kernels, not other shapes."""

# The replicas' threads share torch's generators, and `empty` has no values to compare.
_UNCOMPARABLE = {"normal", "uniform", "bernoulli", "multinomial", "cauchy", "exponential"}
_UNCOMPARABLE |= {"geometric", "log_normal"}
_OTHER_NAMES = {"upsample_bilinear", "upsample_nearest", "logsigmoid"}


@functools.cache
def ops_with_rules():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    # For each op this would search the stack for a unittest, which takes longer than the check.
    for module in (torch.testing._internal.common_utils, torch.testing._internal.opinfo.core):
        module.extract_test_fn = lambda: None
    # Threads that reseed one generator at once can deadlock.
    database = torch.testing._internal.common_methods_invocations
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    names = {op.name for op in OPS.values() if op.rule} | _OTHER_NAMES
    names |= {re.sub("^(linalg|special|fft)_", "", name) for name in names}
    found = {}
    for info in op_db:
        space, _, name = info.name.rpartition(".")
        draws = "dropout" in name or "empty" in name or name.startswith("rand")
        has_rule = name in names and space in ("", "nn.functional", "linalg", "special", "fft")
        if has_rule and not draws and name not in _UNCOMPARABLE and _dtypes(info):
            found[info.full_name] = info
    return found


def _dtypes(info):
    """The most exact type, and for reductions also an integer one."""
    preferred = torch.float64, torch.float32, torch.complex128, torch.int64, torch.bool
    supported = [dtype for dtype in preferred if dtype in info.supported_dtypes("cpu")]
    is_reduction = type(info).__name__ == "ReductionOpInfo"
    return supported[:1] + [x for x in supported[1:] if is_reduction and x == torch.int64]


def splits(dim, length):
    """Uneven, with an empty part, and in several runs."""
    if length > 1:
        yield Shard(dim, 1, (1, length - 1))
    if length > 2:
        yield Shard(dim, 1, (length - 1, 0, 1))
    elif length:
        yield Shard(dim, 1, (0, length))
    for outer in (2, 3):
        if length % outer == 0 and length > outer:
            yield Shard(dim, outer, (length // outer - 1, 1))
            break


def placements_for(tensors):
    """Ways to place a call's operands, each with the rows of the expected batch."""
    yield {}, (1, 2)
    yield dict.fromkeys(range(1, len(tensors)), CONSTANT), (1, 1, 1)
    for at, x in enumerate(tensors[:4]):
        for dim, length in enumerate(x.shape):
            for shard in splits(dim, length):
                rows = (1,) * len(shard.sizes)
                yield {at: shard}, rows
                seen = [{at: shard}]
                for from_end in (False, True):
                    together = {}
                    for other, y in enumerate(tensors):
                        its = dim + (y.dim() - x.dim()) * from_end
                        if 0 <= its < y.dim() and y.size(its) == length:
                            together[other] = shard.with_dim(its)
                    if together not in seen and min(together) == at:
                        seen.append(together)
                        yield together, rows
    if len(tensors) > 1:  # Sharded in ways that do not fit each other.
        options = [
            [each for dim, n in enumerate(x.shape) if n > 1 for each in [*splits(dim, n)][::-1]]
            for x in tensors
        ]
        options = [[each for each in found if len(each.sizes) == 2] for found in options]
        for turn in range(3):
            picks = {at: x[(turn + at * (turn + 1)) % len(x)] for at, x in enumerate(options) if x}
            if len(picks) > 1:
                yield picks, (1, 1)


def _calling(variant):
    return lambda x, args, kwargs: variant(x, *args, **kwargs)


def _samples(info):
    """Calls, each as a function, its arguments, and whether it is an error."""
    for dtype in _dtypes(info):
        torch.manual_seed(0)
        for sample in info.sample_inputs("cpu", dtype):
            if sample.kwargs.get("dropout_p"):
                sample.kwargs["dropout_p"] = 0.0
            if info.name.endswith("attention_forward"):
                sample.kwargs["training"] = False
            arguments = sample.input, sample.args, sample.kwargs
            yield _calling(info.op), arguments, False
            resizes = sample.broadcasts_input or info.name in ("addmv", "squeeze")
            if info.inplace_variant and not resizes:
                yield _calling(info.inplace_variant), arguments, False
    for error in info.error_inputs("cpu") if info.error_inputs_func else ():
        sample = error.sample_input
        yield _calling(info.op), (sample.input, sample.args, sample.kwargs), True


def _expected(function, arguments):
    for gradients in (True, False):
        try:
            return on_one_device(function, arguments, gradients=gradients), gradients
        except Exception:
            continue
    return None, False


def _must_raise(function, arguments, placements, rows):
    try:
        on_shards(function, arguments, placements, rows, gradients=False)
    except AssertionError as error:
        if "went different ways" in str(error):
            raise
    except (Exception, Refusal):
        return
    else:
        raise AssertionError("no error, though one device raises")


def check(info, *, samples=None, ways=None):
    """The number of cases, those that no op gathered in, and the failures.

    `samples` and `ways` limit it to a seeded choice of samples, and of placements for each.
    """
    choice, cases, local, failures = random.Random(info.full_name), 0, 0, []

    def some(items, count):
        items = [*items]
        return items if count is None else choice.sample(items, min(count, len(items)))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for function, arguments, is_error in some(_samples(info), samples):
            tensors = tensors_in(arguments)
            if any(x.layout != torch.strided or x.numel() > LARGEST for x in tensors):
                continue
            if any(
                x.dtype == torch.float64 and (x.nan_to_num(0, 0, 0) > 1e300).any() for x in tensors
            ):
                continue  # A gradient overflows there, and the replicas' terms of it may not.
            expected, gradients = _expected(function, arguments)
            if expected is None and not is_error:
                continue
            resized = expected and [x.shape for x in expected.operands] != [
                x.shape for x in tensors
            ]
            if resized and info.name not in ("unsqueeze", "transpose", "t"):
                continue  # The view refuses to resize a shard in place.
            for placements, rows in some(placements_for(tensors), ways):
                cases += 1
                try:
                    if expected is None:
                        _must_raise(function, arguments, placements, rows)
                        continue
                    home = compare(
                        function,
                        arguments,
                        placements,
                        rows,
                        expected=expected,
                        gradients=gradients,
                    )
                    local += not home.gathers
                except (Exception, Refusal) as error:
                    failures.append(_describe(info, arguments, placements, error))
    return cases, local, failures


def _describe(info, arguments, placements, error):
    shapes = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: [*x.shape], arguments)
    reason = " ".join(f"{type(error).__name__}: {error}".split())[:160]
    return f"{info.full_name}{shapes} with {placements}: {reason}"


def main(arguments):
    names = [each for each in arguments if each != "--seeded"]
    limits = {"samples": 3, "ways": 4} if "--seeded" in arguments else {}
    torch.set_num_threads(1)
    start, totals = time.monotonic(), collections.Counter()
    for name in names or ops_with_rules():
        cases, local, failures = check(ops_with_rules()[name], **limits)
        totals.update(ops=1, cases=cases, local=local, failures=len(failures))
        if failures:
            print(f"{name}: {len(failures)} of {cases} fail", failures[0], failures[-1], sep="\n  ")
            sys.stdout.flush()
    print(
        f"torch {torch.__version__}: {totals['ops']} ops, {totals['cases']} cases "
        f"({totals['local']} without a gather), {totals['failures']} failures, "
        f"{time.monotonic() - start:.0f} s"
    )
    return bool(totals["failures"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
