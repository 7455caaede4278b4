"""The result of `decide`. Beyond the expected utility, its parts are made when they are read."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxshield.display import MOST_ITEMS, Sheet, clip, more
from jaxshield.engine.runtime.machine import this_machine
from jaxshield.engine.types import Scope
from jaxshield.errors import ModelError, OptionError, TooLarge, listing
from jaxshield.evidence.row_index import RowIndex
from jaxshield.inference.decisions.batches import SolvedRows
from jaxshield.inference.decisions.expectation import PolicyTable
from jaxshield.inference.decisions.solution import Solution, filled_out, first_best
from jaxshield.inference.decisions.tables import OptionValues, Policy, utility_text
from jaxshield.model.expansion import _certain
from jaxshield.model.findings import given_findings
from jaxshield.model.labels import LabelIndex
from jaxshield.model.network import Network
from jaxshield.model.variables import Variables
from jaxshield.modes import numpy_rules
from jaxshield.segments import starts_of
from jaxshield.tracing import Array, is_traced, namespace

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T", Policy, OptionValues)


class _ByDecision(Mapping[str, T]):
    """`{decision: table}`, each made when it is first read."""

    def __init__(self, names: Sequence[str], make: Callable[[str], T]) -> None:
        self._names, self._make, self._made = names, make, dict[str, T]()

    def __getitem__(self, name: str) -> T:
        if name not in self._made:
            if (number := LabelIndex(self._names).find(name)) is None:
                raise ModelError(
                    f"{name!r} is not a decision that is still to be taken. Those are: "
                    f"{listing(self._names) or 'none'}."
                )
            self._made[name] = self._make(self._names[number])
        return self._made[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._names else default

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        shown = [repr(self[name]) for name in self._names[:MOST_ITEMS]]
        return "\n\n".join(shown + more(len(self), "decisions", MOST_ITEMS))


class _Next(NamedTuple):
    """Each row's next decision. The arrays have the rows first, also for one case."""

    decision: Array
    """Its position among those not yet taken, or -1."""
    action: Array
    """The position of its best option on the evidence so far, or -1."""
    values: Array
    """The expected utility of taking each option now, (rows, the most options of any), or NaN."""
    settled: Array
    """Whether the policy chooses `action` in every situation that can occur."""


class _Facts(NamedTuple):
    """The static part of a `Strategy`."""

    decisions: Variables
    """The options of each decision that some row has not yet taken, earlier ones first."""
    exact: bool
    memory: str
    batched: bool
    row_index: RowIndex
    findings: str
    """The diagram's findings, as they are printed."""


@jax.tree_util.register_pytree_node_class
class Strategy:
    """The best policies of an influence diagram, and what they are worth. Print it to see them.

    Attributes:
        expected_utility: of following the policies: a number, or (rows,) for a table of cases.
        policy: `{decision: Policy}` for those not yet taken, earlier ones first.
        options: `{decision: OptionValues}`, the expected utility of each option.
        exact: whether the policies are known to be the best.
        memory: "full" or "limited".
        batched: whether the evidence was a table.
    """

    policy: Mapping[str, Policy]
    options: Mapping[str, OptionValues]
    _batch: SolvedRows

    def __init__(self, expected_utility: Array, facts: _Facts) -> None:
        self.expected_utility, self._facts = expected_utility, facts
        self.exact, self.memory, self.batched = facts.exact, facts.memory, facts.batched

    @classmethod
    def of(
        cls, batch: SolvedRows, values: Array, memory: str, batched: bool, index: Any, findings: str
    ) -> "Strategy":
        """For `decide`: the strategy of some solved rows, with `values` as expected utilities."""
        lowered = batch.parts[0].expectations.lowered
        pending = {decision for part in batch.parts for decision in part.policies}
        names = lowered.named([decision for decision in lowered.information if decision in pending])
        decisions = Variables({name: lowered.net.variables[name] for name in names})
        exact = all(part.exact for part in batch.parts)
        facts = _Facts(decisions, exact, memory, batched, RowIndex(index), findings)
        made = cls(values if batched else values[0], facts)
        made._batch = batch
        made.policy = _ByDecision(names, lambda name: made._table(name, Policy))
        made.options = _ByDecision(names, lambda name: made._table(name, OptionValues))
        return made

    def tree_flatten(self) -> tuple[Any, _Facts]:
        # Not a dataclass of its fields: the tables are made only now, if they have not been read.
        tables = [*self.policy.values()], [*self.options.values()]
        return (self.expected_utility, *tables, self._next), self._facts

    @classmethod
    def tree_unflatten(cls, facts: _Facts, leaves: Any) -> "Strategy":
        made, names = cls(leaves[0], facts), facts.decisions.names
        made.policy, made.options = (
            _ByDecision(names, dict(zip(names, x, strict=True)).__getitem__) for x in leaves[1:3]
        )
        vars(made)["_next"] = leaves[3]
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return Strategy.tree_unflatten, self.tree_flatten()[::-1]

    def _answered(self, table: Array, blank: float) -> Array:
        """A table with the rows first, blanked in those that have no answer."""
        xp = namespace(table, self.expected_utility)
        missing = xp.isnan(self.expected_utility).reshape(-1, *[1] * (table.ndim - 1))
        return xp.where(missing, blank, table) if xp is not np or missing.any() else table

    @numpy_rules()
    def _table(self, name: str, kind: type[T]) -> T:
        """A decision's policy or options for all rows, given every node that any row needs."""
        batch = self._batch
        lowered, blank = batch.parts[0].expectations.lowered, -1 if kind is Policy else np.nan
        decision, sizes = lowered.net.variables.numbers[name], lowered.sizes
        scopes = [
            part.policies[decision].scope for part in batch.parts if decision in part.policies
        ]
        given = tuple(sorted(set().union(*scopes)))
        scope = given if kind is Policy else (*given, decision)
        if 8 * batch.length * math.prod([sizes[v] for v in scope]) > this_machine().free:
            raise TooLarge(
                f"Between them, these rows leave {len(given)} nodes open that {name!r} depends on: "
                "too many for one table. Read .action or .to_frame(), or pass fewer rows."
            )

        def of_part(part: Solution) -> tuple[Scope, Array]:
            if (policy := part.policies.get(decision)) is None:
                return (), np.full(1, blank)
            return (
                policy if kind is Policy else ((decision, *policy.scope), part.options(decision)[0])
            )

        tables = [filled_out(*of_part(part), scope, sizes, part.length) for part in batch.parts]
        table = self._answered(batch.joined(tables), blank)
        axes = Variables({x: lowered.net.variables[x] for x in lowered.named([*given, decision])})
        return kind(table if self.batched else table[0], axes, self._facts.row_index, self.batched)

    @cached_property
    @numpy_rules()
    def _next(self) -> _Next:
        """Each row's next decision, with its options averaged over what is still to be seen."""
        parts, decisions = self._batch.parts, self._facts.decisions
        lowered = parts[0].expectations.lowered
        width = max([lowered.sizes[d] for p in parts for d in p.schedule.decisions[:1]], default=0)

        def of_part(part: Solution) -> _Next:
            if not part.schedule.decisions:
                none = np.full(1, -1)
                return _Next(none, none, np.full((width, 1), np.nan), np.ones(1, bool))
            decision = part.schedule.decisions[0]
            values, chances = part.options(decision)
            xp, codes = namespace(values), part.policies[decision].table
            codes, chances = codes.reshape(-1, codes.shape[-1]), chances.reshape(-1, part.length)
            values = xp.where(chances > 0, values.reshape(len(values), *chances.shape), 0.0)
            forbidden = ~xp.isfinite(values)
            means = (xp.where(forbidden, 0.0, values) * chances).sum(axis=1)
            means = xp.where(forbidden.any(axis=1), -np.inf, means)
            action = codes[0] if len(codes) == 1 else first_best(means)
            settled = ((codes == action) | (chances == 0)).all(axis=0)
            action = xp.where(means.max(axis=0) > -np.inf, action, -1)
            means = xp.concatenate([means, np.full((width - len(means), part.length), np.nan)])
            return _Next(
                np.array([decisions.numbers[lowered.names[decision]]]), action, means, settled
            )

        decision, action, values, settled = map(
            self._batch.joined, zip(*map(of_part, parts), strict=True)
        )
        return _Next(decision, self._answered(action, -1), self._answered(values, np.nan), settled)

    def _unbatch(self, values: Array) -> Any:
        return values if self.batched else values[0]

    def _concrete_next(self) -> _Next:
        if any(map(is_traced, self._next)):
            raise OptionError(
                "Labels cannot be traced. Use .codes of a policy, or return the result."
            )
        return _Next(*map(np.asarray, self._next))

    @property
    def next(self) -> Any:
        """The name of the first decision not yet taken, or None; (rows,) for a table."""
        names = np.array([*self._facts.decisions.names, None], object)
        return self._unbatch(names[self._concrete_next().decision])

    @property
    def action(self) -> Any:
        """The best option of the next decision on the evidence so far; (rows,) for a table."""
        decisions, (decision, action, _, _) = self._facts.decisions, self._concrete_next()
        labels = np.array([*[x for states in decisions.values() for x in states], None], object)
        starts = starts_of([*decisions.sizes, 1])
        return self._unbatch(labels[np.where(action < 0, -1, starts[decision] + action)])

    @property
    def settled(self) -> Any:
        """Whether `action` is the choice whatever is still to be seen; (rows,) for a table."""
        return self._unbatch(self._next.settled)

    @property
    def index(self) -> "pd.Index | None":
        """The index of the pandas frame that this answers, if it does."""
        return self._facts.row_index.of(len(self.expected_utility)) if self.batched else None

    def to_frame(self) -> "pd.DataFrame":
        """A pandas frame with a row for each case.

        Its columns are "decision" (which is `next`), "action", "settled", "expected_utility", and
        for each option, as "decision=option", the expected utility of taking it now.
        """
        import pandas as pd

        decisions, (decision, _, values, settled) = self._facts.decisions, self._concrete_next()
        columns: dict[str, Any] = {
            "decision": np.array(self.next, object, ndmin=1),
            "action": np.array(self.action, object, ndmin=1),
            "settled": settled,
            "expected_utility": np.array(self.expected_utility, ndmin=1),
        }
        for number in np.unique(decision[decision >= 0]):
            name = decisions.names[number]
            for code, state in enumerate(decisions[name]):
                columns[f"{name}={state}"] = np.where(decision == number, values[:, code], np.nan)
        return pd.DataFrame(columns, self.index)

    @cached_property
    def network(self) -> Network:
        """A `Network` in which each decision follows its policy, with the case as its findings.

        Likelihoods are not among those, so give them to its queries again.
        """
        if self.batched or "_batch" not in vars(self) or is_traced(self.expected_utility):
            raise OptionError(
                "Only the result of decide for one case has a network, and not under a JAX "
                "transformation. Call decide on that case alone."
            )
        (part,) = self._batch.parts
        lowered, codes = part.expectations.lowered, part.expectations.codes
        net, nodes = lowered.net, list(lowered.net.nodes)
        for decision in lowered.information:
            given, table = part.policies.get(decision) or PolicyTable((), codes[decision])
            table = _certain(np.asarray(table[..., 0], int), lowered.sizes[decision])
            nodes[decision] = nodes[decision].replace(parents=lowered.named(given), table=table)
        findings = {
            nodes[v].name: nodes[v].states[x[0]] for v, x in codes.items() if v < len(nodes)
        }
        return net.replace(nodes=nodes, findings=findings)

    def sheets(self) -> list[Sheet]:
        """The tables that are printed: the expected utility, and the first policies."""
        if self.batched or is_traced(self.expected_utility):
            title = f"Strategy([{listing(self.policy)}], shape: {np.shape(self.expected_utility)})"
            shown = []
        else:
            title = f"Expected utility: {utility_text(self.expected_utility)}"
            names = list(self.policy)[:MOST_ITEMS]
            shown = [self.policy[x].sheet()._replace(title=f"Policy of {clip(x)}") for x in names]
            shown += [Sheet(line) for line in more(len(self.policy), "decisions", MOST_ITEMS)]
        notes = ["Not exact: no one policy can be improved, but several together may be."]
        notes = notes * (not self.exact) + given_findings(self._facts.findings)
        return [Sheet(title, notes=notes), *shown]

    def __repr__(self) -> str:
        return "\n".join([sheet.text() for sheet in self.sheets()])

    def _repr_html_(self) -> str:
        return "".join([sheet.html() for sheet in self.sheets()])
