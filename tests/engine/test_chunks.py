from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxshield as js
from jaxshield.engine.kernels.arithmetic import Precision
from jaxshield.engine.runtime import solver
from jaxshield.engine.runtime.chunks import equal_rows, even_chunks
from jaxshield.engine.runtime.costs import Setup
from jaxshield.engine.types import MASS
from tests import oracle


def test_complete_rows_are_not_run_one_by_one(monkeypatch):
    chunks, run_chunk = [], solver._on_numpy

    def spy(setup, graph, number, rows):
        chunks.append(rows.length)
        return run_chunk(setup, graph, number, rows)

    monkeypatch.setattr(solver, "_on_numpy", spy)
    net = oracle.random_network(0)
    js.log_evidence(net, js.Cases(net.names, np.zeros((2000, len(net)), int)), backend="numpy")
    assert sum(chunks) == 2000 and len(chunks) < 100


def test_rows_with_large_soft_factors_get_short_chunks():
    def chunk(soft):
        plan = SimpleNamespace(task=MASS, entries=0, columns=(), soft_starts=[0, soft])
        return Setup("serial", plan, Precision("float64"), lanes=40).chunk

    assert chunk(100_000) == 40 and chunk(10) > 10_000


@given(st.integers(1, 500), st.integers(1, 8), st.integers(1, 8), st.integers(1, 5))
def test_chunks_hold_each_row_once(rows, blocks, grain, threads):
    chunks = [range(rows)[x] for x in even_chunks(rows, blocks * grain, grain, threads)]
    assert [row for chunk in chunks for row in chunk] == list(range(rows))
    assert max(map(len, chunks)) <= blocks * grain
    assert not any(len(chunk) % grain for chunk in chunks[:-1])


@given(
    arrays(np.int8, st.tuples(st.integers(1, 30), st.integers(0, 3)), elements=st.integers(-1, 1))
)
def test_equal_rows_are_grouped(matrix):
    expected = {}
    for number, row in enumerate(matrix.tolist()):
        expected.setdefault(tuple(row), []).append(number)
    assert sorted(group.tolist() for group in equal_rows(matrix)) == sorted(expected.values())
