import numpy as np

import jaxshield as js
from jaxshield.engine.runtime import solver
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
