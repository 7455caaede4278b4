"""Published answers, wide and long diagrams, results, and refusals."""

import math
import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import jaxshield as js
from benchmarks.decisions import budget, many_utilities, pigs, process
from tests.compiling import jit
from tests.decisions.models import YN, Enumeration, launch, wildcatter


def test_a_plain_constraint_node_picks_the_wrong_action():
    effects = js.side_effects(launch())
    assert effects.shielded.options["Launch"].values == pytest.approx([-10, 0])
    assert effects.conditioned.expected_utility == pytest.approx(63.652174)
    assert (effects.shielded.action, effects.conditioned.action) == ("no", "yes")
    assert effects.loss == pytest.approx(10)
    assert "is worth -10, and so loses 10." in str(effects)
    good, bad = 0.2 * 0.8 / 0.96, 0.9 * 0.1 / 0.19
    losses = [(120 * bad - 100 * good) / (good + bad), 10]
    assert js.side_effects(launch(), [{"A": "no"}, {}]).loss == pytest.approx(losses)


@pytest.mark.parametrize(
    ("months", "memory", "value"),
    [(4, "limited", 726.8121), (4, "full", 729.225), (11, "full", 656.5763)],
)
def test_pig_breeding(months, memory, value):
    strategy = js.decide(pigs(months), memory=memory)
    assert strategy.exact
    assert strategy.expected_utility == pytest.approx(value, abs=5e-5)


def test_many_forgetful_decisions_are_not_exact():
    model = pigs(16)
    strategy = js.decide(model, memory="limited")
    beliefs = js.marginals(strategy.network)
    assert not strategy.exact
    assert strategy.expected_utility == pytest.approx(
        sum(beliefs[u.parents[0]] @ u.table for u in model.utilities)
    )
    with pytest.raises(js.TooLarge, match="too large to solve exactly"):
        js.value_of_information(model, "Ill1", "Treat1", memory="limited")


def test_policies_and_options_are_labelled():
    strategy = js.decide(wildcatter())
    drill, options = strategy.policy["Drill"], strategy.options["Drill"]
    assert strategy.expected_utility == pytest.approx(22.5)
    assert list(strategy.policy) == ["Test", "Drill"]
    assert (strategy.policy["Test"].choice, drill.given) == ("yes", ("Test", "Result"))
    assert (
        drill["yes", "diffuse"] == drill[{"Result": "diffuse", "Test": "yes", "Oil": "wet"}] == "no"
    )
    assert drill.to_frame().loc[("yes", "closed"), "Drill"] == "yes"
    assert options["yes", "closed"] == pytest.approx([77.5, -10])
    assert options["no", "none", "yes"] == options.to_frame().loc[("no", "none"), "yes"] == 20
    assert np.isnan(options["no", "closed"]).all()
    assert "diffuse" in str(strategy) and "<table>" in strategy._repr_html_()
    assert pickle.loads(pickle.dumps(strategy)).policy["Drill"]["yes", "open"] == "yes"
    with pytest.raises(js.ModelError, match="depends on 'Test', 'Result'"):
        drill["yes"]


def test_a_dictionary_that_lacks_a_given_node_is_refused():
    nodes = [js.Node(name, YN, table=[0.5, 0.5]) for name in "AB"]
    utility = js.Utility("U", ["A", "B", "D"], np.arange(8).reshape(2, 2, 2))
    strategy = js.decide(js.InfluenceDiagram([*nodes, js.Decision("D", YN, ["A", "B"]), utility]))
    options = strategy.options["D"]
    assert options[{"D": "yes", "B": "yes", "A": "no"}] == 4
    with pytest.raises(js.ModelError, match="depends on 'A', 'B'"):
        options[{"B": "no", "D": "yes"}]


def test_policies_are_looked_up_alike_after_pickling():
    strategy = js.decide(wildcatter())
    for policies in strategy.policy, pickle.loads(pickle.dumps(strategy)).policy:
        assert policies.get("Oil") is None and policies.get("Test").choice == "yes"
        with pytest.raises(js.ModelError, match="still to be taken"):
            policies["Oil"]


def test_each_row_gets_its_next_action():
    cases = pd.DataFrame(
        {"Test": [None, "yes", "yes", "no"], "Result": [None, "diffuse", None, None]},
        index=list("abcd"),
    ).assign(Drill=[None, None, None, "yes"])
    strategy = js.decide(wildcatter(), cases)
    frame = strategy.to_frame()
    assert strategy.next.tolist() == ["Test", "Drill", "Drill", None]
    assert strategy.action.tolist() == ["yes", "no", "yes", None]
    assert frame["settled"].tolist() == [True, True, False, True]
    assert frame["expected_utility"].to_dict() == pytest.approx(
        {"a": 22.5, "b": -10, "c": 22.5, "d": 20}
    )
    assert frame.loc["c", ["Drill=yes", "Drill=no"]].tolist() == pytest.approx([10, -10])
    assert strategy.policy["Test"].choice.tolist() == ["yes", None, None, None]
    assert strategy.options["Test"].to_frame().loc["a", "no"] == pytest.approx(20)
    assert js.decide(wildcatter(), js.encode(wildcatter(), cases)).to_frame().equals(frame)
    assert js.decide(wildcatter(), cases[:0]).to_frame().empty


def test_value_of_information():
    model = wildcatter()
    assert js.value_of_information(model, "Oil", "Test") == pytest.approx(55 - 22.5)
    assert js.value_of_information(model, "Result", before="Drill") == 0
    rows = [{"Test": "no"}, {"Oil": "wet"}]
    assert js.value_of_information(model, ["Oil"], "Drill", rows) == pytest.approx([35, 0])
    with pytest.raises(js.ModelError, match="'Result' depends on the decision 'Test'"):
        js.value_of_information(model, "Result", "Test")
    with pytest.raises(js.ModelError, match="'Oil' is not a decision"):
        js.value_of_information(model, "Result", "Oil")
    with pytest.raises(js.ModelError, match="no node"):
        js.value_of_information(model, "Oil", ["Test"])


def test_a_decision_forgets_what_it_does_not_need():
    model, best = process(30, states=5), np.zeros(5)
    for step in reversed(range(30)):
        best = (model[f"U{step}"].table + model["S1"].table @ best).max(axis=1)
    for memory in "full", "limited":
        strategy = js.decide(model, memory=memory)
        assert strategy.exact
        assert strategy.expected_utility == pytest.approx(model["S0"].table @ best)
        assert strategy.policy["D29"].given == ("S29",)


def test_many_utilities_stay_apart():
    model = many_utilities(80)
    chances, total = np.stack([np.eye(2)] * 2), 0  # (option, first state, state)
    for n in range(80):
        if n:
            chances = np.einsum("dfs,sdt->dft", chances, model[f"X{n}"].table)
        total = total + np.einsum("dfs,sd->fd", chances, model[f"U{n}"].table)
    assert js.decide(model).options["D"].values == pytest.approx(total)


@pytest.mark.parametrize("decided", [False, True])
def test_a_utility_on_each_pair_of_many_nodes(decided):
    rng = np.random.default_rng(0)
    chances, nodes, total = rng.dirichlet([1, 1], (36, 2)), [js.Decision("D", YN)], np.zeros(2)
    chances = chances if decided else chances[:, [0, 0]]
    for a, table in enumerate(chances):
        nodes.append(js.Node(f"X{a}", YN, ["D"] * decided, table if decided else table[0]))
        for b in range(a):
            nodes.append(js.Utility(f"U{a}_{b}", [f"X{a}", f"X{b}"], rng.normal(size=(2, 2))))
            total += np.einsum("da,db,ab->d", table, chances[b], nodes[-1].table)
    assert js.decide(js.InfluenceDiagram(nodes)).options["D"].values == pytest.approx(total)


def test_a_wide_budget_counts():
    model = budget(24)
    best = np.zeros(7)  # By the number funded so far.
    for n in reversed(range(24)):
        joint = model[f"Good{n}"].table[:, None] * model[f"Sign{n}"].table
        gain = model[f"U{n}"].table[0] @ joint / joint.sum(axis=0)
        funded = gain[:, None] + np.append(best[1:], -np.inf)
        best = joint.sum(axis=0) @ np.maximum(funded, best)
    strategy = js.decide(model)
    assert strategy.expected_utility == pytest.approx(best[0])
    assert strategy.policy["D20"].given == ("Sign20", "count to D19")
    assert strategy.options["D20"]["yes", 6, "yes"] == -np.inf
    assert sum(js.marginals(strategy.network)[f"D{n}", "yes"] for n in range(24)) <= 6


def test_unordered_decisions_share_a_budget_exactly():
    gains, names = np.random.default_rng(0).normal(size=30), [f"D{n}" for n in range(30)]
    nodes = [js.Decision(name, YN) for name in names]
    nodes += [js.Utility(f"U{n}", [names[n]], [gain, 0]) for n, gain in enumerate(gains)]
    model = js.InfluenceDiagram(nodes, [js.count_between(names, "yes", low=4, high=4)])
    strategy = js.decide(model, memory="limited")
    assert strategy.exact
    assert strategy.expected_utility == pytest.approx(np.sort(gains)[-4:].sum())
    assert {name for name in names if strategy.policy[name].choice == "yes"} == {
        names[n] for n in gains.argsort()[-4:]
    }
    first = model.skeleton.names[model.skeleton.structure.order[0]]
    rest = np.sort(np.delete(gains, names.index(first)))[-3:].sum()
    begun = js.decide(model, {first: "yes"}, memory="limited")
    assert begun.exact
    assert begun.options[begun.next][begun.action] == pytest.approx(
        gains[names.index(first)] + rest
    )
    with pytest.raises(js.ModelError, match="'D0' and 'D1' have no order"):
        js.decide(model)


def test_a_wide_constraint_and_a_wide_noisy_node_below_a_decision():
    rng, nodes = np.random.default_rng(0), []
    for n in range(30):
        nodes += [
            js.Node(f"C{n}", YN, table=rng.dirichlet([1, 3])),
            js.Node(f"E{n}", YN, [f"C{n}", "D"], rng.dirichlet([1, 40], (2, 2))),
        ]
    nodes.append(js.Node("Any", YN, [f"C{n}" for n in range(30)], js.noisy_or([0.1] * 30)))
    rules = [js.at_least_one([f"E{n}" for n in range(30)], "yes")]
    utilities = [js.Utility("U", ["E0"], [50, 0]), js.Utility("V", ["Any"], [-3, 1])]
    model = js.InfluenceDiagram([js.Decision("D", YN), *nodes, *utilities], rules)
    net = js.Network([js.Node("D", YN, table=[0.5, 0.5]), *nodes], rules)
    beliefs = js.marginals(net, [{"D": "yes"}, {"D": "no"}], nodes=["E0", "Any"])
    expected = beliefs["E0"] @ [50, 0] + beliefs["Any"] @ [-3, 1]
    assert js.decide(model).options["D"].values == pytest.approx(expected)


def test_a_large_loss_costs_small_gains_no_digits():
    names = [f"X{n}" for n in range(7)]
    nodes = [js.Node(f"Y{n}", YN, table=[0.5, 0.5]) for n in range(7)]
    nodes += [js.Node(f"X{n}", YN, [f"Y{n}"], [[0.9, 0.1], [0.2, 0.8]]) for n in range(7)]
    table = np.random.default_rng(0).normal(size=[2] * 8)
    table = np.stack([table[0], table[1], np.full([2] * 7, -1e18)])
    nodes += [js.Decision("D", list("abc"), [f"Y{n}" for n in range(7)])]
    model = js.InfluenceDiagram([*nodes, js.Utility("U", ["D", *names], table)])
    for axis in range(1, 8):
        table = np.moveaxis(np.tensordot(nodes[7].table, table, (1, axis)), 0, axis)
    assert js.decide(model).expected_utility == pytest.approx(table.max(axis=0).mean(), rel=1e-12)


def test_evidence_too_unlikely_for_a_float():
    signs = [js.Node(f"S{n}", YN, ["X"], [[0.01, 0.99], [0.99, 0.01]]) for n in range(401)]
    nodes = [js.Node("X", YN, table=[0.5, 0.5]), js.Decision("D", YN)]
    model = js.InfluenceDiagram([*nodes, *signs, js.Utility("U", ["D", "X"], [[1, 0], [0, 1]])])
    case = {f"S{n}": YN[n < 200] for n in range(401)}
    assert js.decide(model, case).options["D"].values == pytest.approx([0.01, 0.99])


def test_rows_with_a_few_blanks_among_many_observations():
    names, rng = [f"S{n}" for n in range(40)], np.random.default_rng(0)
    nodes = [js.Node(name, YN, ["X"], [[0.6, 0.4], [0.4, 0.6]]) for name in names]
    nodes += [js.Node("X", YN, table=[0.5, 0.5]), js.Decision("D", YN, names)]
    model = js.InfluenceDiagram([*nodes, js.Utility("U", ["D", "X"], [[1, 0], [0, 1]])])
    codes = np.where(np.eye(40), -1, rng.integers(2, size=(40, 40)))
    strategy = js.decide(model, js.Cases(names, codes))
    assert strategy.action.tolist() == np.where((codes == 0).sum(axis=1) > 19, "yes", "no").tolist()
    with pytest.raises(js.TooLarge, match="too many for one table"):
        strategy.policy["D"]
    with pytest.raises(js.TooLarge, match=r"'D' depends on 40 nodes.*observe more"):
        js.decide(model)


def test_a_choice_that_may_breach_a_constraint_is_forbidden():
    rule = js.Constraint(["Result", "Drill"], [[1, 1], [0, 1], [1, 1], [1, 1]])
    model = wildcatter().replace(constraints=[rule])
    strategy = js.decide(model, {"Test": "yes"})
    assert strategy.options["Drill"]["open"].tolist() == [-np.inf, -10]
    assert js.decide(model).action == "no"
    with pytest.raises(js.ShieldError, match=r"No policy is left.*'Result', 'Drill'"):
        js.decide(model, {"Test": "yes", "Drill": "yes"})


def test_excluded_parent_states():
    model = launch()
    never = [model[name].replace(table=[[0.8, 0.2], [0, 1]]) for name in "AB"]
    model = model.with_node(never[0]).with_node(never[1])
    with pytest.raises(js.ShieldError, match="'A', 'B'"):
        js.decide(model)
    assert js.decide(model.replace(unsatisfiable="exclude")).expected_utility == pytest.approx(100)


def test_findings_hold():
    model = wildcatter().replace(findings={"Test": "yes", "Result": "closed"})
    assert js.decide(model).expected_utility == pytest.approx(77.5)
    assert "Given the findings" in str(js.decide(model))
    rows = [{"Result": "open"}, {"Result": None}, {"Test": "no"}]
    values = js.decide(model, rows, impossible="nan").expected_utility
    assert values == pytest.approx([math.nan, 77.5, math.nan], nan_ok=True)


def test_refusals_name_the_nodes():
    model = wildcatter()
    with pytest.raises(js.EvidenceError, match=r"'Result', which the decision 'Test' would"):
        js.decide(model, [{}, {"Result": "open"}])
    with pytest.raises(js.ImpossibleEvidence, match="Result"):
        js.decide(model, {"Test": "no", "Result": "open"})
    with pytest.raises(js.EvidenceError, match="'Test' has uncertain evidence"):
        js.decide(model, {"Test": js.Likelihood([1, 2])})
    with pytest.raises(js.ModelError, match="The utility 'Cost' has the child 'Tax'"):
        model.with_node(js.Utility("Tax", ["Cost"], [1, 2]))
    with pytest.raises(js.ModelError, match="A constraint names the utility 'Cost'"):
        model.replace(constraints=[js.all_equal(["Cost", "Test"])])
    with pytest.raises(js.ModelError, match=r"'Cost' has shape \(3,\)"):
        model.with_node(js.Utility("Cost", ["Test"], [1, 2, 3]))
    with pytest.raises(js.ModelError, match="must be finite"):
        js.Utility("Cost", ["Test"], [1, -np.inf])
    with pytest.raises(js.ModelError, match="could overflow"):
        model.with_node(js.Utility("Cost", ["Test"], [1, 1e308]))
    with pytest.raises(js.ModelError, match="Expected an InfluenceDiagram"):
        js.decide(model.skeleton)
    with pytest.raises(js.ModelError, match=r"decide\(model\).network"):
        js.marginals(model)


def test_diagrams_without_decisions_or_utilities():
    chance = js.Node("X", YN, table=[0.25, 0.75])
    utilities = [js.Utility("U", ["X"], {"no": 4, "yes": 0}), js.Utility("Fee", [], -1)]
    assert js.decide(js.InfluenceDiagram([chance, *utilities])).expected_utility == 2
    idle = js.decide(js.InfluenceDiagram([chance, js.Decision("D", YN, ["X"])]))
    assert (idle.expected_utility, idle.policy["D"].choice) == (0, "yes")


def test_a_diagram_is_immutable_and_keeps_its_labels():
    model = pickle.loads(pickle.dumps(wildcatter()))
    with pytest.raises(ValueError, match="read-only"):
        model["Cost"].table[0] = 0
    turned = model.with_node(model["Reward"].replace(parents=["Oil", "Drill"]))
    labelled = model.with_node(js.Utility("Reward", ["Oil", "Drill"], model.table("Reward")))
    for same in turned, labelled:
        assert same["Reward"].table.tolist() == model["Reward"].table.T.tolist()


def alike_utilities():
    """Two utilities of one form, and a third that differs only in the order of its parents."""
    rng = np.random.default_rng(0)
    nodes = [js.Node("Sign", YN, table=[0.4, 0.6]), js.Decision("D", YN, ["Sign"])]
    for name, parent in ("X", "Sign"), ("Y", "X"), ("Z", "Y"):
        nodes.append(js.Node(name, YN, [parent], rng.dirichlet([1, 1], 2)))
    return js.InfluenceDiagram(
        nodes + [js.Utility(f"U{x}", [*x], rng.normal(size=(2, 2))) for x in ("DX", "YD", "DZ")]
    )


@pytest.mark.parametrize(
    ("make", "memory"), [(launch, "full"), (lambda: pigs(3), "limited"), (alike_utilities, "full")]
)
def test_derivatives_by_tables_and_utilities(make, memory):
    model = make()
    if "Launch" in model:
        model = model.with_node(js.Utility("Profit", ["Launch", "A"], [[9, -7], [0, 0]]))
    with jax.enable_x64():
        slopes = jit(jax.grad(lambda m: js.decide(m, memory=memory).expected_utility))(model)
    rng, (leaves, tree) = np.random.default_rng(0), jax.tree.flatten(model)
    steps = [rng.normal(size=leaf.shape) for leaf in leaves]
    steps = [step - step.mean(axis=-1, keepdims=True) for step in steps]
    ends = [
        Enumeration(tree.unflatten([x + h * s for x, s in zip(leaves, steps, strict=True)])).best(
            memory
        )
        for h in (1e-6, -1e-6)
    ]
    found = sum(np.vdot(a, b) for a, b in zip(jax.tree.leaves(slopes), steps, strict=True))
    assert found == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-5)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("decisions/decAsia.xml", 47.55222),
        ("decisions/Pinball.xdsl", 276.25),
        ("decisions/Umbrella.xdsl", 75.6),
        ("decisions/mildew3.net", 8.504582),
        ("formats/dne/rnetica_CostOfTesting.dne", 0.675),
        ("formats/net/unbbayes_car_buyer.net", 42.8),
        ("formats/xmlbif/agrum_OilWildcatter.xml", 22.5),
    ],
)
def test_public_diagrams_have_the_values_that_pyagrum_finds(data_dir, path, value):
    for memory in "full", "limited":
        strategy = js.decide(js.load(data_dir / path), memory=memory)
        assert strategy.exact
        assert strategy.expected_utility == pytest.approx(value)


def test_the_derivative_by_a_zero_that_hides_a_situation_is_nan():
    nodes = [
        js.Node("Sign", YN, table=[1, 0]),
        js.Decision("D", YN, ["Sign"]),
        js.Node("X", YN, ["Sign", "D"], [[[1, 0], [0.5, 0.5]], [[0.2, 0.8], [0.7, 0.3]]]),
        js.Utility("U", ["X"], [10, 2]),
    ]
    slopes = jit(jax.grad(lambda m: js.decide(m).expected_utility))(js.InfluenceDiagram(nodes))
    assert np.asarray(slopes["Sign"].table) == pytest.approx([0, math.nan], nan_ok=True)
    assert np.asarray(slopes["X"].table[0, 0]) == pytest.approx([0, -8])


def test_float32_keeps_small_gains_and_rare_situations():
    nodes = [
        js.Node("Sign", YN, table=[1, 1e-60]),
        js.Node("X", YN, ["Sign"], [[1, 0], [0, 1]]),
        js.Node("Y", YN, ["X"], [[1, 0], [0, 1]]),
        js.Decision("D", YN, ["Sign"]),
    ]

    def solve(table):
        utilities = [js.Utility("U", ["D", "X"], table), js.Utility("V", ["D", "Y"], table)]
        return js.decide(js.InfluenceDiagram(nodes + utilities)).policy["D"].codes

    assert jax.jit(solve)(np.array([[1e6, 0], [1e6 + 3, 1]])).tolist() == [1, 1]


def test_a_strategy_comes_out_of_jit():
    model, codes = wildcatter(), np.array([[0, 0], [0, 2], [0, -1], [1, 0], [-1, 0]])
    strategy = jit(lambda c: js.decide(model, js.Cases(["Test", "Result"], c)))(codes)
    expected = [77.5, -10, 22.5, math.nan, math.nan]
    assert np.asarray(strategy.expected_utility) == pytest.approx(expected, rel=1e-5, nan_ok=True)
    assert strategy.action.tolist() == ["yes", "no", "yes", None, None]


def test_what_takes_no_decisions_names_the_way_forward():
    model = wildcatter()
    for call in js.shield, lambda m: js.learn.distance(m, m):
        with pytest.raises(js.ModelError, match=r"Pass decide\(model\).network"):
            call(model)
    with pytest.raises(js.OptionError, match="nodes= is for a network"):
        js.side_effects(model, nodes="Oil")
    with pytest.raises(js.ModelError, match="Build an InfluenceDiagram"):
        js.Network(model.nodes)
    with pytest.raises(js.ModelError, match="'U' is a formula"):
        js.Utility("U", ["Oil"], js.formula(len))


def test_compiled_code_keeps_each_utility_s_own_details():
    same = jax.jit(lambda model: model)
    for comment in "in euros", "in dollars":
        utility = js.Utility("U", ["D"], [1.0, 2.0], details=js.Details(comment))
        model = js.InfluenceDiagram([js.Decision("D", YN), utility])
        assert same(model)["U"].details.comment == comment
