"""The one table of costs, and the time and memory that it predicts for each way to run a plan.

Times are seconds on one core of a current server. They are estimates from shapes, never read from a
clock, so that a given series of calls always takes the same routes. A *term* is one multiply-add,
and a name such as `BUILD_A_TERM` reads "the time to build, for each term".
"""

import math
from typing import Literal, NamedTuple

from jaxshield.engine.graph import GraphStructure
from jaxshield.engine.kernels.arithmetic import Precision
from jaxshield.engine.kernels.possible import MOST_LANES
from jaxshield.engine.plan.core import Core
from jaxshield.engine.plan.memory import peak_bytes
from jaxshield.engine.plan.plan import Plan
from jaxshield.engine.plan.tree import Work

Kernel = Literal["numpy", "serial", "tiled", "dense"]
"""Dense arrays on NumPy, a circuit on a CPU, a circuit on a GPU, and compiled dense arrays."""


class Rate(NamedTuple):
    """Seconds to start a call (for dense arrays, a contraction) and for one row's multiply-add."""

    call: float
    term: float
    wide: float
    """How many times as long a term takes with exponents."""


RATES = {
    "numpy": Rate(6e-6, 1e-9, 8),
    "serial, few lanes": Rate(1e-5, 1.5e-9, 3),
    "serial": Rate(2e-4, 1.3e-10, 10),
    "serial, out of cache": Rate(2e-4, 3e-10, 5),
    "tiled": Rate(1e-3, 1.5e-11, 5),
    "core, row by row": Rate(6e-7, 1.5e-9, 4),
    "dense": Rate(5e-6, 1e-9, 4),
    "dense, on a GPU": Rate(5e-6, 4.5e-12, 8),
}
PLAN_A_FACTOR = 4e-5
"""Seconds of planning for each factor."""
PLAN_A_STACKED_LEAF = 2e-6
"""The same for each leaf of a plan with stacks."""
CALLS_A_STACK = 20
"""Running a stack takes as long to start as so many single contractions."""
TERMS_A_STACKED_TERM = 12, 2
"""A multiply-add in a stack takes as long as so many others: plain ones, and with exponents."""
COMPILE = 0.15
"""Seconds to compile a circuit's kernel."""
COMPILE_A_CONTRACTION = 0.03
"""Further seconds for each step of a core on a GPU."""
COMPILE_ROW_BY_ROW = 1.2
"""Further seconds for a core on a CPU."""
TERMS_A_BOUNDARY_ENTRY = 2, 20
"""On a CPU, handling one entry of a core's boundary takes as long as so many terms: for each row,
and for each block.
"""
TERMS_A_WORKSPACE_ENTRY = 5
"""Likewise for clearing the workspace, for each block and each entry that a row needs."""
DRAW_A_STEP = 3e-8
"""Seconds for one step of one sample's traceback, on NumPy."""
BUILD_A_FACTOR = 6e-4
"""Seconds to build a circuit, for each factor."""
BUILD_A_TERM = 2.5e-7
"""The same for each term of the forward pass, with its share of the backward pass."""
BUILD_BYTES_A_TERM = 200
"""The memory that building takes, for each such term."""
MERGE_A_CODE = 8e-9
"""Seconds for each cell of a table to find its repeated rows. More cores or a GPU do not help."""
START_A_THREAD = 6e-4
"""The seconds of work that repay one more thread."""
NOT_WORTH_CHOOSING = 3e-4
"""A case that takes fewer seconds gains less from a better route than choosing one takes."""


class ScanRates(NamedTuple):
    """The costs of a slice that is repeated over time, in seconds unless said otherwise."""

    call: float = 3e-6
    """For one operation of one pass on NumPy."""
    own_operations: int = 5
    """Rescaling and looping add so many operations to each step."""
    term: float = 1e-9
    """For one multiply-add on NumPy."""
    wide: float = 4
    """How many times as long a pass takes with exponents."""
    compile: float = 0.2
    """To compile the loop, with `compile_an_operation` more for each operation of the slice."""
    compile_an_operation: float = 0.015
    noticed: float = 0.01
    repeats: int = 20
    """A job that takes over `noticed` seconds and comes again is expected so many more times."""
    gain: float = 10
    """How many times as fast compiled code is, roughly."""
    start_a_thread: float = 3e-4
    """The compiled work that repays one more thread."""
    gpu_terms: float = 2e5
    """Multiply-adds a step, below which launching a GPU's kernels takes longer than a CPU does."""


SCAN = ScanRates()

FEW_ROWS = 8
"""Below this many rows, a CPU does not fill its vectors."""
GPU_ROWS = 256
"""Below this many rows, the trip to a GPU outweighs its speed."""
GPU_SECONDS = 2.0
"""Fewer rows go to a GPU all the same if they would take this long on the CPU."""

_CACHE_BYTES = 2**21
"""The size assumed for one core's cache."""
_SHARED_CACHE_BYTES = 2**24
"""The size assumed for the cache that the cores share."""
_FRESH_BYTE = 2e-10
"""Seconds to map and clear a byte of new memory."""
_NUMPY_CHUNK_BYTES = 2**29
"""The most working memory of one chunk on NumPy."""
_SOFT_CHUNK_BYTES = 2**23
"""The most bytes of soft factors in one chunk of compiled code."""


def planning_by_factors(structure: GraphStructure) -> float:
    """The seconds to make a plan that has no stacks."""
    return PLAN_A_FACTOR * len(structure.scopes)


def planning_seconds(plan: Plan) -> float:
    """The seconds that it takes to make a plan like this one."""
    if not plan.stacks:
        return planning_by_factors(plan.structure)
    return PLAN_A_FACTOR * len(plan.rest.leaves) + PLAN_A_STACKED_LEAF * len(plan.leaves)


class Setup(NamedTuple):
    """One way to run a plan. Its time and memory follow from it, and compiled code is kept by it.

    Attributes:
        lanes: the rows of a block, which run side by side.
        terms, slots: the size of the circuit, if the kernel has one, without the core.
        core: the heavy steps that are left out of the circuit, if any.
    """

    kernel: Kernel
    plan: Plan
    precision: Precision
    platform: str = "cpu"
    lanes: int = 1
    terms: int = 0
    slots: int = 0
    core: Core | None = None

    def sized(self, rows: int, memory: float, cores: int, embedded: bool = False) -> "Setup":
        """This setup with the best number of lanes for so many rows, within `memory` if possible.

        Args:
            embedded: the kernel will be part of a program that the caller compiles.
        """
        each = self._replace(lanes=1).bytes
        if self.kernel == "numpy":
            # Enough rows to dwarf the cost of the calls to NumPy, and few enough to stay in cache.
            enough = 40_000 * (self.numpy_work.contractions + 1) // (self.plan.rest.work.cost + 1)
            fitting = min(memory / cores, _NUMPY_CHUNK_BYTES) // each
            most = min(fitting, 16384, rows if self.plan.stacks else math.inf)
            return self._replace(lanes=int(max(1, min(enough * (enough >= 16), most))))
        if self.kernel == "dense":
            lanes = min(
                2 * rows - 1, 4096, min(memory, 2**28 if self.platform == "cpu" else 2**34) / each
            )
        elif self.kernel == "tiled":
            lanes = min(8 ** math.ceil(math.log(max(rows, 512), 8)), 2**15, memory / 4 / each)
        else:
            return self._replace(lanes=self._serial_lanes(rows, memory, embedded))
        return self._replace(lanes=2 ** int(math.log2(max(lanes, 1))))

    def _serial_lanes(self, rows: int, memory: float, embedded: bool) -> int:
        """The most lanes that fit in `memory`, among the numbers that compile well for a CPU.

        LLVM unrolls a short loop over the lanes into scalar code. It vectorises the whole loop from
        40 lanes on and a part from 16 on. Under a caller's compiler options those numbers are 80
        and 32.
        """
        if embedded:
            choices, memory = [128, 80, 32, 16, 8], memory / 3
        elif rows < (2 if self.core else FEW_ROWS):
            choices = [2] * (rows == 2)
        else:
            choices = [64, 40, 16]
        if self.core or (choices and self._replace(lanes=choices[0]).bytes > _SHARED_CACHE_BYTES):
            choices = [
                x for x in choices if x not in (64, 128) and (x <= MOST_LANES or not self.core)
            ]
        return next((x for x in choices if self._replace(lanes=x).bytes <= memory), 1)

    @property
    def numpy_work(self) -> Work:
        """The plan's work, with its stacks counted as the single steps that take as long."""
        if not (stacks := self.plan.stacks) or not stacks.are_faster(self.lanes):
            return self.plan.work
        contractions, cost = self.plan.rest.work
        stacked = (self.plan.work.cost - cost) * TERMS_A_STACKED_TERM[self.precision.wide]
        calls = CALLS_A_STACK * (len(stacks.stacks) + len(stacks.loads))
        return Work(contractions + calls, cost + stacked)

    @property
    def bytes(self) -> int:
        """The working memory of one block of rows."""
        if self.kernel in ("numpy", "dense"):
            return self.lanes * peak_bytes(self.plan, self.precision.wide)
        width = 16 if self.precision.wide else 8 if self.precision.dtype == "float64" else 4
        if self.core is None:
            return self.lanes * self.slots * width
        if self.kernel == "tiled":  # A contraction may hold rearranged copies of its operands.
            a_lane = self.slots + self.core.entries + 2 * max(self.core.volumes)
            return self.lanes * a_lane * width
        # Row by row, each lane has copies of the boundary, and all lanes share one workspace.
        a_lane = self.slots + 6 * self.core.starts[-1]
        return (self.lanes * a_lane + self.core.entries * 5 // 4) * width

    @property
    def core_work(self) -> Work:
        """The contractions of one slice of the core, and the multiply-adds of all its slices."""
        if self.core is None:
            return Work(0, 0)
        passes = 3 if self.plan.outputs else 1
        return Work(passes * len(self.core.steps), passes * self.core.cost)

    @property
    def core_compiling(self) -> float:
        """The seconds that the core adds to compiling."""
        if self.core and self.kernel == "serial":
            return COMPILE_ROW_BY_ROW
        return COMPILE_A_CONTRACTION * self.core_work.contractions

    @property
    def chunk(self) -> int:
        """The most rows of one call: few enough that its results are copied out of the cache."""
        if self.kernel != "serial" or self.lanes < FEW_ROWS:
            return self.lanes
        entries = 0 if self.plan.task.kind == "derivatives" else self.plan.entries
        block_bytes = self.lanes * (8 + 8 * entries + len(self.plan.columns))
        blocks = min(_CACHE_BYTES // block_bytes, 10**8 // (self.lanes * self.terms + 1))
        # A call clears and copies the soft factors of a whole chunk, however few rows it has.
        fitting = _SOFT_CHUNK_BYTES // (8 * self.lanes * (int(self.plan.soft_starts[-1]) + 1))
        return self.lanes * max(min(max(blocks, 16), fitting), 1)

    @property
    def rate(self) -> Rate:
        if self.kernel == "serial" and self.lanes < FEW_ROWS:
            return RATES["serial, few lanes"]
        if self.kernel == "serial" and self.lanes * self.slots * 8 > 4 * _SHARED_CACHE_BYTES:
            return RATES["serial, out of cache"]
        on_gpu = self.kernel == "dense" and self.platform != "cpu"
        return RATES["dense, on a GPU" if on_gpu else self.kernel]

    def seconds(self, rows: int, cores: int = 1, share: float = 1.0) -> float:
        """A rough estimate of the time for so many rows on so many processor cores.

        Args:
            share: the share of the core's terms that these rows need, from `Cores.share`.
        """
        (call, term, wide), blocks = self.rate, math.ceil(rows / self.lanes)
        slower = wide if self.precision.wide else 1
        if self.kernel == "numpy":
            contractions, cost = self.numpy_work
            calls = contractions * (1 if rows == 1 else 2 * blocks) * min(slower, 3)
            return calls * call + rows * (cost + 4 * len(self.plan.leaves)) * term * slower
        if self.kernel == "dense":
            contractions, cost = self.plan.work
            return blocks * (contractions * call + self.lanes * cost * term * slower)
        if self.lanes == 2:  # Two lanes share each instruction.
            term *= 0.6
        work = blocks * self.lanes * self.terms * term * slower
        if self.core:
            work += self._core_seconds(self.core, rows, blocks, share)
        if self.kernel == "tiled":
            return blocks * call + work
        if self.plan.task.kind == "marginals":  # Even one row clears the results of a whole chunk.
            call += max(8 * self.chunk * self.plan.entries - _CACHE_BYTES, 0) * _FRESH_BYTE
        return call * (blocks if self.lanes < FEW_ROWS else 1) + work / min(cores, blocks or 1)

    def _core_seconds(self, core: Core, rows: int, blocks: int, share: float) -> float:
        """The part of `seconds` that the core takes, on one processor."""
        start, term, wide = RATES[
            "dense, on a GPU" if self.kernel == "tiled" else "core, row by row"
        ]
        contractions, cost = self.core_work
        if self.kernel == "tiled":
            calls, terms = blocks * core.slices * contractions, blocks * self.lanes * cost
        else:
            a_row, a_block = (core.starts[-1] * terms for terms in TERMS_A_BOUNDARY_ENTRY)
            a_block += share * core.entries * TERMS_A_WORKSPACE_ENTRY
            calls, terms = rows * contractions, rows * (share * cost + a_row) + blocks * a_block
        return calls * start + terms * term * (wide if self.precision.wide else 1)

    def threads(self, rows: int, memory: float, cores: int) -> int:
        """How many chunks to run at a time: as many as the work repays and the memory holds."""
        contractions, cost = self.numpy_work
        # On NumPy, threads gain only where its calls are long: the rest holds Python's lock.
        if self.kernel == "numpy" and self.lanes * cost <= 10_000 * contractions:
            return 1
        if self.platform != "cpu":  # Results then travel while others are computed.
            return max(1, int(min(cores, memory / self.bytes)))
        repaid = (self.seconds(rows) - self.seconds(0)) / START_A_THREAD
        return max(1, int(min(1 if self.kernel == "dense" else cores, repaid, memory / self.bytes)))
