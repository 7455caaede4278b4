"""The shields that a query needs, given what it observes and asks.

A group with nothing observed or asked at or below it is left out. Each piece of the others gets 1/f
in the first of these ways that applies:

1. If all its shield nodes are observed in every row, as one number a row.
2. As a form for all states of its shield nodes, which is made once and kept.
3. In chunks, if the table over its hidden shield nodes is too large to hold.
4. As that table: one for all rows if only findings are observed, and else one for each row.

Small pieces always take the second.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import DEFAULTS, Options
from jaxshield.engine.plan.plan import Pattern
from jaxshield.engine.runtime.cache import Cache
from jaxshield.engine.seen import always_seen, ever_seen
from jaxshield.engine.solve import solve
from jaxshield.engine.types import MASS, NO_EVIDENCE, RowFactors, Rows, Scope
from jaxshield.errors import ShieldError, TooLarge
from jaxshield.model.network import Network
from jaxshield.shielding.exact.anti_factor import anti_factor_by_row, anti_factor_given
from jaxshield.shielding.exact.choice import piece_form
from jaxshield.shielding.exact.chunks import MOST_IN_CHUNKS, Chunked, Chunks, too_many_states
from jaxshield.shielding.groups.base import Base, Placed
from jaxshield.shielding.groups.gadget import ShieldForm
from jaxshield.shielding.groups.occurrence import refuse, refuse_rows, ruled_out_nearby
from jaxshield.shielding.groups.pieces import split
from jaxshield.shielding.groups.problem import (
    MOST_STATES,
    UNCOMPILED,
    Problem,
    enumerate_together,
)
from jaxshield.shielding.groups.room import NoRoom, has_room
from jaxshield.shielding.groups.rules import Tally
from jaxshield.shielding.groups.zeros import (
    MOST_TRACED,
    SMALL,
    Obstacle,
    Undecided,
    is_checked_by_row,
    obstacles,
)
from jaxshield.tracing import Array, is_traced, namespace

_ROW_BYTES = 2**29
"""The most bytes that the rows' own tables of 1/f may take, unless the caller sets a limit."""
_FEWEST_IN_CHUNKS = 2**16
"""The fewest entries of a table that goes in chunks. A smaller one does not repay the overhead."""


class ActiveGroups(NamedTuple):
    """The groups with something observed or asked at or below them."""

    groups: tuple[int, ...]
    wide: tuple[Problem, ...]
    """Their pieces that are large or undecided, and so gain from observed shield nodes."""
    swept: tuple[Problem, ...]
    """Those whose counts run in a sweep, which observed members can make needless."""


class WideCount(NamedTuple):
    """A count of at least, at most or exactly one in a graph, and the variables that enforce it."""

    tally: Tally
    counters: range
    """The graph's numbers for the count's hidden nodes."""


class QueryShields(NamedTuple):
    """A query's graph, with its constraints and shields, and what goes with it."""

    graph: FactorGraph
    row_factors: tuple[RowFactors, ...]
    """The tables of 1/f that differ from row to row."""
    chunks: Chunks | None
    """The anti-factors for which the graph only has stand-ins."""
    counts: tuple[WideCount, ...]
    """The wide counts in the graph, for which `lowering` has faster methods."""


EvidenceRoute = Chunked | Scope
"""How a piece gets 1/f for the observed states alone. `Chunked`: in chunks. Some of its shield
nodes: as one table, given the findings on those. An empty tuple: as a table for each row."""


class Shields:
    """A network with constraints, checked for zeros of f. Shields are made as queries need them.

    Attributes:
        base: the network as factors.
        pieces: for each group, the problems that its f is the product of.
        excluding: for each group that rules out states of its parents, the obstacles that it rules
            out. The list lacks those of undecided pieces.
        undecided: the pieces with too many states to search for zeros beforehand. Each query checks
            them at the states that its rows observe.
    """

    def __init__(self, base: Base) -> None:
        self.base = base
        self.pieces = [split(p).pieces if p.volume > SMALL else (p,) for p in base.problems]
        self.excluding: dict[int, list[Obstacle]] = {}
        self.undecided: set[Problem] = set()
        self._group_of = {
            piece: n for n, pieces_of_group in enumerate(self.pieces) for piece in pieces_of_group
        }
        self._zero_or_nan: Array | float = 0.0
        """Added to the graph's log scale: NaN where tracing finds that no shield exists."""
        self._forms: dict[Problem, ShieldForm | None] = {}
        self._active: Cache[ActiveGroups] = Cache(64)
        self._graphs: Cache[tuple[FactorGraph, tuple[WideCount, ...]]] = Cache(16)
        if len(self._group_of) > 1:
            enumerate_together(self._group_of)
        excludes = base.net.unsatisfiable == "exclude"
        for piece, number in self._group_of.items():
            # A sweep for each state of the causes is slow, and evidence on them may spare it.
            can_wait = piece.enforcement.tallies and not excludes
            if can_wait and piece.traced and piece.volume > SMALL:
                self.undecided.add(piece)  # Any entry of a traced table may be 0.
                continue
            try:
                self._decide(piece, SMALL if can_wait else MOST_STATES)
            except Undecided:
                self.undecided.add(piece)
                if excludes:
                    self.excluding.setdefault(number, [])
            except ShieldError:
                # A small piece is checked in full. If its whole group would only be checked row by
                # row, the rows in which it can hold must still be answered.
                if (group := base.problems[number]) is piece or not is_checked_by_row(group):
                    raise
                self.undecided.add(piece)

    def _decide(self, piece: Problem, most: int = MOST_STATES) -> None:
        """Find a piece's zeros, and refuse or exclude those that can occur.

        Args:
            most: joint states to go through, past which `Undecided` is raised.
        """
        base, number = self.base, self._group_of[piece]
        problem = base.problems[number]
        for obstacle in [each.within(problem, piece) for each in obstacles(piece, most)]:
            if ruled_out_nearby(base, problem, obstacle):
                continue
            if base.net.unsatisfiable == "exclude":
                self.excluding.setdefault(number, []).append(obstacle)
            else:
                self._zero_or_nan += refuse(base, problem, obstacle)
        self.undecided.discard(piece)

    @staticmethod
    def of(net: Network, for_rows: bool = False) -> "Shields":
        """The shields of a checked network, cached on it like its `Base`.

        Args:
            for_rows: leave undecided pieces to `factors`, which checks them for its rows. Otherwise
                they are decided now, or raise `Undecided`.
        """
        shields = net.memo.get("shields") or Shields(Base.of(net))
        shields = shields if net.traced else net.memo.setdefault("shields", shields)
        if not for_rows:
            for piece in filter(shields.undecided.__contains__, shields._group_of):
                shields._decide(piece)
        return shields

    def factors(
        self, rows: Rows, asked: Sequence[int], options: Options = DEFAULTS, chunked: bool = False
    ) -> QueryShields:
        """The graph for a query on these rows.

        Args:
            asked: the nodes whose posteriors are wanted.
            chunked: the caller can go through an anti-factor in chunks.
        """
        active = self.active(rows, asked)
        by_row: list[RowFactors] = []
        routes: dict[Problem, EvidenceRoute] = {}
        for piece in active.wide:
            seen = self._observed(piece, rows)
            if len(seen.columns) < piece.inputs:
                may_chunk = chunked and _suits_chunks(piece, seen, rows)
                if self._has_full_form(piece, seen, may_chunk):
                    continue
                if _blanks_unknown(rows):
                    seen = self._seen(piece, rows, assume_complete=True)
                if may_chunk and not _fits_whole(piece, seen, options):
                    routes[piece] = Chunked.of(piece, seen, {*asked}, options)
                    continue
                self._check_size(piece, seen, options)
            by_findings = all(piece.numbers[v] in self.base.fixed for v in seen.columns)
            if by_findings and seen.columns and piece not in self.undecided:
                routes[piece] = seen.columns
            else:
                routes[piece] = ()
                by_row.append(self._checked(piece, anti_factor_by_row(piece, seen, options)))
        apart = self._apart(active.swept, rows)
        key = active.groups, apart, *routes.items()
        graph, counts = self._graphs.fetch(key, self._graph, active.groups, apart, routes, options)
        parts = [route for route in routes.values() if isinstance(route, Chunked)]
        chunks = Chunks(parts, self._meets_zero) if parts else None
        return QueryShields(graph, tuple(by_row), chunks, counts)

    def active(self, rows: Rows, asked: Sequence[int]) -> ActiveGroups:
        """The groups that a query depends on, cached by its columns and the nodes asked."""
        key = rows.columns, tuple(asked), *rows.soft_scopes
        return self._active.fetch(key, self._find_active, key)

    def prior(self) -> "Shields":
        """The shields of the network without its findings, except those of an exported shield."""
        net = self.base.net
        findings = {name: label for name, label in net.findings.items() if name in net.helpers}
        if len(findings) == len(net.findings):
            return self
        return Shields.of(net.replace(findings=findings, unsatisfiable="exclude"))

    def log_kept(self) -> float:
        """ln of the prior probability of the parent states that are not excluded."""
        if not self.excluding:
            return 0.0
        prior = self.prior()
        kept, everything = (
            solve(graph, NO_EVIDENCE, MASS, UNCOMPILED).log_mass[0]
            for graph in (prior.factors(NO_EVIDENCE, ()).graph, prior.base.graph())
        )
        return min(float(kept - everything), 0.0)

    def _find_active(self, needed: Iterable[Sequence[int]]) -> ActiveGroups:
        """The groups at or above the `needed` nodes, the findings and any excluded states."""
        base = self.base
        starts = set(base.fixed).union(*needed, *[base.groups[n].shield for n in self.excluding])
        unlisted = self.excluding.keys() & {self._group_of[piece] for piece in self.undecided}
        starts.update([base.groups[number].members[0] for number in unlisted])
        groups = base.groups_among(base.above(starts))
        pieces = [piece for number in groups for piece in self.pieces[number]]
        wide = [piece for piece in pieces if piece.volume > SMALL or piece in self.undecided]
        swept = [piece for piece in pieces if piece.enforcement.tallies]
        return ActiveGroups(tuple(groups), tuple(wide), tuple(swept))

    def _apart(self, pieces: Sequence[Problem], rows: Rows) -> frozenset[Problem]:
        """The pieces so nearly observed in every row that their rules are best enforced apart."""
        if not pieces:
            return frozenset()
        known = Pattern.of(rows, frozenset()).sliced.union(self.base.fixed)
        return frozenset([piece for piece in pieces if piece.nearly_observed(known)])

    def _unchecked(self, piece: Problem) -> bool:
        """Whether states at which f is 0 were neither ruled out nor excluded."""
        return piece in self.undecided and self._group_of[piece] not in self.excluding

    def _meets_zero(self, piece: Problem) -> None:
        """Called when a chunk has a zero of f: an `_unchecked` piece must now be decided."""
        if self._unchecked(piece):
            self._decide(piece)

    def _checked(self, piece: Problem, inverse: RowFactors) -> RowFactors:
        """The rows' ln 1/f, after checking any zeros of an `_unchecked` piece in them.

        A row in which f is 0 throughout is an error, or NaN under tracing. A zero at only some
        states of its hidden shield nodes may be harmless, so the piece is then decided.
        """
        if not self._unchecked(piece):
            return inverse
        logs = inverse.table
        if is_traced(logs):
            return inverse._replace(table=namespace(logs).where(logs == -np.inf, np.nan, logs))
        zero = inverse.entries == -np.inf
        refuse_rows(piece, np.flatnonzero(zero.all(axis=1)).tolist())
        if zero.any():
            self._decide(piece)
        return inverse

    def _form(self, piece: Problem) -> ShieldForm | None:
        """A piece's exact shield for all states, made once. None if it has none."""
        if piece not in self._forms:
            self._forms[piece] = piece_form(self.base, piece, stable=True)
        return self._forms[piece]

    def _observed(self, piece: Problem, rows: Rows) -> Rows:
        """`_seen`. Traced codes count as complete only if the piece cannot do without them."""
        if not (_blanks_unknown(rows) and piece in self.undecided):
            return self._seen(piece, rows, assume_complete=False)
        if piece.volume <= MOST_TRACED:
            with suppress(ShieldError):  # A shield for all states would allow blanks.
                self._decide(piece)
        return self._seen(piece, rows, assume_complete=piece in self.undecided)

    def _has_full_form(self, piece: Problem, seen: Rows, may_chunk: bool) -> bool:
        """Whether a piece has a shield for all states of its shield nodes, whatever is `seen`.

        An undecided piece has none. It is decided here if the evidence would spare no work.

        Args:
            may_chunk: chunks can serve instead, so a table that is too large is no error.
        """
        # Tracing keeps repeated rows, so f for every row can take more passes than all of f.
        little_seen = piece.volume_of(seen.columns) <= (seen.length if piece.traced else 1)
        try:
            if piece in self.undecided and little_seen:
                self._decide(piece)
            return piece not in self.undecided and self._form(piece) is not None
        except (Undecided, NoRoom):
            if not may_chunk:
                raise
            return False

    def _check_size(self, piece: Problem, seen: Rows, options: Options) -> None:
        """Refuse tables of 1/f, one for each row of `seen`, that are too large to hold."""
        entries = piece.volume_of(hidden := piece.unseen(seen))
        if entries > MOST_STATES:
            if piece in self.undecided:
                self._decide(piece)  # A fault in the zeros is the more useful error.
            raise too_many_states(piece, hidden)
        if (needed := 8 * entries * seen.length) > (limit := _row_limit(options)):
            raise TooLarge(
                f"The shield of {piece} has {entries:,} entries for each of {seen.length:,} rows: "
                f"{needed:.3g} bytes, above the limit of {limit:.3g}. Raise memory_limit=, query "
                "fewer rows at a time, or observe more of its shield nodes in every row."
            )

    def _seen(self, problem: Problem, rows: Rows, assume_complete: bool) -> Rows:
        """The shield nodes' states that findings or all rows give, numbered as in the problem.

        Args:
            assume_complete: take traced codes to have no blanks.
        """
        fixed, shield = self.base.fixed, problem.shield_nodes
        column = {node: place for place, node in enumerate(rows.columns) if node not in fixed}
        known = column.keys() & (rows.columns if assume_complete else always_seen(rows))
        variables = [variable for variable, node in enumerate(shield) if node in known]
        codes = np.zeros((rows.length, 0), np.int8)
        if variables:
            codes = rows.codes[:, np.array([column[shield[v]] for v in variables], int)]
        found = {variable: fixed[node] for variable, node in enumerate(shield) if node in fixed}
        if found:
            states = np.tile(np.array(list(found.values()), np.int32), (rows.length, 1))
            codes = namespace(codes).hstack([codes, states])
        return Rows((*variables, *found), codes, complete=frozenset((*variables, *found)))

    def _graph(
        self,
        groups: tuple[int, ...],
        apart: frozenset[Problem],
        routes: dict[Problem, EvidenceRoute],
        options: Options,
    ) -> tuple[FactorGraph, tuple[WideCount, ...]]:
        """The network's graph with the constraints and shields of `groups`, and its wide counts.

        Args:
            apart: the pieces whose rules are enforced each on its own.
            routes: the pieces that do not take their full form.
        """
        base = self.base
        gadgets: list[Placed] = []
        for piece in [piece for number in groups for piece in self.pieces[number]]:
            gadgets.append((piece, piece.enforcement.apart if piece in apart else piece.constraint))
            if (route := routes.get(piece)) is None:
                form = self._form(piece)
                assert form is not None
                gadgets.append((piece, form.gadget))
            elif route and not isinstance(route, Chunked):
                codes = np.array([[base.fixed[piece.numbers[v]] for v in route]])
                gadgets.append((piece, anti_factor_given(piece, Rows(route, codes), options)))
        for number in sorted(self.excluding.keys() - groups):
            gadgets += [(base.problems[number], each.avoided()) for each in self.excluding[number]]
        gadgets += [
            (p, route.stand_in()) for p, route in routes.items() if isinstance(route, Chunked)
        ]
        return base.graph(gadgets, self._zero_or_nan), _wide_counts(len(base.factors), gadgets)


def _blanks_unknown(rows: Rows) -> bool:
    """Whether the codes are traced, and nothing says which of their columns have blanks."""
    return is_traced(rows.codes) and rows.complete is None


def _suits_chunks(piece: Problem, seen: Rows, rows: Rows) -> bool:
    """Whether 1/f over the shield nodes that are not `seen` could go in chunks.

    Not if some rows observe such a node: each pattern of blanks then has a smaller table.
    """
    hidden = piece.unseen(seen)
    if not _FEWEST_IN_CHUNKS <= piece.volume_of(hidden) <= MOST_IN_CHUNKS:
        return False
    return ever_seen(rows).isdisjoint([piece.numbers[variable] for variable in hidden])


def _fits_whole(piece: Problem, seen: Rows, options: Options) -> bool:
    """Whether every row of `seen` can hold its whole table of 1/f at once."""
    entries = piece.volume_of(piece.unseen(seen))
    total = entries * seen.length
    return entries <= MOST_STATES and 8 * total <= _row_limit(options) and has_room(total)


def _row_limit(options: Options) -> float:
    return options.memory_limit or _ROW_BYTES


def _wide_counts(first: int, gadgets: list[Placed]) -> tuple[WideCount, ...]:
    """The wide counts of at least, at most or exactly one among a graph's gadgets.

    Args:
        first: the graph's number for the first of the gadgets' hidden nodes.
    """
    counts = []
    for piece, gadget in gadgets:
        counters = range(first, first := first + len(gadget.hidden))
        if piece.volume > SMALL and piece.tally and gadget is piece.constraint:
            tally = piece.tally.shortest()
            if tally.cap == 1 <= tally.high or (tally.cap == 2 and tally.high == 1 >= tally.low):
                scope = tuple([piece.numbers[variable] for variable in tally.scope])
                counts.append(WideCount(tally._replace(scope=scope), counters))
    return tuple(counts)
