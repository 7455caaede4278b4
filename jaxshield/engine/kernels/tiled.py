"""Running a circuit on a GPU: in tiles of sums that do not depend on each other.

A tile gathers its factors, and writes consecutive lines. So nothing is scattered, and the order of
every addition is fixed.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxshield.engine.circuit.allocation import Allocation, EncodedCircuit
from jaxshield.engine.circuit.circuit import ONE, Stage
from jaxshield.engine.circuit.sparse import firsts
from jaxshield.engine.kernels.arithmetic import pick
from jaxshield.engine.kernels.loops import get, loop, sum_of_products

_FAN_IN = 4
"""The terms of each sum in a tile. Shorter sums are padded, and longer ones split."""


def encode(allocation: Allocation) -> EncodedCircuit:
    """A circuit as tiles for `run`.

    A stage's code is an array (tiles, fan-in, 3, width), with each term's constant and its two
    lines. Its description is the first line that it writes.
    """
    scalar = allocation.constant[allocation.left] >= 0
    allocation.place_inputs(scalar)
    levels, slots = _levels(allocation)
    allocation.lines = np.append(
        allocation.lines, np.zeros(slots - len(allocation.lines), np.int32)
    )
    constant = np.append(allocation.constant, np.full(slots - len(allocation.constant), -1))
    sums = sum(len(written) for parts in levels.values() for written, _ in parts)
    width = max(8, sums // (3 * len(levels) + 1))
    code, stages = [], []
    for stage in Stage:
        first, tiles = allocation.size, []
        for key in sorted(key for key in levels if key[0] == stage):
            written, terms = (np.concatenate(part) for part in zip(*levels[key], strict=True))
            allocation.give_new_lines(written)
            allocation.size += -len(written) % width
            tiles.append(np.pad(terms, [(0, -len(written) % width), (0, 0), (0, 0)]))
        stages.append([first] if tiles else [])
        code.append(None)
        if tiles:
            left, right = np.concatenate(tiles).reshape(-1, width, _FAN_IN, 2).transpose(3, 0, 2, 1)
            lines, fixed = allocation.lines, constant[left] >= 0
            factors = np.where(fixed, constant[left], ONE), np.where(fixed, ONE, lines[left])
            code[-1] = (np.stack([*factors, lines[right]], axis=2, dtype=np.int32),)
    return allocation.program(code, stages)


def _levels(allocation: Allocation) -> tuple[dict[tuple[int, int], list[Any]], int]:
    """The circuit's sums in levels that can each run at once, and the new number of slots.

    A level's key is (stage, depth). It lists pairs of the slots written and their terms, (slots,
    fan-in, 2). A long sum becomes a tree of short ones, which take new slots.
    """
    slots, growing = allocation.circuit.slots, allocation.circuit.accumulators()
    depths, levels = np.zeros(slots, np.int32), dict[tuple[int, int], list[Any]]()
    stages = allocation.stages.searchsorted(allocation.batches, "right") - 1
    for stage, start, stop in zip(stages, allocation.batches, allocation.batches[1:], strict=False):
        target = allocation.target[start:stop]
        terms = np.stack([allocation.left[start:stop], allocation.right[start:stop]], axis=1)
        depth, all_written = int(depths[terms].max()), target
        if len(carried := np.flatnonzero(growing[target] & firsts(target))):
            # A sum over the rows starts from what its line holds from the last block.
            terms = np.insert(
                terms, carried, np.stack([0 * carried + ONE, target[carried]], axis=1), axis=0
            )
            target = np.insert(target, carried, target[carried])
        while len(target):
            new, places = firsts(target), np.arange(len(target))
            turn = (places - np.maximum.accumulate(places * new)) % _FAN_IN
            heads, depth = np.flatnonzero(turn == 0), depth + 1
            grouped = np.zeros((len(heads), _FAN_IN, 2), np.int32)
            grouped[(turn == 0).cumsum() - 1, turn] = terms
            written, partial = target[heads], ~(new[heads] & np.append(new[heads[1:]], True))
            target, parts = written[partial], np.arange(slots, slots + partial.sum())
            written[partial], slots = parts, slots + len(parts)
            levels.setdefault((int(stage), depth), []).append((written, grouped))
            terms = np.stack([0 * parts + ONE, parts], axis=1)
        depths[all_written] = depth
    return levels, slots


def run(lines: Any, constants: Any, code: Any, first: list[int], maximise: bool) -> Any:
    """The lines, (lines, lanes), after one stage."""
    (tiles,), column = code, jax.tree.map(lambda x: x[:, None], constants)

    def step(number: Any, lines: Any) -> Any:
        terms = [
            [pick(column, k), pick(lines, a), pick(lines, b)] for k, a, b in get(tiles, number)
        ]
        start = first[0] + number * tiles.shape[-1]
        write = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(write, lines, sum_of_products(terms, maximise))

    return loop(0, len(tiles), step, lines)
