"""Expected utilities for rows of evidence, from joint posteriors that the engine computes.

Tables here have the rows as their last axis, whose length is 1 if all rows share the table.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial, wraps
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.kernels.arithmetic import ROW, Plain, broadcastable
from jaxshield.engine.options import Options
from jaxshield.engine.plan.tree import plan_cost
from jaxshield.engine.seen import with_columns
from jaxshield.engine.solve import solve
from jaxshield.engine.types import NO_EVIDENCE, Factor, RowFactors, Rows, Scope, Task
from jaxshield.inference.decisions.relevance import EvidencePattern, ExpectationRequest
from jaxshield.lowering.diagrams import LoweredDiagram, UtilityFactor
from jaxshield.packing import join, unpack
from jaxshield.segments import split
from jaxshield.tracing import Array, constant, is_traced, namespace

_FEW_TIED = 2**10
"""Joint states of all the outputs' variables, up to which one task of the engine takes them all."""
_CHEAP = 2**17
"""Multiply-adds that take about as long as planning one more task."""
_MOST_COSTLIER = 8
"""How many times the cost of its largest output alone a task may have, before it is split."""

_cost = lru_cache(maxsize=32)(plan_cost)

Function = TypeVar("Function", bound=Callable[..., Any])
Varying = tuple[Scope, Array]
"""A conditional table that may differ from row to row: (*sizes, rows or 1)."""


class PolicyTable(NamedTuple):
    """A policy: the position of the chosen option, (*sizes of `scope`, rows or 1)."""

    scope: Scope
    table: Array


class Expected(NamedTuple):
    """Expectations for each state of a scope. The arrays broadcast to (*sizes, rows)."""

    utility: Array
    risk: Array
    """Above 0 where a constraint may be violated."""
    possible: Array
    """False only in states that cannot occur, though not in all such."""
    log_mass: Array
    """ln of the mass of the evidence that the request used, (rows or 1,)."""


def jit_if_traced(arrays: int) -> Callable[[Function], Function]:
    """A decorator that runs a function under `jax.jit` if its first argument is traced.

    Under `grad` without `jit`, JAX would otherwise compile each of its operations alone. The
    function's first `arrays` arguments are arrays, and the others are static.
    """

    def decorate(function: Function) -> Function:
        whole = jax.jit(function, static_argnums=range(arrays, function.__code__.co_argcount))

        @wraps(function)
        def either(*arguments: Any) -> Any:
            return (whole if is_traced(arguments[0]) else function)(*arguments)

        return cast(Function, either)

    return decorate


def at_codes(scope: Scope, table: Array, codes: Mapping[int, Array]) -> tuple[Scope, Array]:
    """A table indexed by each row's states of some variables, and the scope that is left.

    Args:
        codes: `{variable: states}`, each (rows or 1,). Variables outside `scope` are ignored.
    """
    if not (known := [variable for variable in scope if variable in codes]):
        return scope, table
    rest = tuple([variable for variable in scope if variable not in codes])
    index = [codes[variable] for variable in known]
    moved = namespace(table, *index).asarray(aligned(scope, table, (*rest, *known)))
    return rest, moved[(..., *index, np.arange(table.shape[-1]))]


def aligned(axes: Scope, table: Array, scope: Scope) -> Array:
    """A table over `axes` and the rows, lined up to broadcast over `scope` and the rows."""
    return broadcastable(table, (*axes, ROW), (*scope, ROW))


class Expectations:
    """Computes expected utilities on a lowered diagram, for rows with one pattern of evidence.

    Attributes:
        codes: the state of each sliced variable, (rows or 1,).
    """

    def __init__(
        self, lowered: LoweredDiagram, rows: Rows, seen: EvidencePattern, options: Options
    ) -> None:
        self.lowered, self.rows, self.seen, self.options = lowered, rows, seen, options
        self.codes = {v: rows.codes[:, n] for n, v in enumerate(rows.columns) if v in seen.sliced}
        self.codes |= {variable: np.array([code]) for variable, code in lowered.fixed.items()}

    def of(
        self,
        utilities: Sequence[UtilityFactor],
        request: ExpectationRequest,
        scope: Scope,
        sizes: Sequence[int],
        policies: Mapping[int, PolicyTable],
    ) -> Expected:
        """The expected sum of `utilities` in each state of `scope`, which holds `request.given`.

        Args:
            sizes: the number of states of each variable, those of commitments too.
            policies: by decision. A decision without one is taken at random.
        """
        # First find, for each utility, the joint posterior that it is to be averaged by.
        sizes, outputs, children, tables = list(sizes), [], [], []
        for factor, (given, hidden, by_engine, averaged) in zip(
            utilities, request.terms, strict=True
        ):
            axes, table = at_codes(factor.scope, factor.table, self.codes)
            for node in averaged:
                ((family, chances, _),) = self.lowered.factors[node]
                family, chances = at_codes(family, unpack(chances)[..., None], self.codes)
                kept = tuple({*axes, *family} - {node})
                axes, table = _contract((family, chances), (axes, table), kept)
            if by_engine:
                hidden, (chances, table) = (len(sizes),), _as_chance_node(table)
                children.append(((*axes, *hidden), chances))
                axes = hidden
                sizes.append(len(table))
            tables.append((axes, table))
            outputs.append((*given, *hidden) if hidden else ())
        joints, log_mass = self.joints(request, outputs, sizes, policies, children)
        # Then add up the averages: those of utilities in `totals[0]`, of risks in `totals[1]`.
        blank = np.zeros([1] * (len(scope) + 1))
        totals, possible = [blank, blank], blank == 0
        # Traced ones are put off, and then taken in batches of one shape.
        alike: dict[tuple[bool, _MeanShape], list[tuple[Array, Array]]] = {}
        for factor, term, output, (axes, table) in zip(
            utilities, request.terms, outputs, tables, strict=True
        ):
            if output and is_traced(joint := joints[output]):
                shape = _MeanShape.of(joint, table, output, term.given, axes, scope)
                alike.setdefault((factor.risk, shape), []).append((joint, table))
                continue
            if output:
                table, occurs = _mean(joints[output], table, output, term.given, axes, scope)
                possible = possible & occurs
            else:
                table = aligned(axes, table, scope)
            totals[factor.risk] = totals[factor.risk] + table
        for (risk, shape), pairs in alike.items():
            # Joints that lie side by side in the engine's result become one slice of it again.
            chances = jnp.concatenate([joint.reshape(-1, shape.joint[-1]) for joint, _ in pairs])
            table, occurs = _sum_of_means(chances, join([x for _, x in pairs]), shape, scope)
            totals[risk], possible = totals[risk] + table, possible & occurs
        return Expected(totals[0], totals[1], possible, log_mass)

    def joints(
        self,
        request: ExpectationRequest,
        outputs: Sequence[Scope],
        sizes: Sequence[int],
        policies: Mapping[int, PolicyTable],
        children: Sequence[Varying] = (),
    ) -> tuple[dict[Scope, Array], Array]:
        """The joint posterior of each output, (*sizes, rows or 1), and each row's log mass.

        Args:
            children: the tables of added variables, each of which is the last of one output.
        """
        lowered, owners = self.lowered, request.owners
        outputs = list(dict.fromkeys(filter(None, outputs)))
        nodes = sorted(owners.intersection(range(len(lowered.sizes))))
        factors = [factor for node in nodes for factor in lowered.factors[node]]
        chosen = []
        for decision in sorted(owners.intersection(policies)):
            scope, codes = policies[decision]
            table = codes[..., None, :] == np.arange(sizes[decision])[:, None]
            chosen.append(((*scope, decision), 1.0 * table))
        fixed = [factor.scope for factor in factors] + [scope for scope, _ in chosen]
        scope_of = {scope[-1]: scope for scope, _ in children}

        def cost(some: Sequence[Scope]) -> float:
            scopes = [*fixed, *some, *[scope_of.get(output[-1], ()) for output in some]]
            kept = [tuple([v for v in scope if v not in self.codes]) for scope in scopes]
            return _cost((tuple(sizes), tuple(filter(None, kept))))

        joints, log_mass = {}, np.zeros(1)
        for some in _in_tasks(outputs, sizes, cost):
            ends = {output[-1] for output in some}
            varying = chosen + [child for child in children if child[0][-1] in ends]
            found, log_mass = self._run(request, factors, varying, some, sizes)
            joints |= found
        return joints, log_mass

    def _run(
        self,
        request: ExpectationRequest,
        factors: list[Factor],
        varying: list[Varying],
        outputs: list[Scope],
        sizes: Sequence[int],
    ) -> tuple[dict[Scope, Array], Array]:
        """As `joints`, by one task of the engine, on a graph of only the variables in use."""
        lowered, owners = self.lowered, request.owners
        scopes = [f.scope for f in factors] + [scope for scope, _ in varying] + outputs
        used = set(owners.intersection(self.codes)).union(request.uncertain, *scopes)
        if not used:
            return {}, np.zeros(1)
        place = {variable: number for number, variable in enumerate(sorted(used))}

        def local(scope: Iterable[int]) -> Scope:
            return tuple([place[variable] for variable in scope])

        rows = with_columns(self.rows, request.uncertain.union(used.intersection(self.codes)))
        soft = []
        for scopes, table, log in rows.soft:
            if kept := [n for n, (variable,) in enumerate(scopes) if variable in request.uncertain]:
                table = table if len(kept) == len(scopes) else table[:, np.array(kept)]
                soft.append(RowFactors(tuple([local(scopes[n]) for n in kept]), table, log))
        if not (rows.columns or soft or any(table.shape[-1] != 1 for _, table in varying)):
            rows = NO_EVIDENCE
        # The engine needs a table for each variable. One without a factor here is known, chosen at
        # random, or follows a table in `varying`, and a uniform table changes no posterior.
        owner = {v: lowered.owner[v] for v in place if v < len(lowered.owner)}
        roots = [v for v in place if owner.get(v) not in owners or not lowered.factors[owner[v]]]
        factors = factors + [Factor((v,), np.full(sizes[v], 1 / sizes[v]), True) for v in roots]
        for scope, table in varying:
            if table.shape[-1] == rows.length:
                soft.append(RowFactors.of(local(scope), namespace(table).moveaxis(table, -1, 0)))
            else:
                factors.append(Factor(scope, table[..., 0]))
        graph = FactorGraph(
            [sizes[variable] for variable in place],
            [Factor(local(scope), table, conditional) for scope, table, conditional in factors],
            {place[v]: code for v, code in lowered.fixed.items() if v in place},
        )
        complete = self.seen.sliced.intersection(rows.columns).difference(lowered.fixed)
        rows = Rows(local(rows.columns), rows.codes, (*soft,), complete=frozenset(local(complete)))
        task = Task("marginals", tuple(map(local, outputs)))
        log_mass, values = solve(graph, rows, task, self.options)
        if is_traced(log_mass) or log_mass.min() == -np.inf:
            values = namespace(values).where(log_mass > -np.inf, values, 0.0)
        shapes = [[sizes[variable] for variable in output] for output in outputs]
        # The gradient of `lax.split` is one operation, where slices would each have their own.
        cut = jax.lax.split if is_traced(values) and outputs else split
        parts = cut(values, [*map(math.prod, shapes)])
        joints = {
            output: part.reshape(*shape, rows.length)
            for output, shape, part in zip(outputs, shapes, parts, strict=True)
        }
        return joints, log_mass


def _in_tasks(
    outputs: list[Scope], sizes: Sequence[int], cost: Callable[[Sequence[Scope]], float]
) -> Iterator[list[Scope]]:
    """The outputs split into lists, each for one task of the engine.

    A task ties the variables of each of its outputs together. Many small outputs, such as one for
    each pair of some nodes, can so make a table over all the nodes, which shorter lists avoid.
    """
    volumes = [math.prod([sizes[variable] for variable in output]) for output in outputs]
    tied = math.prod([sizes[variable] for variable in set().union(*outputs)])
    if len(outputs) > 1 and tied > _FEW_TIED and (together := cost(outputs)) > _CHEAP:
        alone = cost([outputs[volumes.index(max(volumes))]]) + sum(volumes)
        if together > _MOST_COSTLIER * alone:
            yield from _in_tasks(outputs[: len(outputs) // 2], sizes, cost)
            yield from _in_tasks(outputs[len(outputs) // 2 :], sizes, cost)
            return
    yield outputs


def _as_chance_node(table: Array) -> tuple[Array, Array]:
    """A utility as the table of a child with three states, and the utility of each state.

    The expectation is the same (Cooper's transformation), and the engine sees no negative number.
    Gains and losses get a state each, since shifting all entries by the worst loss would cost the
    small ones their digits.
    """
    xp = namespace(table)
    top = abs(constant(table)).reshape(-1, table.shape[-1]).max(axis=0)
    top = xp.where(top > 0, 2 * top, 1.0)
    gain, loss = xp.where(table >= 0, table / top, 0.0), xp.where(table < 0, -table / top, 0.0)
    return xp.stack([gain, loss, 1 - gain - loss], axis=-2), xp.stack([top, -top, 0 * top])


def _contract(x: tuple[Scope, Array], y: tuple[Scope, Array], keep: Scope) -> tuple[Scope, Array]:
    """The product of two tables with rows, summed over all variables but those to `keep`."""
    a, b = [(t[..., 0], s) if t.shape[-1] == 1 else (t, (*s, ROW)) for s, t in (x, y)]
    table, scope = Plain(namespace(a[0], b[0]), float).contract(a, b, frozenset(keep))
    kept = tuple([variable for variable in scope if variable != ROW])
    return kept, broadcastable(table, scope, (*kept, ROW))


def _mean(
    joint: Array, table: Array, output: Scope, given: Scope, axes: Scope, scope: Scope
) -> tuple[Array, Array]:
    """The expectation of a table over `axes` in each state of `given`, and whether that can occur.

    `joint` is a posterior over `output`, which starts with `given`. Both results broadcast over
    `scope`.
    """
    xp, shape = namespace(joint), joint.shape[: len(given)]
    flat = joint.reshape(math.prod(shape), -1, joint.shape[-1])
    total = xp.einsum("ihr->ir", flat)  # NumPy's `sum` is slow along short axes.
    chances = (flat / xp.where(total > 0, total, 1.0)[:, None]).reshape(joint.shape)
    mean = _contract((output, chances), (axes, table), scope)
    return aligned(*mean, scope), aligned(given, total.reshape(*shape, -1) > 0, scope)


class _MeanShape(NamedTuple):
    """The shapes and scopes of `_mean`'s arguments. Utilities that share them form one batch."""

    joint: tuple[int, ...]
    table: tuple[int, ...]
    output: Scope
    given: Scope
    axes: Scope

    @staticmethod
    def of(
        joint: Array, table: Array, output: Scope, given: Scope, axes: Scope, scope: Scope
    ) -> "_MeanShape":
        """The variables that are averaged out, those not in `scope`, get numbers below `ROW`."""
        numbers = {v: ROW - 1 - place for place, v in enumerate(output) if v not in scope}
        output, given, axes = (tuple([numbers.get(v, v) for v in x]) for x in (output, given, axes))
        return _MeanShape(joint.shape, table.shape, output, given, axes)


@jit_if_traced(arrays=2)
def _sum_of_means(
    joints: Array, tables: Array, shape: _MeanShape, scope: Scope
) -> tuple[Array, Array]:
    """`_mean` for several utilities, whose joints and tables come end to end, and its total.

    XLA then compiles a few kernels for the batch, and not for each utility.
    """
    count = tables.size // math.prod(shape.table)
    mean = partial(_mean, output=shape.output, given=shape.given, axes=shape.axes, scope=scope)
    batch = joints.reshape(count, *shape.joint), tables.reshape(count, *shape.table)
    means, occurs = jax.vmap(mean)(*batch)
    return means.sum(axis=0), jnp.all(occurs, axis=0)
