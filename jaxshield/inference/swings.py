"""The result of `sensitivity`, and how far its answer swings when an entry of a table changes."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxshield.display import clip, some
from jaxshield.engine.options import Options
from jaxshield.engine.types import Rows
from jaxshield.errors import ModelError, check_share, check_whole
from jaxshield.inference.omission import findings_by_node
from jaxshield.inference.results.named import Named
from jaxshield.inference.variants import Tables, bearing_on, marginals_of_variants
from jaxshield.model.entries import blocks_of
from jaxshield.model.entry_names import entry_name, largest_by_row, table_rows
from jaxshield.model.labels import AnyOf, Label
from jaxshield.model.network import Network

_ROUNDING = 1e-13
"""A swing below this share of the answer is rounding error, and is left out."""


class Swing(NamedTuple):
    """How the answer of `sensitivity` moves with one entry of a table.

    Attributes:
        node: the name of the table's node.
        entry: the entry, as text.
        value: the entry's present value.
        lower, higher: the answer with the entry lowered, and with it raised.
    """

    node: str
    entry: str
    value: float
    lower: float
    higher: float


class Sensitivity(Named):
    """What `sensitivity` returns: `{name: array}` of derivatives, shaped like the tables.

    Attributes:
        source: the network.
        node, state: the name and the label whose posterior probability is the answer.
    """

    source: Network
    node: str
    state: Label | AnyOf
    _rows: Rows
    _options: Options

    @property
    def target(self) -> str:
        """The answer's name, such as "P(Flu=yes | Fever=yes)"."""
        net, rows = self.source, self._rows
        codes = dict(zip(rows.columns, self._case().codes[0].tolist(), strict=True))
        given = [
            f"{name}={net.variables[name][codes[v]]}" if codes.get(v, -1) >= 0 else f"{name} soft"
            for v, seen in findings_by_node(rows).items()
            if seen[0] and (name := net.names[v])
        ]
        given += [f"{k}={label}" for k, label in net.findings.items() if k not in net.helpers]
        asked = f"{clip(self.node)}={clip(self.state, 40 if isinstance(self.state, AnyOf) else 20)}"
        return f"P({asked}{' | ' * bool(given)}{some(given, 3)})"

    def swings(
        self, change: float = 0.1, top: int = 15, nodes: Any = None
    ) -> tuple[float, list[Swing]]:
        """The answer for one case, and a `Swing` for each of the `top` entries that matter most.

        An entry is lowered and raised by the share `change` of itself, the rest of its row varies
        in proportion, and the answer is computed anew. Each row has one entry, chosen by its
        derivative among those that are above 0 and at most a half.
        """
        check_share("change", change, 0.1)
        top = check_whole("top", top, 1)
        net, rows = self.source, self._case()
        if all(np.isnan(array).all() for array in self.values()):
            raise ModelError("The evidence is impossible, so there is no answer to vary.")
        target = net.variables.number(self.node)
        chosen = bearing_on(net, rows, [target])
        chosen &= set(range(len(net)) if nodes is None else net.variables.select(nodes))
        tables = {node: table_rows(net, node) for node in sorted(chosen)}
        gains = {
            node: self[net.names[node]].reshape(array.shape) * array * (array <= 0.5)
            for node, array in tables.items()
        }
        entries = largest_by_row(gains, top)
        answers = self._answers(entries, float(change)).tolist()
        found = [
            Swing(net.names[n], entry_name(net, n, *at), float(tables[n][*at]), lower, higher)
            for (n, *at), lower, higher in zip(entries, answers[1::2], answers[2::2], strict=True)
            if abs(higher - lower) > _ROUNDING * answers[0]
        ]
        # In float32, swings that differ only by rounding keep their order.
        return answers[0], sorted(found, key=lambda x: -np.float32(abs(x.higher - x.lower)))

    def _case(self) -> Rows:
        """The evidence, which must be one case."""
        if self._rows.length != 1:
            raise ModelError(
                f"This result is for {self._rows.length:,} rows. Call sensitivity on one case."
            )
        return self._rows

    def _answers(self, entries: list[tuple[int, int, int]], change: float) -> np.ndarray:
        """The answer as it is, and then with each entry (node, row, state) lowered and raised."""
        net, leaves = self.source, jax.tree.leaves(self.source.tables)
        blocks, edits = blocks_of(net), []
        for node, row, state in entries:
            size = net.variables.sizes[node]
            arrays = [n for n, block in enumerate(blocks) if block.node == node]
            # A noisy table has several arrays, through which its rows are counted.
            starts = [(blocks[n].span.start - blocks[arrays[0]].span.start) // size for n in arrays]
            link = int(np.searchsorted(starts, row, "right")) - 1
            before = table_rows(net, node)[row]
            for value in before[state] * (1 - change), before[state] * (1 + change):
                after = before * (1 - value) / (1 - before[state])
                after[state] = value
                edits.append((arrays[link], row - starts[link], after))
        varying = {block for block, _, _ in edits}

        def tables(span: slice) -> Tables:
            stacks = {n: leaves[n][None].repeat(span.stop - span.start, axis=0) for n in varying}
            for variant in range(max(span.start, 1), span.stop):
                block, row, after = edits[variant - 1]
                stacks[block][variant - span.start].reshape(-1, len(after))[row] = after
            return stacks

        target = net.variables.number(self.node)
        arguments = self._rows, [target], replace(self._options, dtype="float64"), len(edits) + 1
        found = marginals_of_variants(net, *arguments, varying, tables)
        return found[:, 0, net.variables.codes(target, self.state)].sum(axis=-1)
