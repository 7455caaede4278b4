"""Forward sampling as one compiled loop over the nodes, for a GPU.

The network is data to that loop, so the time to compile does not grow with it. Each random number
depends only on the seed, the node and the sample's position, so the size of a chunk, which follows
the free memory, changes no sample.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.engine.options import Options
from jaxshield.engine.runtime import costs
from jaxshield.engine.runtime.chunks import in_threads
from jaxshield.engine.runtime.machine import this_machine
from jaxshield.engine.runtime.programs import compiled, to_host
from jaxshield.inference.sampling.categorical import TableDraw, parent_strides, search_cdf
from jaxshield.modes import chosen_device, default_platform, own_settings
from jaxshield.tracing import Array

_FEWEST_SAMPLES = 2**15
"""The fewest samples for a GPU. With fewer, launching a node's kernels takes as long as NumPy."""
_MOST_SAMPLES = 2**18
"""The most samples of a chunk: enough to fill a GPU."""
_FEWEST_COMPILED = 2**10
"""A chunk of fewer samples is padded to this many, so that short calls share their code."""
_SCRATCH_BYTES = 64
"""Working memory for each sample, beside its states."""
_THREADS = 8
"""The most chunks under way at once."""


class _DrawArrays(NamedTuple):
    """A list of `TableDraw` as arrays, each with a leading axis of draws.

    Attributes:
        lines, parents: the lines of the array of states that hold the node, and its parents.
        streams: which stream of random numbers the draw takes.
        strides: as `parent_strides` gives them.
        cdf_starts, widths: where the table starts in `DrawProgram.cdfs`, and its padded width.
        outcome_starts: where its outcomes start in `DrawProgram.outcomes`.
    """

    lines: Array
    streams: Array
    parents: Array
    strides: Array
    cdf_starts: Array
    widths: Array
    outcome_starts: Array
    highest: Array


class DrawProgram(NamedTuple):
    """What the compiled loop runs. Its array of states has a line for each node.

    Attributes:
        given: the nodes of the first lines, which are filled in beforehand.
        drawn: those of the other lines.
        cdfs, outcomes: those of all the draws, end to end.
    """

    given: list[int]
    drawn: list[int]
    table_draws: _DrawArrays
    cdfs: np.ndarray
    outcomes: np.ndarray

    @staticmethod
    def of(draws: Sequence[TableDraw], sizes: Sequence[int]) -> "DrawProgram":
        drawn = list(dict.fromkeys([one.node for one in draws]))
        given = sorted({parent for one in draws for parent in one.parents}.difference(drawn))
        line = np.zeros(len(sizes), np.int32)
        line[given + drawn] = range(len(given + drawn))
        # Draws from one table object share their random numbers: see `TableDraw`.
        tables = list(dict.fromkeys([one.distributions for one in draws]))
        numbers = {each: number for number, each in enumerate(tables)}
        streams = np.array([numbers[one.distributions] for one in draws], np.uint32)
        starts = np.cumsum([0, *[each.cdf.size for each in tables]])
        kind = np.int32 if starts[-1] < 2**31 else np.int64
        parents, strides = parent_strides([one.parents for one in draws], sizes)
        outcomes = [np.arange(sizes[t.node]) if t.outcomes is None else t.outcomes for t in draws]
        columns = _DrawArrays(
            line[[one.node for one in draws]],
            streams,
            line[parents],
            strides,
            starts[streams].astype(kind),
            np.array([one.distributions.cdf.shape[1] for one in draws], kind),
            np.cumsum([0, *map(len, outcomes[:-1])], dtype=kind),
            np.array([one.highest for one in draws]),
        )
        cdfs = np.concatenate([each.cdf for each in tables], axis=None)
        return DrawProgram(given, drawn, columns, cdfs, np.concatenate(outcomes, dtype=np.int32))


def is_chosen(samples: int, seconds: float, options: Options) -> bool:
    """Whether to draw these samples, which would take NumPy so many `seconds`, on JAX's device.

    Earlier calls do not count, as they do for a query: the same call must give the same samples.
    """
    large = options.backend == "auto" and samples >= _FEWEST_SAMPLES and seconds > costs.COMPILE
    if not (samples and (large or options.backend == "jax") and this_machine().compiles):
        return False
    return not large or default_platform() != "cpu"


def draw(
    program: DrawProgram,
    states: np.ndarray,
    words: np.ndarray,
    options: Options,
    advance: Callable[[int], object],
) -> None:
    """Fill in the program's nodes in `states`, (nodes, samples). The seed is two 32-bit `words`."""
    count, device = states.shape[1], chosen_device()
    lines = len(program.given) + len(program.drawn)
    length, threads = _chunking(count, 2 * lines * states.itemsize + _SCRATCH_BYTES, options)
    blank = np.zeros((len(program.given), length), states.dtype)
    halvings = int(program.table_draws.widths.max()).bit_length() - 1
    with own_settings():
        data = jax.device_put((program.table_draws, program.cdfs, program.outcomes, words))
        code = compiled(
            _draw_chunk, *data, blank, np.uint64(0), drawn=len(program.drawn), halvings=halvings
        )

    def fill(start: int) -> None:
        block, given = states[:, start : start + length], blank.copy()
        given[:, : block.shape[1]] = block[program.given]
        with jax.default_device(device), own_settings():
            drawn = to_host(code(*data, given, np.uint64(start)))
        block[program.drawn] = drawn[:, : block.shape[1]]
        advance(block.shape[1])

    for _ in in_threads(fill, range(0, count, length), threads):
        pass


def _chunking(count: int, sample_bytes: int, options: Options) -> tuple[int, int]:
    """The samples of a chunk, a power of 2, and how many chunks to have under way.

    Args:
        sample_bytes: what a sample takes, on the device and then in main memory.
    """
    machine = this_machine().on(default_platform())
    memory = options.memory_limit or min(machine.memory, machine.device_memory or math.inf)
    fitting = max(int(min(memory / 2 / sample_bytes, _MOST_SAMPLES)), 1)
    length = min(1 << (max(count, _FEWEST_COMPILED) - 1).bit_length(), 1 << int(math.log2(fitting)))
    threads = min(
        _THREADS, machine.cores, math.ceil(count / length), memory / sample_bytes / length
    )
    return length, max(int(threads), 1)


def _draw_chunk(
    table_draws: _DrawArrays,
    cdfs: Array,
    outcomes: Array,
    words: jax.Array,
    given: Array,
    start: Array,
    *,
    drawn: int,
    halvings: int,
) -> Array:
    """The lines of the `drawn` nodes, for the samples from `start` on."""
    # A chunk never straddles a multiple of 2^32, so the high word can go into the key.
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    key = jax.random.fold_in(key, (start >> 32).astype(np.uint32))
    positions = start.astype(np.uint32) + jnp.arange(given.shape[1], dtype=np.uint32)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, table_draws.streams)

    def draw_one(states: jax.Array, step: tuple[_DrawArrays, jax.Array]) -> tuple[jax.Array, None]:
        fields, key = step
        bits = jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, positions))
        # 53 random bits make a float64 in [0, 1).
        uniforms = (bits[:, 0].astype(float) * 2.0**21 + (bits[:, 1] >> 11)) * 2.0**-53
        pairs = [(fields.parents[i], fields.strides[i]) for i in range(len(fields.parents))]
        rows = sum(states[parent] * stride for parent, stride in pairs)
        first = fields.cdf_starts + rows * fields.widths + jnp.zeros(len(bits), fields.widths.dtype)
        columns = search_cdf(cdfs, first, fields.widths, halvings, uniforms) - first
        columns = jnp.maximum(columns, fields.highest * states[fields.lines])
        line = outcomes[fields.outcome_starts + columns].astype(states.dtype)
        return states.at[fields.lines].set(line), None

    states = jax.lax.scan(draw_one, jnp.pad(given, [(0, drawn), (0, 0)]), (table_draws, keys))[0]
    return states[len(given) :]
