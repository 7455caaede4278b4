"""The reference lists what a user reads on each model and result, and nothing internal."""

import inspect
import re

import pytest

import jaxshield as js
from tests.test_docstrings import PUBLIC, REFERENCE

CLASSES = {name: kind for name, kind in PUBLIC.items() if inspect.isclass(kind)}
INTERNAL_FIELDS = {"Network": {"structure"}, "DynamicNetwork": {"steps"}}


def listed(kind):
    """The attributes and members in the entries of a class and of its bases."""
    found = set()
    for name, base in CLASSES.items():
        if issubclass(kind, base):
            entry = REFERENCE["entry"](name, base)
            found.update(REFERENCE["listed_attributes"](entry))
            found.update(re.findall(r"^(?:- )?`\.(\w+)", entry, re.M))
    return found


@pytest.mark.parametrize("name", CLASSES)
def test_each_member_is_listed_or_marked_as_internal(name):
    kind = CLASSES[name]
    members = REFERENCE["members"](kind)
    internal = {n for n, x in members.items() if (x.__doc__ or "").startswith("For internal use")}
    assert set(members) - listed(kind) == internal
    assert "memo" not in listed(kind)


def test_each_field_of_a_real_model_or_result_is_listed():
    yn = ["yes", "no"]
    a, b = js.Node("A", yn, table=[0.3, 0.7]), js.Node("B", yn, ["A"], [[0.9, 0.1], [0.2, 0.8]])
    net, case = js.Network([a, b]), {"B": "yes"}
    ruled = net.replace(constraints=[js.Constraint(["B"], [1, 0.5])])
    dynamic = js.DynamicNetwork([a.replace(parents=[js.previous("A")], table=b.table), b], [a])
    choice, gain = js.Decision("D", yn), js.Utility("U", ["D", "A"], [[1, 0], [0, 1]])
    diagram, steps = js.InfluenceDiagram([a, choice, gain]), {"B": yn}
    cases = js.Cases(["A", "B"], [[0, 0], [1, 1], [0, 1]], net.variables)
    fit, strategy, shielded = js.fit(net, cases), js.decide(diagram), js.shield(ruled)
    filtered = js.marginals(dynamic, steps, filtered=True)
    things = [
        *(a, choice, gain, net, *ruled.constraints, dynamic, diagram, cases, js.Bands([0, 1])),
        *(js.encode(dynamic, steps), js.Likelihood([1, 2]), js.MarkovNetwork({"A": yn}, [])),
        *(js.marginals(net), js.marginals(net, method="cutset"), js.joint(net, ["A"])),
        *(js.most_probable(net), js.plan(net), js.impact(net, "A", case), js.side_effects(ruled)),
        *(fit, js.update(fit.network, cases), js.uncertainty(fit.network, draws=2)),
        *(js.evaluate(net, cases, "A"), js.learn.dependence(cases), shielded, *shielded.groups),
        *(strategy, strategy.policy["D"], strategy.options["D"], filtered, filtered.state),
        js.most_probable(dynamic, steps),
    ]
    missing = {}
    for thing in things:
        kind = type(thing)
        fields = set(dir(thing)) - set(dir(kind)) - INTERNAL_FIELDS.get(kind.__name__, set())
        if names := {name for name in fields if name[0] != "_"} - listed(kind):
            missing[kind.__name__] = names
    assert missing == {}
