"""Files that version 0.1.0 wrote keep opening, with the same answers."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxshield as js

RELEASED = Path(__file__).parent / "released"
STATES = {"Wind (kn)": ("<5", "5-20", "20+"), "Ferry": (True, False), "Bus": (True, False)}


def test_recorded_files_open_with_their_recorded_answers(data_dir):
    records = sorted((data_dir / "released").glob("*.expected.json"))
    assert len(records) == len(list((data_dir / "released").iterdir())) / 2 > 0
    for record in records:
        wanted = json.loads(record.read_text("utf-8"))
        model = js.load(record.with_name(record.name.removesuffix(".expected.json")))
        for name, states in wanted.get("states", {}).items():
            assert repr(list(model.variables[name])) == repr(states), record.name
        prior, given = js.marginals(model), js.marginals(model, wanted.get("evidence"))
        for key, found in ("marginals", prior), ("marginals_given_evidence", given):
            for name, values in wanted.get(key, {}).items():
                np.testing.assert_allclose(found[name], values, atol=1e-12, err_msg=record.name)
        assert given.log_evidence == pytest.approx(wanted.get("log_evidence", 0), abs=1e-12)


@pytest.mark.parametrize("suffix", ["bif", "xmlbif", "net", "xdsl", "dne", "uai", "json"])
def test_a_shielded_network_in_each_format(suffix):
    """Wind stops the ferry or the bus, of which at least one runs, and may sound an alarm."""
    net = js.load(RELEASED / f"harbour.{suffix}")
    wind, ferry, _, alarm = js.marginals(net, nodes=net.names[:4]).values()
    prior, by_ferry, by_bus = np.array([[0.5, 0.3, 0.2], [0.9, 0.6, 0.1], [0.8, 0.7, 0.5]])
    np.testing.assert_allclose(wind, prior)
    assert ferry[0] == pytest.approx(prior @ (by_ferry / (1 - (1 - by_ferry) * (1 - by_bus))))
    assert alarm[0] == pytest.approx(1 - 0.95 * prior @ [1, 0.8, 0.3])
    assert net.shielded.certified and net.helpers == set(net.findings) == set(net.names[4:])
    if suffix != "uai":
        assert repr({name: net[name].states for name in STATES}) == repr(STATES)
        assert (net["Ferry"].title, net["Ferry"].position) == ("The ferry sails", (10.5, 20))
