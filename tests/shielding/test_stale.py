"""A shield's record holds for the tables that it covers, and is refused once they change."""

import copy
import json
import pickle
import re

import jax
import numpy as np
import pytest

import jaxshield as js
from tests import oracle
from tests.compiling import jit
from tests.shielding import models
from tests.shielding.models import assert_agrees, binary, instructors

SUFFIXES = ["json", "bif", "xmlbif", "net", "xdsl", "dne", "uai"]
METHODS = ["anti-factor", "hidden-state", "clique", "chain"]


def stale(cause=""):
    return pytest.raises(js.ShieldError, match=f"stale: .*{cause}.*shield that again")


def put(net, *nodes):
    return net.replace(nodes=({n.name: n for n in (*net.nodes, *nodes)}).values())


def rounded(net, digits):
    rounding = np.vectorize(lambda x: float(f"{x:.{digits}g}"))
    return jax.tree.map(rounding, net)


@pytest.fixture(scope="module")
def course():
    return js.shield(instructors()).network


@pytest.mark.parametrize("method", METHODS)
def test_every_covered_table_is_bound_and_no_other(method):
    net = js.shield(instructors(), method).network
    for node in net.nodes:
        table = node.table * (1 - 1e-3) + 1e-3 * np.roll(node.table, 1, axis=-1)
        edited = put(net, node.replace(table=table))
        if node.name[:2] in ("I_", "W_"):
            assert_agrees(edited, put(instructors(), edited[node.name]))
            assert edited.shielded.certified
        else:
            with stale(node.name):
                js.marginals(edited)


def test_other_edits_within_a_group_are_refused(course, tmp_path):
    effect = course["T_A"]
    edits = [
        put(course, binary("T_A", ["W_B"], [0.1, 0.01])),
        put(course, js.Node("T_A", ["no", "yes"], ["W_A"], effect.table)),
        put(course, binary("W_B", ["T_A"], [0.5, 0.2])),
        put(course, binary("Child", ["shield_1"], [0.5, 0.2])),
        course.replace(findings={"constraint_1": "true"}),
        course.replace(findings={"constraint_1": "false", "shield_1": "true"}),
        course.replace(helpers=[]),
        course.replace(constraints=[js.at_most_one(["T_A", "T_B"], "yes")]),
        course.replace(constraints=[js.at_most_one(["I_A", "W_A", "T_B"], "yes")]),
        jax.tree.map(lambda table: table[..., ::-1], course),
        js.Network(
            put(course, binary("T_A", ["W_A"], [0.01, 0.1])).nodes,
            findings=course.findings,
            helpers=course.helpers,
            shielded=course.shielded,
        ),
    ]
    for edited in edits:
        for use in js.marginals, js.shield, lambda net: js.save(net, tmp_path / "a.json"):
            with stale():
                use(edited)
        with stale():
            _ = pickle.loads(pickle.dumps(edited)).shielded
        assert edited.replace(shielded=None).shielded is None
        js.marginals(edited.replace(shielded=None, unsatisfiable="exclude"))


def test_edits_that_leave_the_shield_valid_keep_it(course):
    extra = [
        binary("Funds", [], 0.2),
        binary("W_A", ["Funds"], [0.9, 0.3]),
        binary("Busy", ["T_A"], [0.8, 0.1]),
    ]
    assert_agrees(put(course, *extra), put(instructors(), *extra))
    seen = course.replace(findings={**course.findings, "T_A": "no"})
    assert_agrees(seen, instructors().replace(findings={"T_A": "no"}))
    shield = course["shield_1"]
    turned = js.Node(
        shield.name,
        shield.states[::-1],
        shield.parents[::-1],
        shield.table.transpose(2, 1, 0, 3)[..., ::-1],
    )
    for same in (
        put(course, turned),
        course.replace(nodes=course.nodes[::-1]),
        copy.deepcopy(course),
        pickle.loads(pickle.dumps(course)),
    ):
        assert_agrees(same, instructors())
        assert same.shielded == course.shielded

    def name(old):
        return {"T_A": "Ann teaches", "W_B": "Bo wishes"}.get(old, old)

    nodes = [
        js.Node(name(n.name), n.states, list(map(name, n.parents)), n.table) for n in course.nodes
    ]
    assert js.marginals(course.replace(nodes=nodes))["I_A", "yes"] == pytest.approx(0.3)


def test_a_second_shield_keeps_the_first_bound(course):
    more = [binary("X", ["T_A"], [0.3, 0.1]), binary("Y", ["T_B"], [0.4, 0.2])]
    rule = js.at_least_one(["X", "Y"], "yes")
    twice = js.shield(put(course, *more).replace(constraints=[rule])).network
    source = put(instructors(), *more)
    assert_agrees(twice, source.replace(constraints=[*source.constraints, rule]))
    for edit in binary("T_C", ["W_C"], [0.2, 0.01]), binary("X", ["T_A"], [0.3, 0.2]):
        with stale(edit.name):
            js.marginals(put(twice, edit))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_files_are_bound(suffix, tmp_path):
    path = tmp_path / f"course.{suffix}"
    source = put(instructors(), binary("T_B", ["W_B"], [0.125, 0.01]), binary("I_A", [], 0.375))
    js.save(js.shield(source).network, path)
    text = path.read_text()
    path.write_text(text.replace("0.375", "0.4375", 1).replace("0.625", "0.5625", 1))
    loaded = js.load(path)
    assert loaded.shielded.certified
    assert js.marginals(loaded)[loaded.names[0]][0] == pytest.approx(0.4375)
    path.write_text(text.replace("0.125", "0.25", 1).replace("0.875", "0.75", 1))
    with stale("table"):
        js.load(path)
    plain = js.load(path, shield="drop")
    assert plain.shielded is None and len(plain.findings) == 2 and not plain.constraints


@pytest.mark.parametrize("seed", range(14))
def test_random_shields_survive_files_and_rounding(seed, tmp_path):
    source = models.random_constrained(seed)
    net = js.shield(source, ["auto", "clique", "chain"][seed // 2 % 3]).network
    for suffix in SUFFIXES:
        js.save(net, path := tmp_path / f"a.{suffix}")
        loaded = js.load(path)
        for coarse in rounded(loaded, 6), jax.tree.map(np.float32, loaded):
            assert coarse.shielded == net.shielded
        js.save(rounded(loaded, 7), again := tmp_path / "b.json")
        assert js.load(again).shielded == net.shielded


@pytest.mark.parametrize("suffix", ["bif", "xdsl", "uai"])
def test_a_wide_noisy_effect_node_stays_bound_as_a_chain(suffix, tmp_path):
    causes = [binary(f"S{i}", [], 0.1) for i in range(13)]
    effect = js.Node("E", models.YES_NO, [c.name for c in causes], js.noisy_or([0.25] * 13, 0.1))
    source = js.Network(
        [*causes, effect, binary("F", [], 0.2)], [js.at_least_one(["E", "F"], "yes")]
    )
    js.save(js.shield(source).network, path := tmp_path / f"a.{suffix}")
    loaded = js.load(path)
    assert js.marginals(loaded)[loaded.names[0]][0] == pytest.approx(0.1)
    path.write_text(re.sub(r"0\.25(,? )0\.75", r"0.5\g<1>0.5", path.read_text(), count=1))
    with stale():
        js.load(path)


def lamps(**options):
    """No lamp can be lit when the power is cut, which the plan rules out."""
    nodes = [
        js.Node("Plan", ["day", "night", "strike"], table=[0.6, 0.4, 0]),
        js.Node(
            "Power", ["full", "low", "cut"], ["Plan"], [[1, 0, 0], [0.5, 0.5, 0], [0, 0.5, 0.5]]
        ),
        binary("A", ["Power"], [0.5, 0.2, 0]),
        binary("B", ["Power"], [0.4, 0.1, 0]),
    ]
    return js.Network(nodes, [js.at_least_one(["A", "B"], "yes")], **options)


@pytest.mark.parametrize("method", ["anti-factor", "clique"])
@pytest.mark.parametrize("suffix", ["json", "net"])
def test_an_edit_elsewhere_must_not_reach_a_zero_of_f(method, suffix, tmp_path):
    js.save(js.shield(lamps(), method).network, path := tmp_path / f"a.{suffix}")
    net = js.load(path)
    strike = net["Plan"].replace(table=[0.5, 0.3, 0.2])
    backup = net["Power"].replace(table=[[0.9, 0.1, 0], [0.5, 0.5, 0], [0, 1, 0]])
    assert_agrees(put(net, backup), put(lamps(), backup))
    assert_agrees(put(net, strike, backup), put(lamps(), strike, backup))
    with stale("cannot hold"):
        js.marginals(put(net, strike))
    ruled_out = put(net, strike).replace(findings={**net.findings, "Plan": "night"})
    assert_agrees(ruled_out, put(lamps(findings={"Plan": "night"}), strike))

    def power(net):
        return js.marginals(net)["Power"]

    traced = jit(power)
    np.testing.assert_allclose(traced(net), [0.8, 0.2, 0], atol=1e-6)
    assert np.isnan(traced(put(net, strike))).all()


def test_findings_exclude_a_state_that_an_edit_makes_possible():
    source = lamps(unsatisfiable="exclude")
    strike = source["Plan"].replace(table=[0.5, 0.3, 0.2])
    edited = js.marginals(put(js.shield(source).network, strike))
    np.testing.assert_allclose(edited["Plan"], oracle.marginals(put(source, strike))["Plan"])
    with stale("cannot hold"):
        js.marginals(put(js.shield(source, "clique").network, strike))


def test_the_zeros_of_a_wide_group_are_bound():
    n = 40
    source = models.star([1.0] + [0.5] * (n - 1), [[0.05, 0.0]] * n, js.at_least_one)
    net = js.shield(source).network
    assert js.marginals(put(net, binary("S0", [], 0.5), binary("S7", [], 1.0))).exact
    with stale("cannot hold"):
        js.marginals(put(net, binary("S0", [], 0.5)))


def test_tracing_gives_nan_for_a_stale_shield(course):
    effect = jit(jax.vmap(lambda on: interest_of(course, "T_A", on)))
    found = effect(np.array([[0.1, 0.01], [0.2, 0.01]]))
    assert found[0] == pytest.approx(0.3, abs=1e-6) and np.isnan(found[1])
    slope = jit(jax.grad(lambda on: interest_of(course, "I_A", on)))
    assert slope(0.4) == pytest.approx(1, abs=1e-5)
    wide = js.shield(models.star(*models.rare(30), js.at_least_one)).network
    found = jit(lambda net: js.marginals(net, nodes=["S0"])["S0"])(wide)
    np.testing.assert_allclose(found, wide["S0"].table, atol=1e-5)


def interest_of(net, name, on):
    table = jax.numpy.stack([on, 1 - on], axis=-1)
    return js.marginals(put(net, net[name].replace(table=table)))["I_A", "yes"]


def version_1(net, path):
    """Load the network from a file as version 1 wrote it: the record has no binding."""
    js.save(net.replace(shielded=None), path)
    record = net.structure.shielded._asdict()
    fields = json.loads(path.read_text()) | {"version": 1, "shielded": record}
    del fields["fitted_zeros"]
    path.write_text(json.dumps(fields))
    return js.load(path)


@pytest.mark.parametrize("seed", [*range(12), 15, 39])
def test_version_1_is_read_whole(seed, tmp_path):
    source = models.random_constrained(seed)
    net = js.shield(source, method := ["auto", "chain", "anti-factor"][seed // 2 % 3]).network
    loaded = version_1(net, tmp_path / "a.json")
    checked = method != "chain" and net.helpers & net.findings.keys()
    assert loaded.shielded == net.shielded if checked else not loaded.shielded.certified
    assert_agrees(loaded, source)


@pytest.mark.parametrize("method", ["clique", "chain"])
def test_version_1_cannot_certify_a_shield_without_findings(method, tmp_path, caplog):
    source = fan(3, [0.6, 0.2], js.at_least_one)
    loaded = version_1(js.shield(source, method).network, tmp_path / "a.json")
    assert not loaded.shielded.certified and "Shield its source again" in caplog.text
    assert_agrees(loaded, source)


def test_version_1_is_checked_from_its_tables_and_then_bound(course, tmp_path):
    path, edit = tmp_path / "a.json", binary("T_A", ["W_A"], [0.2, 0.01])
    rare = put(course, binary("W_A", ["I_A"], [1e-9, 1e-9]))
    assert version_1(rare, path).shielded == course.shielded
    for edited in put(course, edit), put(rare, edit), course.replace(findings={}):
        with stale():
            version_1(edited, path)
        assert js.load(path, shield="drop").shielded is None
    loaded = version_1(course, path)
    assert put(loaded, binary("W_A", [], 0.5)).shielded.certified
    js.save(loaded, path)
    with stale("T_A"):
        js.marginals(put(js.load(path), edit))


def test_a_damaged_record_is_a_format_error(tmp_path):
    js.save(js.shield(lamps()).network, path := tmp_path / "a.json")
    text = path.read_text()
    for damage in (
        lambda record: record["seals"].pop(0),
        lambda record: record["seals"][1].pop(),
        lambda record: record["obstacles"][0][1][0][1].__setitem__(1, "AAAA"),
    ):
        fields = json.loads(text)
        damage(fields["shielded"])
        path.write_text(json.dumps(fields))
        with pytest.raises((js.FormatError, js.ShieldError)):
            js.marginals(js.load(path))


def fan(count, on, rule):
    names = models.effects(count)
    nodes = [binary("S0", [], 0.5), *(binary(name, ["S0"], on) for name in names)]
    return js.Network(nodes, [rule(names, "yes")])


@pytest.mark.parametrize(
    ("net", "method"),
    [
        *[(fan(45, [0.9, 0.01], js.at_most_one), m) for m in ("auto", "hidden-state", "chain")],
        *[(fan(2, [1e-25, 0.5], models.between(2, 2)), m) for m in [*METHODS, "anti-network"]],
        (models.star([0.5] * 10, [[1e-6, 0.5]] * 10, models.between(9, 10)), "hidden-state"),
        (models.star([0.5] * 10, [[1e-6, 0.5]] * 10, models.between(8, 8)), "hidden-state"),
    ],
)
def test_an_export_that_float32_cannot_hold_is_right_or_nan(net, method):
    export = js.shield(net, method, tolerance=1e-6).network

    def cause(net):
        return js.marginals(net, nodes=["S0"])["S0", "yes"]

    assert jit(lambda: cause(export))() == pytest.approx(0.5, abs=1e-5)
    found = jit(cause)(export)
    assert np.isnan(found) or found == pytest.approx(0.5, abs=1e-5)


@pytest.mark.parametrize("derive", [jax.grad, jax.jacfwd])
def test_derivatives_by_covered_tables_are_nan_and_the_others_right(course, derive):
    slopes = jit(derive(lambda net: js.log_evidence(net, {"T_A": "yes"})))
    found, right = slopes(course), slopes(instructors())
    for name in course:
        if name[0] in "IW":
            np.testing.assert_allclose(found[name].table, right[name].table, atol=1e-5)
        else:
            assert np.isnan(found[name].table).all()
