"""Each library behind one interface, used in the fastest way that its manual allows."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

Case = dict[str, str]


class Library:
    """A loaded model. `states` fixes the order of the nodes in rows and in answers."""

    def __init__(self, path: str, states: dict[str, list[str]]) -> None:
        self.states = states

    def case(self, evidence: Case) -> Any:
        """All marginals for `{name: label}`, as arrays that can be joined end to end."""
        raise NotImplementedError

    def table(self, codes: np.ndarray) -> Callable[[], Any]:
        """A function that answers all rows. What is done before it is returned is not timed."""
        cases = as_cases(self.states, codes)
        return lambda: [np.concatenate(self.case(evidence)) for evidence in cases]


def as_cases(states: dict[str, list[str]], codes: np.ndarray) -> list[Case]:
    return [
        {name: states[name][code] for name, code in zip(states, row, strict=True) if code >= 0}
        for row in codes.tolist()
    ]


class JaxShield(Library):
    def __init__(self, path: str, states: dict[str, list[str]], **options: Any) -> None:
        import jaxshield

        self.js, self.states, self.options = jaxshield, states, options
        self.net = jaxshield.load(path)

    def case(self, evidence: Case) -> Any:
        return [self.js.marginals(self.net, evidence, **self.options).packed]

    def table(self, codes: np.ndarray) -> Callable[[], Any]:
        seen = np.flatnonzero(codes.max(axis=0) >= 0)
        cases = self.js.Cases([self.net.names[column] for column in seen], codes[:, seen])
        return lambda: self.js.marginals(self.net, cases, **self.options).packed

    def traced(self, codes: np.ndarray, workload: str) -> Callable[[], Any]:
        """F: all marginals under `jit`. G: a gradient by packed logits, and N by named ones."""
        import jax

        js, net, options = self.js, self.net, self.options
        cases, logits = js.Cases(net.names, codes), js.to_logits(net, packed=workload != "N")

        def loss(logits: Any, cases: Any) -> Any:
            return js.log_evidence(js.from_logits(net, logits), cases, **options).sum()

        def posteriors(_: Any, cases: Any) -> Any:
            return js.marginals(net, cases, **options).packed

        function = jax.jit(posteriors if workload == "F" else jax.value_and_grad(loss))

        def run() -> Any:
            with jax.enable_x64(True):
                return jax.device_get(function(logits, cases))

        return run


class PyAgrum(Library):
    """One `LazyPropagation`, reused. Evidence on the same nodes is changed in place."""

    def __init__(self, path: str, states: dict[str, list[str]]) -> None:
        import pyagrum

        self.gum, self.states, self.observed = pyagrum, states, {}.keys()
        self.net = pyagrum.loadBN(path)

    @cached_property
    def engine(self) -> Any:
        self.ids = [self.net.idFromName(name) for name in self.states]
        return self.gum.LazyPropagation(self.net)

    def case(self, evidence: Case) -> Any:
        engine = self.engine
        (engine.updateEvidence if evidence.keys() == self.observed else engine.setEvidence)(
            evidence
        )
        self.observed = evidence.keys()
        engine.makeInference()
        return [engine.posterior(node).toarray() for node in self.ids]


class CompiledKnowledge(Library):
    """A `MarginalsProgram`, with indicators written straight into its input buffer."""

    def __init__(self, path: str, states: dict[str, list[str]]) -> None:
        import ck.pgm_circuit.marginals_program
        import ck.pgm_compiler  # noqa: F401

        import jaxshield

        self.states, self.net = states, jaxshield.load(path)  # It has no reader for BIF.
        self.sizes = np.array([len(labels) for labels in states.values()])
        self.starts = self.sizes.cumsum() - self.sizes

    @cached_property
    def buffer(self) -> Any:
        from ck.pgm import PGM
        from ck.pgm_circuit.marginals_program import MarginalsProgram
        from ck.pgm_compiler import DEFAULT_PGM_COMPILER, NamedPGMCompiler

        pgm = PGM()
        variables = {name: pgm.new_rv(name, labels) for name, labels in self.states.items()}
        for node in self.net.nodes:
            factor = pgm.new_factor(*(variables[name] for name in (node.name, *node.parents)))
            factor.set_dense().set_flat(*np.moveaxis(node.table, -1, 0).ravel().tolist())
        circuit = DEFAULT_PGM_COMPILER(pgm)
        if circuit.circuit_top.is_zero:  # The default compiler of 4.2.7 does this to `alarm`.
            circuit = NamedPGMCompiler.FE_MIN_WEIGHTED_FILL(pgm)
        program = MarginalsProgram(circuit)
        self.slots = np.array([program.slot_map[x] for v in variables.values() for x in v])
        self.others = {
            (name, label): np.delete(self.slots[start : start + len(labels)], code)
            for (name, labels), start in zip(self.states.items(), self.starts, strict=True)
            for code, label in enumerate(labels)
        }
        return program._program_buffer  # `compute` would normalise node by node, in Python.

    def case(self, evidence: Case) -> Any:
        buffer = self.buffer
        buffer.vars[: len(self.slots)] = 1
        buffer.vars[np.concatenate([self.others[item] for item in evidence.items()])] = 0
        results = buffer.compute()
        return [results[:-1] / results[-1]]

    def table(self, codes: np.ndarray) -> Callable[[], Any]:
        def run() -> np.ndarray:
            buffer, wide = self.buffer, codes.repeat(self.sizes, axis=1)
            state = np.arange(wide.shape[1]) - self.starts.repeat(self.sizes)
            indicators = ((wide == state) | (wide < 0))[:, self.slots.argsort()].astype(float)
            results = np.empty((len(codes), len(state) + 1))
            inputs = buffer.vars[: len(state)]
            for row, given in zip(results, indicators, strict=True):
                inputs[:] = given
                row[:] = buffer.compute()
            return results[:, :-1] / results[:, -1:]

        return run


LIBRARIES = {"jaxshield": JaxShield, "pyagrum": PyAgrum, "ck": CompiledKnowledge}
