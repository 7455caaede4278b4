import gzip
import itertools
import math
import os
import pickle

import jax
import numpy as np
import pytest

import jaxshield as js
from jaxshield.model.noisy import NoisyMax
from jaxshield.model.records import ShieldRecord
from tests.formats.models import NAMED, SUFFIXES, assert_same, garden, random_network

FOREIGN = [suffix for suffix in SUFFIXES if suffix != "json"]


@pytest.mark.parametrize("suffix", NAMED)
def test_awkward_networks_come_back_the_same(suffix, parse, written):
    for seed in range(60):
        net = random_network(seed)
        assert_same(parse(suffix, written(suffix, net)), net)


def test_uai_keeps_all_but_names(parse, written, caplog):
    for seed in range(20):
        net = random_network(seed)
        loaded = parse("uai", written("uai", net))
        number = net.variables.numbers
        assert loaded.structure.parents == net.structure.parents
        assert all(map(np.array_equal, loaded.tables, net.tables))
        assert loaded.findings == {str(number[n]): len(net[n].states) - 1 for n in net.findings}
        assert loaded.helpers == {str(number[name]) for name in net.helpers}
    assert "numbered from 0" in caplog.text
    assert "evidence file" in caplog.text


@pytest.mark.parametrize("suffix", NAMED)
def test_compressed_files_and_capital_suffixes(suffix, tmp_path):
    path = tmp_path / f"a.b.{suffix}.gz".upper()
    js.save(garden(), path)
    assert b"Crop" in gzip.decompress(path.read_bytes())
    assert_same(js.load(str(path)), garden())


@pytest.mark.parametrize("suffix", NAMED)
def test_findings_and_marks_are_kept_and_announced(suffix, parse, written, caplog):
    net = garden(findings={"Crop": "yes"}, helpers=["Sky"], shielded=ShieldRecord(1e-12, True, -3))
    text = written(suffix, net)
    assert_same(parse(suffix, text), net)
    assert ("enter the findings Crop = yes" in caplog.text) == (suffix not in ("dne", "json"))
    assert ("evidence = yes;" in text) == (suffix == "dne")


def test_the_notice_of_many_findings_is_short(written, caplog):
    nodes = [js.Node(f"N{number}", ["on", "off"], table=[0.5, 0.5]) for number in range(200)]
    written("bif", js.Network(nodes, findings={node.name: "on" for node in nodes}))
    assert "N11 = on and 188 more, which `jaxshield info` lists" in caplog.text


@pytest.mark.parametrize("suffix", ["bif", "xmlbif", "net", "xdsl", "dne"])
def test_a_plain_network_needs_no_note_and_no_notice(suffix, written, caplog):
    nodes = [node.replace(title=None, position=(5, 5)) for node in garden().nodes]
    assert "{'" not in written(suffix, js.Network(nodes))
    assert not caplog.text


def test_labels_that_netica_cannot_hold_become_titles(written, caplog):
    text = written("dne", js.Network([js.Node("Age (years)", ["<5", "12+"], table=[0.5, 0.5])]))
    assert 'title = "Age (years)";' in text
    assert 'statetitles = ("<5", "12+");' in text
    assert "'<5' as 'lt_5'" in caplog.text


def test_a_node_moved_in_another_tool_keeps_its_new_position(parse, written):
    net = js.Network([js.Node("A", ["a"], table=[1], position=(10.25, 20.5))])
    moved = written("net", net).replace("(10 20)", "(70 80)")
    assert parse("net", moved)["A"].position == (70, 80)


@pytest.mark.parametrize("suffix", NAMED)
def test_integer_labels_are_never_positions(suffix, parse, written):
    a = js.Node("A", [1, 0], table=[0.15, 0.85])
    b = js.Node("B", [0, 1], ["A"], [[0.4, 0.6], [0.8, 0.2]])
    loaded = parse(suffix, written(suffix, js.Network([a, b])))
    assert js.marginals(loaded, {"A": 1})["B", 1] == pytest.approx(0.6)


def noisy_network(count, states):
    causes = [js.Node(f"C{i}", ["no", "yes"], table=[0.9, 0.1]) for i in range(count)]
    table = js.noisy_or(np.linspace(0.1, 0.9, count), 0.05)
    return js.Network([*causes, js.Node("E", states, [c.name for c in causes], table)])


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("states", [("no", "yes"), ("yes", "no")])
@pytest.mark.parametrize("count", [3, 70])
def test_noisy_tables_keep_their_distribution(suffix, states, count, parse, written):
    loaded = parse(suffix, written(suffix, noisy_network(count, states)))
    off = 0.95 * np.prod(1 - 0.1 * np.linspace(0.1, 0.9, count))
    effect = loaded.nodes[count]
    assert js.marginals(loaded)[effect.name][states.index("no")] == pytest.approx(off, rel=1e-12)
    native = suffix == "json" or (suffix == "xdsl" and states[0] == "yes")
    assert isinstance(effect.table, NoisyMax) == native
    assert bool(loaded.helpers) == (count == 70 and not native)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("count", [5, 40])
def test_gates_keep_their_distribution(suffix, count, parse, written):
    parts = [js.Node(f"P{i}", ["ok", "failed"], table=[0.9, 0.1]) for i in range(count)]
    top = js.Node("Top", ["yes", "no"], [part.name for part in parts], js.k_of_n(4, "failed"))
    net = js.Network([*parts, top])
    loaded = parse(suffix, written(suffix, net))
    tail = sum(math.comb(count, n) * 0.1**n * 0.9 ** (count - n) for n in range(4, count + 1))
    assert js.marginals(loaded)[loaded.names[count]][0] == pytest.approx(tail, rel=1e-12)
    assert bool(loaded.helpers) == (count == 40 and suffix != "json")


def test_json_keeps_every_field_of_a_gate(parse, written):
    counted = {"Soil": "wet", "Sky": [], "Crop": ["no", "yes"]}
    for gate in js.k_of_n(2, counted, others=[0.25, 0.75], negated=True), js.k_of_n(1, "wet"):
        net = garden().with_node(js.Node("Top", [1, 0], gate.names or ["Soil"], gate))
        assert parse("json", written("json", net))["Top"].table == net["Top"].table


def test_a_plain_table_is_the_maximum_of_its_causes():
    rng, states, order = np.random.default_rng(0), "abc", "bca"
    links, leak = [rng.dirichlet([1, 1, 1], n) for n in (2, 4)], rng.dirichlet([1, 1, 1])
    wanted = np.zeros((2, 4, 3))
    for i, j, k in itertools.product(range(3), repeat=3):
        top = max(i, j, k, key=lambda code: order.index(states[code]))
        wanted[..., top] += np.outer(links[0][:, i], links[1][:, j]) * leak[k]
    table = js.noisy_max(links, leak, order=list(order))
    np.testing.assert_allclose(table.in_full(list(states)), wanted, rtol=1e-14)


def test_json_keeps_constraints_noisy_tables_and_missing_tables(parse, written):
    nodes = [*noisy_network(3, ["no", "yes"]).nodes, js.Node("Later", [True, 1, "1"], ["E"])]
    rules = [
        js.count_between({"C0": "yes", "Later": [True, "1"]}, low=1, high=1),
        js.all_equal(["C0", "C1"]),
        js.all_different(["C1", "C2"]),
        js.Constraint(["E", "C2"], [[5e-324, 1e308], [0, 1 / 3]]),
    ]
    net = js.Network(nodes, rules, {"Later": 1}, "exclude")
    loaded = parse("json", written("json", net))
    assert jax.tree.structure(loaded) == jax.tree.structure(net)
    assert repr(loaded.constraints[0].labels) == repr(net.constraints[0].labels)
    assert all(map(np.array_equal, jax.tree.leaves(loaded), jax.tree.leaves(net)))


@pytest.mark.parametrize("suffix", ["uai", "json"])
def test_markov_networks(suffix, parse, written):
    factors = [(["1", "0"], [[1e-300, 2], [3, 0], [1 / 3, 1e200]]), ([], 2.5), (["2"], [7])]
    model = js.MarkovNetwork({"0": [0, 1], "1": [0, 1, 2], "2": [0]}, factors)
    loaded = parse(suffix, written(suffix, model))
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    assert all(map(np.array_equal, jax.tree.leaves(loaded), jax.tree.leaves(model)))


def test_loaded_networks_are_immutable_and_can_be_pickled(parse, written):
    loaded = parse("bif", written("bif", garden()))
    assert not any(table.flags.writeable for table in loaded.tables)
    assert_same(pickle.loads(pickle.dumps(loaded)), garden())


@pytest.mark.parametrize("suffix", FOREIGN)
def test_what_would_lose_its_meaning_is_refused_before_writing(suffix, tmp_path):
    path = tmp_path / f"kept.{suffix}"
    path.write_text("before")
    faint = garden(findings={"Crop": "yes"}, shielded=ShieldRecord(0.0, True, -800.0))
    for model, advice in [
        (garden(constraints=[js.at_least_one({"Soil": "wet", "Sky": "dim"})]), "shield"),
        (js.Network([js.Node("A", ["a", "b"])]), "Fit"),
        (faint, "allow_underflow"),
    ]:
        with pytest.raises(js.FormatError, match=advice):
            js.save(model, path)
    assert path.read_text() == "before"
    js.save(faint, path, allow_underflow=True)
    assert js.load(path).shielded == faint.shielded


def test_wrong_arguments(tmp_path):
    with pytest.raises(js.FormatError, match=r"\.xdsl"):
        js.save(garden(), tmp_path / "model.txt")
    with pytest.raises(js.FormatError, match="Markov"):
        js.save(js.MarkovNetwork({"A": [0, 1]}, []), tmp_path / "model.bif")
    with pytest.raises(js.ModelError, match=r"\.network"):
        js.save({}, tmp_path / "model.bif")
    with pytest.raises(js.ModelError, match="distribution"):
        js.save(jax.tree.map(lambda table: 2 * table, garden()), tmp_path / "model.bif")
    with pytest.raises(FileNotFoundError, match=r"model\.bif"):
        js.save(garden(), tmp_path / "absent" / "model.bif")
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "model.bif"
    path.write_text("before")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        js.save(garden(), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["before"]


def test_saving_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real.bif", tmp_path / "link.bif"
    real.touch(0o600)
    link.symlink_to(real)
    js.save(garden(), link)
    assert link.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o600
    assert_same(js.load(real), garden())
