"""One group on its own: its tables and constraints, and the normaliser f that they give."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import DEFAULTS, Options
from jaxshield.engine.solve import explain, solve
from jaxshield.engine.types import MASS, NO_EVIDENCE, Factor, RowFactors, Rows, Scope, Task
from jaxshield.errors import TooLarge, listing
from jaxshield.reductions import log_of
from jaxshield.shielding.groups.enforcement import Enforcement
from jaxshield.shielding.groups.gadget import LOG_RANGE, Gadget
from jaxshield.shielding.groups.refusal import no_exact_shield
from jaxshield.shielding.groups.room import given_limit, reserve, work_limit
from jaxshield.shielding.groups.rules import Rule, Tally
from jaxshield.tracing import Array, is_traced, namespace

MOST_STATES = 2**22
"""The most joint states of shield nodes that are ever enumerated."""

UNCOMPILED = Options(backend="numpy", progress=False)
"""For work that is done once for each network, and so would not repay compiling."""

QUIET = Options(progress=False)
"""For work on many rows, which the engine may compile."""

_MANY_ROWS = 4096
"""Rows, from which on the engine may compile the computation of f."""
_MANY_FACTORS = 2**20
"""Factors times passes, from which on the work of a pass for each state is checked first."""
_MOST_TOGETHER = 2**9
"""Shield states, up to which f is found for several groups in one pass. That saves only
overhead."""
_FEWEST_TOGETHER = 4
"""The fewest groups of one shape that get such a pass."""


@dataclass(frozen=True, eq=False)
class Problem:
    """One group, or a piece of one, with all that its shield depends on.

    Its variables are numbered from 0: first the `inputs` shield nodes, then the members, parents
    before children. The helpers of a noisy member are members too.
    """

    sizes: tuple[int, ...]
    """The number of states of each variable."""
    inputs: int
    """The number of shield nodes."""
    tables: tuple[Factor, ...]
    """P(member | parents) for each member in order. The member is last in its scope."""
    rules: tuple[Rule, ...]
    numbers: tuple[int, ...]
    """Each variable's number in the whole network, noisy tables expanded."""
    names: tuple[str, ...]
    """The names of the nodes that the constraints name, for messages."""

    def __str__(self) -> str:
        return f"the constraint{'s' * (len(self.rules) > 1)} on {listing(self.names, 6)}"

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of the shield nodes."""
        return self.sizes[: self.inputs]

    @cached_property
    def volume(self) -> int:
        """The number of joint states of the shield nodes."""
        return math.prod(self.shape)

    @property
    def shield_nodes(self) -> tuple[int, ...]:
        """The numbers of the shield nodes in the whole network."""
        return self.numbers[: self.inputs]

    @property
    def member_nodes(self) -> tuple[int, ...]:
        """The numbers of the members in the whole network."""
        return self.numbers[self.inputs :]

    def volume_of(self, variables: Iterable[int]) -> int:
        """The number of joint states of some variables."""
        return math.prod([self.sizes[variable] for variable in variables])

    @cached_property
    def traced(self) -> bool:
        """Whether any table or weight is a tracer."""
        weights = [rule for rule in self.rules if isinstance(rule, Factor)]
        return any(is_traced(factor.table) for factor in (*self.tables, *weights))

    @property
    def tally(self) -> Tally | None:
        """The group's rule, if it is a single count."""
        rule = self.rules[0]
        return rule if len(self.rules) == 1 and isinstance(rule, Tally) else None

    @cached_property
    def independent(self) -> bool:
        """Whether the members are independent given the shield nodes: no arc joins two."""
        return all(v < self.inputs for table in self.tables for v in table.scope[:-1])

    @cached_property
    def enforcement(self) -> Enforcement:
        return Enforcement(self.sizes, self.rules, self.tables, self.inputs)

    @property
    def constraint(self) -> Gadget:
        """The helpers that enforce the rules."""
        return self.enforcement.gadget

    @cached_property
    def variable_of(self) -> dict[int, int]:
        """The variable for each of `numbers`."""
        return {number: variable for variable, number in enumerate(self.numbers)}

    def places(self, piece: "Problem") -> list[int]:
        """For each variable of a piece of this group, its number in the group."""
        return [self.variable_of[number] for number in piece.numbers]

    def nearly_observed(self, known: Collection[int]) -> bool:
        """Whether rows that observe these nodes of the network do best without the sweep."""
        return self.enforcement.gains_from({v for v, n in enumerate(self.numbers) if n in known})

    @cached_property
    def graph(self) -> FactorGraph:
        """The members' tables times the rules. Given the shield nodes, its mass is f."""
        self.enforcement.check_work(self)
        rules = self.constraint
        factors = *self.tables, *rules.factors()
        return FactorGraph(rules.sizes, factors, observable=self.inputs, log_scale=rules.log_scale)

    def log_f_at(self, states: Array) -> Array:
        """ln f, (rows,), for states of the shield nodes, (rows, inputs). -inf where f is 0."""
        return self.log_f_given(Rows(tuple(range(self.inputs)), states))

    @cached_property
    def log_f(self) -> Array:
        """ln f, with an axis for each shield node. -inf where f is 0."""
        if self.volume > MOST_STATES:
            raise TooLarge(
                f"The {self.inputs} shield nodes of {self} have more than {MOST_STATES} joint "
                'states, too many for one table. Use method="auto" or "hidden-state".'
            )
        return self.log_f_given(NO_EVIDENCE)[0, ...]

    def log_f_given(self, seen: Rows, options: Options = DEFAULTS) -> Array:
        """ln f for rows that observe some shield nodes: (rows, *sizes of the others)."""
        if free := self.unseen(seen):
            entries = seen.length * self.volume_of(free)
            reserve(entries, self, "Observe more of its shield nodes, or split it.")
        return log_table(self.graph, seen, free, options)

    def unseen(self, seen: Rows) -> Scope:
        """The shield nodes that are not among the columns of `seen`."""
        return tuple(sorted(set(range(self.inputs)).difference(seen.columns)))


def enumerate_together(problems: Iterable[Problem]) -> None:
    """Fill in `log_f` of small problems in bulk: one pass a shape, with the tables as its rows.

    Problems that are large, traced or too few are left to compute their own when it is read.
    """
    alike: dict[tuple[Scope, Scope, tuple[Scope, ...]], list[tuple[Problem, Sequence[Array]]]] = {}
    for problem in problems:
        if (
            1 < problem.volume <= _MOST_TOGETHER
            and "log_f" not in vars(problem)
            and not problem.traced
        ):
            problem.enforcement.check_work(problem)
            factors = *problem.tables, *problem.constraint.factors()
            scopes, tables, _ = zip(*factors, strict=True)
            key = problem.shape, tuple(problem.constraint.sizes), scopes
            alike.setdefault(key, []).append((problem, tables))
    for (shape, sizes, scopes), members in alike.items():
        if len(members) < _FEWEST_TOGETHER:
            continue
        batch, tables = zip(*members, strict=True)
        stacks = [np.array(column) for column in zip(*tables, strict=True)]
        if sum(np.log(x.min(where=x > 0, initial=1)) for x in stacks) <= -LOG_RANGE:
            continue  # An entry could underflow, which `log_table` takes care of.
        rows = soft_rows(tuple(map(RowFactors.of, scopes, stacks)))
        logs = in_one_pass(
            FactorGraph.of_any(sizes, []), rows, tuple(range(len(shape))), UNCOMPILED
        )
        for problem, log_f in zip(batch, logs, strict=True):
            vars(problem)["log_f"] = np.asarray(log_f + problem.constraint.log_scale)


def log_table(graph: FactorGraph, seen: Rows, free: Scope, options: Options = DEFAULTS) -> Array:
    """ln of a graph's mass for each row and each state of the variables `free`: (rows, *sizes).

    It is one joint marginal where nothing can underflow. Otherwise each state becomes a row, for
    which the engine keeps the range.
    """
    shape = [graph.sizes[variable] for variable in free]
    volume = math.prod(shape)
    options = _for_f(options, seen.length)
    traced = graph.traced or is_traced(seen.codes)
    if free and not traced and graph.log_least > -LOG_RANGE:
        # No entry can underflow, so one pass gives them all.
        factors = *graph.factors, *[Factor((v,), np.ones(graph.sizes[v])) for v in free]
        summed = FactorGraph(
            graph.sizes, factors, log_scale=graph.log_scale, headroom=math.log(volume)
        )
        return in_one_pass(summed, seen, free, options)
    codes = seen.codes
    if free and not traced and volume * len(graph.factors) > _MANY_FACTORS:
        _check_states(graph, seen.columns + free, volume, options)
    if free:
        xp, states = namespace(codes), all_states(shape)
        codes = xp.hstack([xp.repeat(codes, volume, axis=0), np.tile(states, (seen.length, 1))])
    rows = Rows(seen.columns + free, codes, complete=frozenset(seen.columns + free))
    return solve(graph, rows, MASS, options).log_mass.reshape(seen.length, *shape)


def _check_states(graph: FactorGraph, columns: Scope, volume: int, options: Options) -> None:
    """Refuse a pass for each of `volume` states of hidden causes, if that is too much work."""
    one = Rows(columns, np.zeros((1, len(columns)), np.int8))
    if (work := volume * explain(graph, one, MASS, options)[0].work.cost) > options.work_limit:
        raise no_exact_shield(
            f"The shield of a constraint takes {work:.3g} multiply-adds for the {volume:,} joint "
            f"states of its hidden causes, and the limit is {options.work_limit:.3g}.",
            ["work_limit"],
        )


def in_one_pass(graph: FactorGraph, rows: Rows, free: Scope, options: Options) -> Array:
    """`log_table` from one marginal, which is right where no product underflows."""
    log_mass, values = solve(graph, rows, Task("marginals", (free,)), options)
    logs = log_of(namespace(values).where(log_mass > -np.inf, values, 0.0)) + log_mass
    return logs.T.reshape(rows.length, *[graph.sizes[variable] for variable in free])


def _for_f(options: Options, rows: int) -> Options:
    """A query's options, for computing f: in full precision, and compiled only for many rows."""
    few = rows < _MANY_ROWS
    if options is DEFAULTS:
        options = UNCOMPILED if few else options
        if (limits := (given_limit(), work_limit())) == (None, options.work_limit):
            return options
        return replace(options, memory_limit=limits[0], work_limit=limits[1])
    backend = "numpy" if few and options.backend == "auto" else options.backend
    return replace(options, backend=backend, dtype="float64", distributed=False)


def soft_rows(soft: tuple[RowFactors, ...]) -> Rows:
    """Rows that observe nothing and bring these factors. With no factors, there is one row."""
    return Rows((), np.zeros((len(soft[0].table) if soft else 1, 0), np.int8), soft)


def all_states(shape: Sequence[int]) -> np.ndarray:
    """Every joint state of variables of these sizes, (states, variables), in C order."""
    kind = np.min_scalar_type(-max(shape, default=1))
    return np.indices(shape, kind).reshape(len(shape), math.prod(shape)).T
