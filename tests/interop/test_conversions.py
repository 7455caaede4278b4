import importlib.util
import itertools
import subprocess
import sys
import warnings

import numpy as np
import pytest

import jaxshield as js
from tests.shielding.models import instructors

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def peer(name):
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip(name)


@pytest.fixture(params=["pgmpy", "pyagrum"])
def library(request):
    peer(request.param)
    return request.param


def posterior(library, model, name, evidence):
    if library == "pgmpy":
        engine = peer("pgmpy.inference").VariableElimination(model)
        return engine.query([name], evidence, show_progress=False).values
    engine = peer("pyagrum").LazyPropagation(model)
    engine.setEvidence({node: str(label) for node, label in evidence.items()})
    return engine.posterior(name).toarray()


def mixed():
    """Children before parents, unequal sizes, and labels that look like positions."""
    table = np.random.default_rng(0).dirichlet(np.ones(4), (2, 3))
    return js.Network(
        [
            js.Node("C <&>", list("wxyz"), ["A", "B"], table, title="The effect"),
            js.Node("B", [2, 0, 1], table=[0.2, 0.3, 0.5]),
            js.Node("A", [True, False], table=[0.1, 0.9]),
            js.Node("Only", ["one"], ["A"], [[1], [1]]),
        ]
    )


def test_a_round_trip_keeps_everything(library):
    net = mixed().replace(findings={"B": 0}, helpers=["Only"])
    back = getattr(js, f"from_{library}")(getattr(js, f"to_{library}")(net))
    assert back.structure == net.structure
    for ours, theirs in zip(net.tables, back.tables, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_the_other_library_gives_our_posteriors(library):
    net, case = mixed(), {"C <&>": "x", "B": 0}
    found = posterior(library, getattr(js, f"to_{library}")(net), "A", case)
    np.testing.assert_allclose(found, js.marginals(net, case)["A"], atol=1e-12)


def test_a_shield_travels_with_a_notice_of_its_findings(library, caplog):
    net = js.shield(instructors()).network
    model = getattr(js, f"to_{library}")(net)
    assert "constraint_1=true" in caplog.text
    assert posterior(library, model, "T_A", dict(net.findings))[0] == pytest.approx(0.254515, 1e-5)
    back = getattr(js, f"from_{library}")(model)
    assert back.shielded == net.shielded and js.marginals(back)["I_A", "yes"] == pytest.approx(0.3)


def test_a_wide_noisy_or_becomes_small_nodes(library):
    causes = [js.Node(f"C{n}", [0, 1], table=[0.9, 0.1]) for n in range(20)]
    effect = js.Node("E", [0, 1], [cause.name for cause in causes], js.noisy_or([0.5] * 20))
    model = getattr(js, f"to_{library}")(js.Network([*causes, effect]))
    back = getattr(js, f"from_{library}")(model)
    assert js.marginals(back)["E", 0] == pytest.approx(0.95**20) and back.helpers


def test_what_would_lose_meaning_is_refused(library):
    shielded = js.shield(instructors())
    faint = shielded.network.shielded._replace(log_findings=-2000.0)
    for model, words in [
        (instructors(), r"shield\(net\).network"),
        (shielded, "Pass its .network"),
        (shielded.network.replace(shielded=faint), "allow_underflow"),
        (js.Network([js.Node("A", [0, 1])]), "Fit the network"),
        (js.MarkovNetwork({"A": [0, 1]}, [(["A"], [1e200, 1])] * 2), "range of a float"),
    ]:
        with pytest.raises(js.ModelError, match=words):
            getattr(js, f"to_{library}")(model)
    with pytest.raises(js.ModelError, match="not a Network"):
        getattr(js, f"from_{library}")(mixed())


def test_a_model_made_in_pyagrum():
    gum = peer("pyagrum")
    gum.initRandom(1)
    model = gum.fastBN("A[3]->B[1,4]<-C[0,1.5,3];D{1|3|7}->B;E;F")
    model.addNoisyOR(gum.LabelizedVariable("Noisy", "", 2), 0.1)
    model.addOR(gum.LabelizedVariable("Either", "", 2))
    for cause, weight in ("E", 0.3), ("F", 0.8):
        model.addWeightedArc(cause, "Noisy", weight)
        model.addArc(cause, "Either")
    net = js.from_pyagrum(model)
    assert net["B"].states == (1, 2, 3, 4) and net["C"].states == ("[0;1.5[", "[1.5;3]")
    case = {"B": 1, "Noisy": "1"}
    for name in "A", "C", "D", "E", "F", "Either":
        wanted = posterior("pyagrum", model, name, case)
        np.testing.assert_allclose(js.marginals(net, case)[name], wanted, atol=1e-12)


def test_a_model_made_in_pgmpy():
    cpd = peer("pgmpy.factors.discrete").TabularCPD
    model = peer("pgmpy.models").DiscreteBayesianNetwork([(7, "B")])
    with pytest.raises(js.ModelError, match="No CPD"):
        js.from_pgmpy(model)
    model.add_cpds(cpd(7, 2, [[0.3], [0.7]], state_names={7: [0.5, 1.0]}))
    values, states = [[0.1, 0.6], [0.2, 0.3], [0.7, 0.1]], {"B": [2, 1, 0], 7: [0.5, 1.0]}
    model.add_cpds(cpd("B", 3, values, [7], [2], states))
    assert js.marginals(js.from_pgmpy(model), {7: 0.5})["B", 0] == pytest.approx(0.7)
    model.add_cpds(cpd("B", 3, values, [7], [2], states | {7: [1.0, 0.5]}))
    with pytest.raises(js.ModelError, match="state names"):
        js.from_pgmpy(model)


def field():
    """A Markov network with axes in no order, a repeated scope, a constant and a lone variable."""
    rng = np.random.default_rng(0)
    variables = {"a": [1, 0], "b": ["x", "y", "z"], "c": [0, 1, 2, 3], "lone": [False, True]}
    scopes = ["cab", "", "ba", "ab", "c"]
    tables = [rng.random([len(variables[name]) for name in scope]) for scope in scopes]
    whole = np.einsum(",".join(scopes) + "->abc", *tables)
    return js.MarkovNetwork(variables, list(zip(map(list, scopes), tables, strict=True))), whole


def test_a_markov_network_converts_directly(library):
    model, whole = field()
    theirs = getattr(js, f"to_{library}")(model)
    if library == "pgmpy":
        found = peer("pgmpy.inference").VariableElimination(theirs).query(["b"]).values
    else:
        found = peer("pyagrum").ShaferShenoyMRFInference(theirs).posterior("b").toarray()
    np.testing.assert_allclose(found / found.sum(), whole.sum((0, 2)) / whole.sum())
    back = getattr(js, f"from_{library}")(theirs)
    assert repr(dict(back.variables)) == repr(dict(model.variables))
    np.testing.assert_allclose(js.joint(back, ["a", "b", "c"]).values, whole / whole.sum())
    assert js.log_partition(back) == pytest.approx(np.log(2 * whole.sum()))


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_a_field_made_in_pyagrum_and_its_uai_file(order, tmp_path, caplog):
    gum = peer("pyagrum")
    theirs = gum.MarkovRandomField()
    for name, size in zip("abc", (2, 3, 4), strict=True):
        theirs.add(gum.LabelizedVariable(name, name, size))
    theirs.addFactor(list(order)).fillWith(np.random.default_rng(0).random(24).tolist())
    gum.saveMRF(theirs, str(path := tmp_path / "field.uai"))
    engine = gum.ShaferShenoyMRFInference(theirs)
    for ours in js.from_pyagrum(theirs), js.load(path):
        for found, name in zip(js.marginals(ours).values(), "abc", strict=True):
            np.testing.assert_allclose(found, engine.posterior(name).toarray(), atol=1e-5)


@pytest.mark.parametrize("suffix", ["uai", "xdsl"])
def test_files_in_pyagrums_own_order_are_read_as_it_meant(suffix, tmp_path, caplog):
    gum = peer("pyagrum")
    gum.initRandom(1)
    theirs = gum.fastBN("A[3];B[2];C[4];D[2];C->D;A->D;B->D;A->B")
    gum.saveBN(theirs, str(path := tmp_path / f"model.{suffix}"))
    found = js.marginals(js.load(path))["3" if suffix == "uai" else "D"]
    np.testing.assert_allclose(found, posterior("pyagrum", theirs, "D", {}), atol=1e-5)
    assert "pyAgrum's order" in caplog.text


def test_pgmpy_factors_that_disagree_on_the_order_of_states_are_refused():
    factor = peer("pgmpy.factors.discrete").DiscreteFactor
    model = peer("pgmpy.models").DiscreteMarkovNetwork()
    model.add_node("A")
    model.add_factors(*[factor(["A"], [2], [1, 3], {"A": list(s)}) for s in ("xy", "yx")])
    with pytest.raises(js.ModelError, match="two ways"):
        js.from_pgmpy(model)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyagrum", None)
    with pytest.raises(ImportError, match="pip install pyagrum"):
        js.to_pyagrum(mixed())


def test_pyagrum_is_imported_safely_where_warnings_are_errors():
    if importlib.util.find_spec("pyagrum") is None:
        pytest.skip("needs pyAgrum")
    code = "import jaxshield as js; js.to_pyagrum(js.Network([js.Node('A', [0, 1], table=[1, 0])]))"
    assert subprocess.run([sys.executable, "-W", "error", "-c", code]).returncode == 0
