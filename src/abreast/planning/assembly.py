"""Turns an analysis into the program that replicas follow, and merges it with an earlier one."""

import dataclasses
import enum
import itertools
import types
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from abreast.execution.program import Program, Rule, Site, Void
from abreast.execution.rules import ops
from abreast.execution.rules.draws import BatchDraw, SampleDraw
from abreast.execution.rules.guard import END, START
from abreast.execution.rules.sites import Role
from abreast.execution.state.walk import is_importable
from abreast.execution.values import tree
from abreast.execution.values.layout import COUNT, ITEMS, Branch
from abreast.execution.values.ports import Foreign, portable, same_value
from abreast.execution.values.tree import Node, Slot
from abreast.planning.analysis import Analysis, Tag
from abreast.planning.trace import Call, Recorder, Seen


def assemble(analysis: Analysis, large: Recorder, result: Any, writes_buffers: bool) -> Program:
    steps: set[tuple[int, int]] = set()
    for trace in analysis.small, analysis.large:
        steps.update(itertools.pairwise((START, *(call.site for call in trace), END)))
    roles = {role for call in large.calls for role in call.roles}
    tokens = (x.token for call in large.calls for x in call.leaves if type(x) is Seen)
    return Program(
        sites=_sites(analysis),
        steps=frozenset(steps),
        results=_also_when_settled(result),
        first_use=tuple(dict.fromkeys(token for token in tokens if token < large.state_count)),
        writes_buffers=writes_buffers or any(call.writes_buffer for call in large.calls),
        recomputes=bool(roles & {Role.CHECKPOINT, Role.FUNCTION}),
        opaque=large.opaque or Role.FUNCTION in roles,
    )


def _also_when_settled(result: Branch) -> tuple[Branch, ...]:
    """A call that sets flags or fills a cache may store nothing from then on."""
    returned, stored = result.children
    if stored.children and all(entry.children == (None,) for entry in stored.children):
        return result, Branch(result.key, (returned, Branch(stored.key, ())))
    return (result,)


def _sites(analysis: Analysis) -> dict[int, Site]:
    visits: dict[int, list[tuple[Call, Call | None, Rule | None]]] = defaultdict(list)
    for visit in zip(analysis.large, analysis.partners, analysis.rules, strict=True):
        visits[visit[0].site].append(visit)
    return {site: _site(found) for site, found in visits.items()}


def _site(visits: Sequence[tuple[Call, Call | None, Rule | None]]) -> Site:
    first = visits[0][0]
    steady: set[int] | None = None
    if all(small for _, small, _ in visits):
        steady = set.intersection(*(_steady(small, large) for large, small, _ in visits if small))
    zeros = [at for at in steady or () if all(large.args[at] == 0 for large, *_ in visits)]
    by_path: dict[int, list[Rule | None]] = defaultdict(list)
    for large, small, rule in visits:
        rules = by_path[large.path]
        if small or not large.op.reads:
            rules.append(rule)
        if Role.CHECKPOINT in large.roles and len(set(rules)) > 1:
            raise large.refuse(f"inside a checkpoint, one `{large.op.name}` has different jobs")
    tables = {
        path: tuple(rules[: 1 if len(set(rules)) == 1 else None]) for path, rules in by_path.items()
    }
    # One helper may reduce a weight for one caller and the batch for the next.
    reduces = first.op.reads or first.op.name in ops.FOLDS | ops.LOSSES
    special = reduces or any(rule or _makes_leaf(large) for large, _, rule in visits)
    return Site(
        steady=None if steady is None else tuple(sorted(steady)),
        zeros=tuple(zeros) if first.op.name.strip("_") in ops.ARITHMETIC else (),
        rules=tables if special else None,
    )


def _steady(small: Call, large: Call) -> set[int]:
    pairs = enumerate(zip(small.args, large.args, strict=False))
    return {at for at, (a, b) in pairs if ops.is_number(a) and ops.is_number(b) and a == b}


def _makes_leaf(call: Call) -> bool:
    return "requires_grad" in call.op.name or bool(call.kwargs.get("requires_grad"))


def result_layout(
    analysis: Analysis, small: Any, large: Any, tensors: tuple[Sequence[Seen], Sequence[Seen]]
) -> Any:
    """Where the batch lies in what a call returns, given the skeletons of both traces."""
    if type(small) is Node and type(large) is Node and small.key == large.key:
        if len(small.children) == len(large.children):
            pairs = zip(small.children, large.children, strict=True)
            return Branch(large.key, tuple(result_layout(analysis, *p, tensors) for p in pairs))
        if large.is_sequence and len(large.children) == 2 * len(small.children):
            return ITEMS
    elif type(small) is Slot and type(large) is Slot:
        return _tensor_layout(analysis, tensors[0][small.position], tensors[1][large.position])
    elif type(portable(large)) is Foreign:
        if _is_constant(large):
            return None
        raise Void(f"it returns or stores a {type(large).__name__}, which cannot be looked into")
    elif type(large) is not Node and same_value(small, large):
        return None
    elif type(small) is type(large) is int and large == 2 * small:
        return COUNT
    raise Void("what it returns or stores depends on the size of the batch")


def _is_constant(value: Any) -> bool:
    kinds = (*tree.ATOMS, enum.Enum, type, weakref.ref, types.BuiltinFunctionType)
    return isinstance(value, kinds) or is_importable(value)


def _tensor_layout(analysis: Analysis, small: Seen, large: Seen) -> Any:
    if analysis.tags.get(large.token) is Tag.SAMPLE:
        raise Void(
            "it returns a value that a Python loop has gathered from the samples",
            fix="Collect the values in a list, and reduce `torch.stack(values)`.",
        )
    if large.token in analysis.row_numbers:
        raise Void("it returns the samples' positions in the batch")
    axis = analysis.axis(small, large)
    axis = axis and analysis.for_any_size(axis, large)
    if axis and axis.outer > 1:
        raise Void("it returns a tensor in which the samples are interleaved")
    return axis


def merged(old: Program, new: Program) -> Program:
    """A program that allows the paths of both, or just the new one if they contradict."""
    sites = dict(old.sites)
    for key, site in new.sites.items():
        known = sites.setdefault(key, site)
        if (known.rules is None) != (site.rules is None):
            return new
        rules = known.rules and site.rules and {**known.rules, **site.rules}
        if rules and known.rules and any(rules[path] != known.rules[path] for path in known.rules):
            return new
        steady = None
        if known.steady is not None and site.steady is not None:
            steady = tuple(at for at in site.steady if at in known.steady)
        sites[key] = Site(steady, tuple(at for at in site.zeros if at in known.zeros), rules)
    results = tuple(dict.fromkeys((*new.results, *old.results)))
    if len({_outline(layout) for layout in results}) < len(results):
        return new
    return Program(
        sites=sites,
        steps=old.steps | new.steps,
        results=results,
        first_use=tuple(dict.fromkeys((*old.first_use, *new.first_use))),
        writes_buffers=old.writes_buffers or new.writes_buffers,
        recomputes=old.recomputes or new.recomputes,
        opaque=old.opaque or new.opaque,
        regions=tuple(region for region in new.regions if region in old.regions),
    )


def _outline(layout: Any) -> Any:
    """What `ports.matches` can tell of a layout, at most."""
    if type(layout) is Branch:
        return layout.key, tuple(map(_outline, layout.children))
    return None


def undivided(program: Program) -> Program:
    """The program for one device: the same checks, and every call as torch makes it."""

    def plain(site: Site) -> Site:
        if site.rules is None:
            return site
        keep: dict[Rule | None, Rule] = {SampleDraw(): SampleDraw()}
        rules = {p: tuple(keep.get(r) for r in visits) for p, visits in site.rules.items()}
        return site._replace(rules=rules)

    return dataclasses.replace(program, sites={k: plain(s) for k, s in program.sites.items()})


def regions(
    analysis: Analysis,
    modules: Sequence[nn.Module],
    backends: Mapping[nn.Module, Any],
    *,
    whole_forward: bool,
    exact_random: bool,
) -> tuple[tuple[int, Any, bool], ...]:
    """The largest modules, among those the user compiled, in which no call needs a rule."""
    root, positions = modules[0], {module: at for at, module in enumerate(modules)}
    called, drawing, unfit = {root} if whole_forward else set(), set(), set()
    for call, rule in zip(analysis.large, analysis.rules, strict=True):
        around = {root, *call.modules}
        called.update(around - {root})
        if isinstance(rule, BatchDraw) and not exact_random:
            drawing |= around
        elif rule or _makes_leaf(call):
            unfit |= around

    def within(module: nn.Module, backend: Any) -> Iterator[tuple[int, Any, bool]]:
        backend = backends.get(module, backend)
        if backend and module in called - unfit and "forward" not in vars(module):
            yield positions[module], backend, module in drawing
        else:
            for child in module.children():
                yield from within(child, backend)

    return tuple(dict.fromkeys(within(root, None)))
