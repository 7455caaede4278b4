"""A kernel compiled for chunks of one shape, and called from and to NumPy."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.kernels import serial
from jaxshield.engine.kernels.blocks import CircuitKernel, DenseKernel, RowBlocks
from jaxshield.engine.runtime.costs import FEW_ROWS, Setup
from jaxshield.engine.runtime.programs import GPU_OPTIONS, to_host
from jaxshield.engine.types import Result, Rows
from jaxshield.modes import Device, inline_cpu, local_devices, own_settings
from jaxshield.tracing import concrete


def _place(arrays: Any, device: Device) -> Any:
    """Copy arrays to a device, even inside a caller's transformation."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(arrays, device)


class Executable:
    """A kernel for chunks of one shape, which is compiled for each device on first use.

    The graph's values are an argument of the code, so graphs with one structure share it.

    Attributes:
        blank: the codes of one row without evidence, (the plan's columns + 1, 1).
        lines: for each variable, its line among those codes.
    """

    def __init__(self, setup: Setup, kernel: CircuitKernel | DenseKernel) -> None:
        self.setup, self.kernel, self.chunk, plan = setup, kernel, setup.chunk, setup.plan
        few = setup.kernel == "serial" and self.chunk < FEW_ROWS
        self.devices = [inline_cpu()] if few else local_devices(setup.platform)
        self.nbytes = 2**21 + 2 * sum(array.nbytes for array in jax.tree.leaves(kernel.code))
        self._functions: dict[Device, Callable[..., Any]] = {}
        self._key = object()
        self._lock = threading.Lock()
        # A column that the plan does not read is all blank, and lands in a spare last line.
        self.lines = np.full(len(plan.sizes), -1)
        self.lines[list(plan.columns)] = np.arange(len(plan.columns))
        blank = [-(variable in plan.pattern.masked) for variable in plan.columns]
        largest = max((plan.structure.sizes[variable] for variable in plan.columns), default=1)
        self.blank = np.array([*blank, 0], np.min_scalar_type(-largest - 1))[:, None]

    def _program(
        self,
        code: Any,
        values: Any,
        codes: Any,
        floats: Any = None,
        count: Any = None,
        seeds: Any = None,
    ) -> Any:
        """The function that is compiled. Its arrays have the rows on their last axis.

        Args:
            floats: a line for each soft entry, and then one of weights, which are 0 for padding.
            count: how many of the chunk's rows are not padding.
        """
        lanes, dtype = self.setup.lanes, self.setup.precision.dtype

        def take(start: Any) -> list[Any]:
            cut = partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=lanes, axis=1)
            seen, reals, keys = jax.tree.map(cut, (codes, floats, seeds))
            last = keys if reals is None or keys is not None else reals[-1:]
            return [values, seen, reals, None, None, last]

        results = self.kernel(
            code,
            [values],
            RowBlocks(self.chunk, lanes if count is None else count, lanes, take, 1, dtype),
        )
        # Each array that comes back adds to the time of a single case.
        packs = self.chunk == 1 and self.setup.plan.task.kind == "marginals"
        return jnp.concatenate(results).ravel() if packs else results

    def _bind(self, graph: FactorGraph, device: Device, arguments: list[Any]) -> Any:
        """The compiled function for a device, with its code and the graph's values there."""
        dtype, is_serial = self.setup.precision.dtype, self.setup.kernel == "serial"
        with own_settings(), self._lock:
            values = graph.memo.fetch(
                (device, dtype), lambda: _place(graph.values.astype(dtype), device)
            )
            if device not in self._functions:
                code = _place(self.kernel.code, device)
                lowered = jax.jit(self._program).lower(code, values, *arguments)
                options = serial.COMPILER_OPTIONS if is_serial else GPU_OPTIONS
                self._functions[device] = partial(lowered.compile(options), code)
            return partial(self._functions[device], values)

    def for_cases(self, graph: FactorGraph) -> Callable[[np.ndarray], jax.Array]:
        """A function from one row's codes, shaped like `blank`, to its log mass and marginals."""
        return self._bind(graph, self.devices[0], [self.blank])

    def run(self, graph: FactorGraph, number: int, rows: Rows) -> Result:
        """The result of chunk `number`, which picks the device. Its arrays may be read-only."""
        count, kind = rows.length, self.setup.plan.task.kind
        codes = self.blank.repeat(self.chunk, 1)
        codes[self.lines.take(rows.columns), :count] = rows.codes.T
        floats = None
        if rows.soft or kind == "derivatives":
            floats = np.zeros(
                (self.setup.plan.soft_starts[-1] + 1, self.chunk), self.setup.precision.dtype
            )
            floats[:-1, :count], floats[-1, :count] = rows.soft_entries().T, rows.weights
        arguments: list[Any] = [codes] if floats is None else [codes, floats]
        if self.chunk > 2 or kind == "sample":
            arguments = [codes, floats, np.int32(count)]
        if kind == "sample":
            arguments.append(np.pad(concrete(rows.seeds).T, [(0, 0), (0, self.chunk - count)]))
        device = self.devices[number % len(self.devices)]
        function = graph.memo.fetch((self._key, device), self._bind, graph, device, arguments)
        try:
            with jax.enable_x64(True):
                found = function(*arguments)
            if self.setup.kernel != "serial":
                with own_settings(), jax.ensure_compile_time_eval():
                    found = to_host(found)
            found = [*map(np.asarray, found)] if isinstance(found, list) else np.asarray(found)
        # A JAX setting of the caller's, such as a transfer guard, may be the cause. Lifting those
        # is too slow to do on every call, so it is done only now. Any other error recurs.
        except Exception:
            with own_settings():
                found = jax.device_get(function(*arguments))
        log_mass, values = found if isinstance(found, list) else (found[:1, None], found[1:, None])
        return Result(log_mass[0, :count], values if kind == "derivatives" else values[:, :count])
