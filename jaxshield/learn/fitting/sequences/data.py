"""The sequences that a dynamic network is fitted to, as rows to optimise and to count."""

from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxshield.engine.runtime.chunks import merge_repeats
from jaxshield.engine.types import RowFactors, Rows
from jaxshield.errors import EvidenceError
from jaxshield.evidence.cases import check_row_weights
from jaxshield.evidence.likelihood import Likelihood
from jaxshield.evidence.reading import SequenceReading
from jaxshield.evidence.sequence_encoding import ObservedSequences, as_sequences, observe_sequences
from jaxshield.evidence.sequences import Sequences
from jaxshield.evidence.timeline import Timeline
from jaxshield.learn.fitting.data import DISTINCT_SHARE, NOT_TRACEABLE, Data
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.tracing import concrete, is_traced


def as_rows(seen: ObservedSequences) -> Rows:
    """Sequences as `Rows`, one for each, which can be weighted, merged and batched as cases are.

    The codes are (sequences, 1 + steps * columns): the length, and then the codes of each step in
    turn. A soft factor has an axis of steps after that of the rows. Only `from_rows` can read them,
    not the engine.
    """
    count, steps, width = seen.codes.shape
    codes = np.empty((count, 1 + steps * max(width, 1)), np.int32)
    codes[:, 0], codes[:, 1:] = seen.lengths, seen.codes.reshape(count, -1) if width else -1
    soft = [
        RowFactors(tuple(zip(key)), x.values, x.log is not None)
        if isinstance(key, tuple)
        else RowFactors(((key,),), x.values[:, :, None], x.log is not None)
        for key, x in seen.likelihoods.items()
    ]
    return Rows(seen.columns, codes, tuple(soft), seen.weights)


def from_rows(rows: Rows) -> ObservedSequences:
    """The inverse of `as_rows`. The rows may be traced."""
    width = len(rows.columns)
    codes = rows.codes[:, 1:].reshape(rows.length, -1, max(width, 1))[..., :width]
    likelihoods: dict[Any, Likelihood] = {}
    for scopes, table, log in rows.soft:
        nodes = tuple([node for (node,) in scopes])
        key, values = (nodes[0], table[:, :, 0]) if len(nodes) == 1 else (nodes, table)
        likelihoods[key] = Likelihood.of(values, log)
    lengths = rows.codes[:, 0]
    return ObservedSequences(
        rows.columns, codes, lengths, likelihoods, False, rows.weights, Timeline()
    )


class SequenceData(Data):
    """Sequences that all have a step and a weight above 0, as the rows of `as_rows`.

    Attributes:
        first: step 0 of each, as cases of the network's template.
        later: the other steps likewise, each with the step before it.
        labels: the labels of the caller's sequences, if they have any.
        column: `{node: its codes}`, each (sequences, steps).
    """

    def __init__(self, net: DynamicNetwork, rows: Rows, positions: np.ndarray, labels: Any) -> None:
        self.net, self.rows, self.positions, self.labels = net, rows, positions, labels
        seen = from_rows(rows)
        codes, lengths, columns = concrete(seen.codes), concrete(seen.lengths), seen.columns
        self.column = {node: codes[..., place] for place, node in enumerate(columns)}

        # At step 0, a column also gives the state of its node's stand-in.
        own = [p for p, node in enumerate(columns) if net.initial_sources[node] != node]
        names = (*columns, *[net.initial_sources[columns[place]] for place in own])
        cases = Rows(names, np.hstack([codes[:, 0], codes[:, 0, own]]), weights=rows.weights)
        self.first = Data(cases, positions)

        # Later, the step before gives the states of the template's roots.
        roots = {node: net.table_count + place for place, node in enumerate(net.carried)}
        back = [place for place, node in enumerate(columns) if node in roots]
        names = (*columns, *[roots[columns[place]] for place in back])
        within = np.arange(1, codes.shape[1]) < lengths[:, None]
        pairs = np.hstack([codes[:, 1:][within], codes[:, :-1, back][within]])
        weights = None if rows.weights is None else concrete(rows.weights).repeat(lengths - 1)
        self.later = Data(Rows(names, pairs, weights=weights), positions.repeat(lengths - 1))

    @staticmethod
    def of(
        net: DynamicNetwork, data: Any, weights: Any, ignore: Any, reading: SequenceReading
    ) -> "SequenceData":
        """The caller's data. `weights` is as for `Data.read`, with one for each sequence."""
        column, weights = (weights, None) if isinstance(weights, str) else (None, weights)
        data = Sequences([], np.zeros((1, 0))) if data is None else data  # For a loss(net).
        data = as_sequences(net.variables, data, ignore, reading, column)
        if any(map(is_traced, jax.tree.leaves(data))):
            raise EvidenceError(NOT_TRACEABLE)
        seen = observe_sequences(net.variables, data, ignore)
        if weights is not None:
            try:
                weights = check_row_weights(weights, len(data), data.index)
            except EvidenceError as error:
                raise EvidenceError(
                    f"{error} Here the rows are whole sequences. For weights beside the steps, "
                    "give the name of their column."
                ) from None
            seen = seen._replace(weights=weights * (1.0 if seen.weights is None else seen.weights))
        kept = np.flatnonzero(seen.lengths * (1 if seen.weights is None else seen.weights))
        if not len(kept):
            raise EvidenceError(
                "The data has no observation to fit to: every sequence is empty or of weight 0."
            )
        return SequenceData(net, as_rows(seen).take(kept), kept, data.index)

    def without(self, rows: np.ndarray) -> "SequenceData":
        if rows.all():
            raise EvidenceError(
                "The data has no observation to fit to: every sequence is impossible."
            )
        return SequenceData(self.net, self.rows.take(~rows), self.positions[~rows], self.labels)

    @cached_property
    def distinct(self) -> Rows:
        return merge_repeats(self.weighted, DISTINCT_SHARE)[0]
