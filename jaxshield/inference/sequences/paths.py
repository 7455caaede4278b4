"""Paths over time: the most probable one (Viterbi's algorithm), and random ones."""

from typing import Any

import jax
import numpy as np

from jaxshield.engine.options import Options
from jaxshield.engine.scan.solve import scan
from jaxshield.engine.scan.types import ScanEvidence
from jaxshield.errors import OptionError, check_whole
from jaxshield.evidence.cases import BLANK
from jaxshield.evidence.columns import code_type
from jaxshield.evidence.sequences import Sequences
from jaxshield.inference.sequences.query import SequenceAnswer, SequenceQuery, check_room
from jaxshield.inference.sequences.results import SequenceExplanation
from jaxshield.lowering.dynamic import simulation, step_graphs
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.tracing import Array, is_traced, namespace


def most_probable_paths(
    net: DynamicNetwork, data: Any, nodes: Any, impossible: str, options: Any
) -> SequenceExplanation:
    """`most_probable` for a dynamic network."""
    query, variables = SequenceQuery(net, data, options), net.variables
    numbers = tuple(range(len(net)) if nodes is None else dict.fromkeys(variables.select(nodes)))
    answer = query.answer("max", numbers)
    query.refuse_impossible(answer, impossible)
    codes, log_probability, seen = _codes(query, answer), answer.log_evidence, query.seen
    xp = namespace(log_probability)
    possible = xp.isfinite(log_probability)
    if query.traced:  # Scan again with the path as evidence, which JAX can differentiate.
        others = [place for place, node in enumerate(seen.columns) if node not in numbers]
        columns = (*numbers, *[seen.columns[place] for place in others])
        given = xp.concatenate(
            [codes, seen.codes[..., np.array(others, int)].astype(codes.dtype)], 2
        )
        again = SequenceQuery(net, seen._replace(columns=columns, codes=given), dict(options))
        again.evidence = again.evidence._replace(complete=frozenset(numbers))
        log_probability = again.answer("mass").log_evidence
    found = codes, xp.where(possible, log_probability, np.nan), seen.lengths
    names = tuple([net.names[node] for node in numbers])
    return SequenceExplanation(variables, names, *query.unbatch(found), seen.timeline)


def _codes(query: SequenceQuery, answer: SequenceAnswer) -> Array:
    """An answer's states of all nodes as one array, (sequences, steps, nodes)."""
    xp, shape = namespace(answer.log_evidence), query.seen.codes.shape[:2]
    kind = code_type(query.net.variables.sizes) if xp is np else np.int32
    parts = [part[..., None].astype(kind) for part in answer.parts.values()]
    return xp.concatenate([np.zeros((*shape, 0), kind), *parts], axis=2)


def sample_paths(
    net: DynamicNetwork, n: int, data: Any, seed: Array, impossible: str, options: Any
) -> Sequences:
    """`sample` for a dynamic network: `n` new sequences, or `n` paths for each one in `data`.

    Given evidence, that is forward filtering and backward sampling. `seed` is two 32-bit words.
    """
    steps = options.pop("steps", None)
    if (data is None) == (steps is None):
        raise OptionError(
            "Say how long the samples of a dynamic network are: either with steps=, or with "
            "evidence, whose sequences have their own lengths."
        )
    if data is None:
        return Sequences(
            net.names, _simulate(net.checked(), n, steps, seed, options), states=net.variables
        )
    given = SequenceQuery(net, data, options)
    seen = given.seen
    if impossible != "nan" and not given.traced:
        given.refuse_impossible(given.answer("mass"), impossible)
    check_room(n * len(seen.codes), seen.codes.shape[1], len(net), given.traced)
    codes, lengths, likelihoods = jax.tree.map(
        lambda x: x.repeat(n, axis=0), (seen.codes, seen.lengths, [*seen.likelihoods.values()])
    )
    repeated = seen._replace(
        codes=codes,
        lengths=lengths,
        likelihoods=dict(zip(seen.likelihoods, likelihoods, strict=True)),
    )
    query = SequenceQuery(net, repeated, dict(options))
    answer = query.answer("sample", tuple(range(len(net))), seed=seed)
    paths = Sequences(net.names, _codes(query, answer), lengths, states=net.variables)
    return paths.with_timeline(seen.timeline.take(np.arange(len(seen.codes)).repeat(n), 0))


def _simulate(net: DynamicNetwork, n: int, steps: int, seed: Array, given: Any) -> Array:
    """The codes of `n` sequences drawn without evidence, (n, steps, nodes)."""
    steps = check_whole("steps", steps, 1)
    options = Options.of(given)
    check_room(n, steps, len(net), net.traced or is_traced(seed))
    graphs = step_graphs(net, options)
    slices, order = simulation(net, graphs)
    nothing = np.zeros((n, steps, 0), np.int8)
    series = ScanEvidence(nothing, nothing.astype(float), np.full(n, steps), seed=seed)
    found = scan(slices, series, "simulate", options)
    codes = found.values[..., np.argsort(order)]
    if not is_traced(codes):
        return codes.astype(code_type(net.variables.sizes))
    valid = ~namespace(codes).isnan(found.log_mass + graphs[0].log_scale + graphs[1].log_scale)
    return namespace(codes).where(valid[:, None, None], codes, BLANK)
