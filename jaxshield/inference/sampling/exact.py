"""Exact samples from a model, given any evidence.

The nodes with evidence and their ancestors, called *upstream* here, are drawn by exact inference.
All others are then drawn from their tables, parents first.
"""

from collections.abc import Sequence
from typing import Any, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.engine.runtime.cache import Cache
from jaxshield.engine.runtime.machine import this_machine
from jaxshield.engine.runtime.slicing import row_seeds
from jaxshield.engine.seen import ever_seen
from jaxshield.engine.types import Task
from jaxshield.errors import OptionError, TooLarge, check_whole
from jaxshield.evidence.cases import BLANK, Cases
from jaxshield.evidence.columns import code_type
from jaxshield.evidence.sequences import Sequences
from jaxshield.inference.advice import advises
from jaxshield.inference.options import PathOptions, QueryOptions, SequenceOptions
from jaxshield.inference.query import Query, check_model, own_nodes
from jaxshield.inference.sampling import device
from jaxshield.inference.sampling.batch import SampleBatch, SamplingStep, generator, sample_blocks
from jaxshield.inference.sampling.forward import steps_of
from jaxshield.inference.sampling.traced import traced_samples
from jaxshield.inference.sequences.paths import sample_paths
from jaxshield.lowering.graphs import Model
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.model.findings import shown_findings
from jaxshield.model.network import Network
from jaxshield.progress import progress_bar
from jaxshield.shielding.groups.membership import groups_of
from jaxshield.tracing import Array, is_traced, namespace

_SECONDS_A_DRAW = 5e-9
"""About what NumPy takes for one node of one sample."""


@overload
def sample(
    net: DynamicNetwork,
    n: int,
    evidence: Any = None,
    *,
    steps: int | None = None,
    seed: "int | jax.Array" = 0,
    impossible: str = "error",
    **options: Unpack[SequenceOptions],
) -> Sequences: ...
@overload
def sample(
    net: Model,
    n: int,
    evidence: Any = None,
    *,
    seed: "int | jax.Array" = 0,
    impossible: str = "error",
    **options: Unpack[QueryOptions],
) -> Cases: ...
@advises(evidence="leave out evidence: only the nodes above it need exact inference")
def sample(
    net: Model | DynamicNetwork,
    n: int,
    evidence: Any = None,
    *,
    seed: "int | jax.Array" = 0,
    impossible: str = "error",
    **options: Unpack[PathOptions],
) -> Cases | Sequences:
    """`n` independent, exact samples of all nodes but the helpers, given the evidence.

    Only the ancestors of evidence and findings need exact inference. The other nodes are drawn from
    their own tables, in a network of any size. Works under `jax.jit` and `vmap`.

    Args:
        n: the number of samples. A table of evidence gets `n` for each of its rows, row by row.
        evidence: as in `marginals`, and so are `net` and `options`.
        seed: a whole number or a JAX key. The same call with the same seed gives the same samples.
            Other options, another kind of device, tracing, or so little free memory that the case
            is sliced can give others from the same distribution.
        impossible: "error" raises `ImpossibleEvidence`; "nan" leaves those rows' samples blank.

    Returns:
        `Cases`, whose codes are (n, nodes), or (rows * n, nodes) for a table. A `DynamicNetwork`
        gives `Sequences`: `n` of `steps=` steps, or `n` paths for each sequence of the evidence.

    Example:
        >>> yn = ["yes", "no"]
        >>> wet = js.Node("Wet", yn, ["Rain"], [[0.9, 0.1], [0.1, 0.9]])
        >>> net = js.Network([js.Node("Rain", yn, table=[0.2, 0.8]), wet])
        >>> cases = js.sample(net, 10_000, {"Wet": "yes"}, seed=1)
        >>> cases.codes.shape
        (10000, 2)
        >>> print((cases.to_frame()["Rain"] == "yes").mean().round(1))
        0.7
    """
    n, words = check_whole("n", n), _seed_words(seed)
    if isinstance(net, DynamicNetwork):
        return sample_paths(net, n, evidence, words, impossible, options)
    model = check_model(net)
    nodes = own_nodes(model)
    query = Query(model, evidence, None, options)
    names = [model.names[v] for v in nodes]
    index = None if query.index is None else query.index.repeat(n)
    if model.traced or query.rows.traced or is_traced(words):
        codes = traced_samples(query, n, words, _restricted(model))[:, np.array(nodes, int)]
        return Cases(names, codes, model.variables, index=index)
    query.prepare(_restricted(model))
    if isinstance(seed, jax.Array | np.ndarray):
        seed = int(words[0]) << 32 | int(words[1])
    seed = int(seed)
    count, kind = n * query.rows.length, code_type(model.variables.sizes)
    if (needed := count * len(model.names) * kind.itemsize) > this_machine().free:
        raise TooLarge(
            f"{count} samples take {needed:.3g} bytes, more than is free. "
            "Draw fewer at a time, with a new seed for each call."
        )
    states = np.zeros((len(model.names), count), kind)
    upstream, steps = _split(query)
    refused = _draw_upstream(query, upstream, states, seed, impossible)
    if len(refused) == query.rows.length:
        steps = []
    _draw_forward(query, steps, states, seed)
    for row in refused:
        states[:, row * n : (row + 1) * n] = BLANK
    if len(nodes) < len(states):
        states = states[list(nodes)]
    samples = Cases(names, states.T, model.variables, index=index)
    samples.__dict__["_findings"] = shown_findings(model)
    return samples


def _seed_words(seed: Any) -> Array:
    """A JAX key or a whole number, traced or not, as two 32-bit words."""
    if not isinstance(seed, jax.Array | np.ndarray):
        return np.array(divmod(check_whole("seed", seed) % 2**64, 2**32), np.uint32)
    words = jax.random.key_data(seed) if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) else seed
    if words.dtype.kind not in "iu" or words.shape not in ((), (2,), (4,)):
        raise OptionError(
            f"seed must be a whole number or one JAX key, but is {seed.dtype} of shape "
            f"{seed.shape}. For several keys, use jax.vmap."
        )
    xp = namespace(words)
    words = xp.asarray(words).astype(np.uint32)
    return xp.stack([0 * words, words]) if not words.ndim else words[-2:]


def _restricted(model: Model) -> list[int]:
    """The nodes on which the model itself puts evidence.

    Those are its findings, the shield nodes if it excludes states of theirs, and all variables of a
    Markov network.
    """
    if not isinstance(model, Network):
        return list(range(len(model.names)))
    groups = groups_of(model) if model.unsatisfiable == "exclude" else ()
    return [*model.variables.select(model.findings), *(n for g in groups for n in g.shield)]


def _split(query: Query) -> tuple[list[int], list[SamplingStep]]:
    """The upstream nodes, and the steps that draw the others."""
    model, rows = query.model, query.rows
    upstream = set(ever_seen(rows))
    upstream.update(_restricted(model), *rows.soft_scopes)
    if len(upstream) == len(model.names):
        return sorted(upstream), []
    free = _peel_off(upstream, steps_of(model))  # This adds the ancestors to `upstream`.
    return sorted(upstream), free


def _peel_off(nodes: set[int], steps: Sequence[SamplingStep]) -> list[SamplingStep]:
    """The steps that `nodes` do not depend on. Those of the other steps are added to `nodes`."""
    free = []
    for step in reversed(steps):
        if nodes.isdisjoint(step.nodes):
            free.append(step)
        else:
            nodes.update(step.nodes, step.parents)
    return free[::-1]


def _draw_forward(query: Query, steps: list[SamplingStep], states: np.ndarray, seed: int) -> None:
    """Fill in the nodes of `steps`, each given those before it."""
    count, options, random = states.shape[1], query.options, generator(seed)
    seconds, program = _SECONDS_A_DRAW * count * len(steps), None
    if steps and device.is_chosen(count, seconds, options):
        programs = query.model.memo.setdefault("programs", Cache[Any](2))
        steps, program = programs.fetch(tuple(steps), _for_device, steps, query.model)
    passes = bool(steps) + bool(program)
    with progress_bar(count * max(passes, 1), options.progress, seconds, "sample") as advance:
        for block in sample_blocks(count, len(states)) if steps or not program else ():
            batch = SampleBatch(states[:, block], random, options)
            for step in steps:
                step.draw(batch)
            advance(len(batch))
        if program:
            words = random.integers(2**32, size=2, dtype=np.uint32)
            device.draw(program, states, words, options, advance)


def _for_device(
    steps: list[SamplingStep], model: Model
) -> tuple[list[SamplingStep], device.DrawProgram | None]:
    """The steps that must run on NumPy, with their ancestors, and a program for the others."""
    table_draws = {step: step.table_draws() for step in steps}
    kept = {node for step in steps if table_draws[step] is None for node in step.nodes}
    rest = [one for step in _peel_off(kept, steps) for one in table_draws[step] or ()]
    program = device.DrawProgram.of(rest, model.variables.sizes) if rest else None
    return [step for step in steps if kept.issuperset(step.nodes)], program


def _draw_upstream(
    query: Query, upstream: list[int], states: np.ndarray, seed: int, impossible: str
) -> Sequence[int]:
    """Fill in `states[core]` by exact inference. Returns the impossible rows."""
    length = query.rows.length
    if not upstream or not length:
        return query.impossible_rows(np.zeros(length), impossible)
    n = states.shape[1] // length
    seeds = row_seeds(np.random.default_rng(seed), length)
    query.rows = query.rows._replace(seeds=seeds, draws=max(n, 1))
    log_mass, values = query.run(Task("sample", tuple([(node,) for node in upstream])))
    refused = query.impossible_rows(log_mass, impossible)
    for node, drawn in zip(upstream, values.reshape(len(upstream), -1, length), strict=True):
        states[node].reshape(length, n)[:] = drawn[:n].T
    if len(refused):
        # The later steps need possible states to go on from. These rows are blanked in the end.
        possible = int(log_mass.argmax())
        by_row = states.reshape(len(states), length, n)
        by_row[:, refused] = by_row[:, [possible]]
    return refused
