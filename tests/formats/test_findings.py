"""Findings that another tool left entered hold, show, and need a choice before they bias data."""

import copy
import pickle

import jax
import pytest

import jaxshield as js
from tests.formats.models import SUFFIXES, garden

ENTERED = """bnet Shop {
node Sale { states = (on, off); probs = (.1, .9); };
node Queue { states = (long, short); parents = (Sale); probs = (.8, .2, .3, .7); evidence = long; };
node Tired { states = (yes, no); parents = (Sale); probs = (.5, .5, .2, .8); };
};"""
ROWS = [{"Sale": "on"}] * 2 + [{"Sale": "off"}] * 3
RULE = js.at_least_one({"Tired": "yes", "Queue": "long"})


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "shop.dne").write_text(ENTERED)
    return path


def test_they_hold_unless_dropped_and_are_announced_until_chosen(path, caplog):
    assert js.marginals(js.load(path, findings="drop"))["Sale", "on"] == pytest.approx(0.1)
    assert js.marginals(js.load(path, findings="keep"))["Sale", "on"] == pytest.approx(8 / 35)
    assert not caplog.text
    assert js.marginals(js.load(path))["Sale", "on"] == pytest.approx(8 / 35)
    assert "Queue=long" in caplog.text
    with pytest.raises(js.OptionError, match="'keep', 'drop'"):
        js.load(path, findings=False)


def test_a_fit_follows_the_choice(path):
    def fitted(findings):
        net = js.load(path, findings=findings)
        return js.fit(net, ROWS, frozen=["Queue", "Tired"]).network["Sale"].table[0]

    assert fitted("drop") == pytest.approx(0.4)
    assert fitted("keep") == pytest.approx((0.4 / 0.8) / (0.4 / 0.8 + 0.6 / 0.3), abs=1e-4)


@pytest.mark.parametrize(
    "call",
    [
        lambda net: js.fit(net, ROWS),
        lambda net: js.calibrate(net, {"Sale": [0.5, 0.5]}),
        js.to_logits,
        lambda net: js.marginals(net, [{"queue": "long"}, {"queue": None}]),
        lambda net: js.marginals(net, [{"Queue": "long"}], method="sampling"),
        lambda net: js.marginals(net, {"Queue": js.Likelihood([[1, 2], [2, 1]])}),
        lambda net: js.log_evidence(net, js.encode(net, [{"Queue": "long"}])),
        lambda net: js.most_probable(net, [{"Queue": "long"}]),
        lambda net: js.sample(net, 1, [{"Queue": "long"}]),
    ],
)
def test_what_they_would_bias_is_refused_until_chosen(call, path):
    with pytest.raises(js.JaxShieldError, match=r'Queue=long.*findings="drop".*findings="keep"'):
        call(js.load(path))
    call(js.load(path, findings="keep"))
    call(js.load(path, findings="drop"))


def test_other_columns_and_single_cases_need_no_choice(path):
    net = js.load(path)
    assert js.marginals(net, ROWS)["Tired", "yes"][0] == pytest.approx(0.5)
    assert js.marginals(net, [{"Queue": "short"}], ignore=["Queue"])["Queue", "long"] == 1
    assert js.marginals(net, {"Queue": "long"})["Sale", "on"] == pytest.approx(8 / 35)


def test_they_show_in_printed_answers_and_errors(path):
    net = js.load(path, findings="keep")
    ruled = net.replace(constraints=[RULE])
    answers = [
        *[js.marginals(net, nodes="Sale", method=m) for m in ("exact", "loopy", "sampling")],
        js.marginals(net, ROWS, nodes="Sale"),
        jax.jit(lambda net: js.joint(net, ["Sale"]))(net),
        js.most_probable(net, nodes="Sale"),
        js.side_effects(ruled, nodes="Sale"),
        js.shield(ruled),
        js.fit(net, ROWS),
        js.calibrate(net, {"Sale": [0.5, 0.5]}),
    ]
    for answer in answers:
        texts = [str(answer), repr(answer), getattr(answer, "_repr_html_", answer.__repr__)()]
        assert all("Queue=long" in text for text in texts), answer
    never = net.replace(nodes=[n.replace(table=0 * n.table + [0, 1]) for n in net.nodes])
    for call in [
        lambda: js.marginals(net, {"Queue": "short"}),
        lambda: js.fit(net, [{"Queue": "short"}]),
        lambda: js.marginals(never),
        lambda: js.marginals(never, method="loopy"),
    ]:
        with pytest.raises(js.ImpossibleEvidence, match="has the findings Queue=long"):
            call()


def test_no_copy_or_edit_makes_the_choice(path):
    net = js.load(path)
    for made in [
        copy.deepcopy(net),
        pickle.loads(pickle.dumps(net)),
        jax.tree.map(lambda table: table, net),
        js.do(net, {"Tired": "no"}),
        js.as_constraint(net, "Tired", "yes"),
        js.shield(net.replace(constraints=[RULE])).network,
        js.condition(net.replace(constraints=[RULE])),
        js.as_constraint(net, "Tired", "yes"),
    ]:
        assert made.unconfirmed == {"Queue"}
    assert not js.as_constraint(net, "Queue", "long").unconfirmed
    assert not net.replace(findings={}).unconfirmed


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_saved_file_remembers_whether_the_choice_was_made(suffix, path, parse, written):
    assert len(parse(suffix, written(suffix, js.load(path))).unconfirmed) == 1
    chosen = parse(suffix, written(suffix, js.load(path, findings="keep")))
    assert len(chosen.findings) == 1 and not chosen.unconfirmed


def test_findings_changed_in_netica_are_no_longer_ours(parse, written):
    text = written("dne", garden(findings={"Crop": "yes"}))
    assert parse("dne", text.replace("evidence = yes", "evidence = no")).unconfirmed == {"Crop"}
    assert not parse("dne", text.replace("evidence = yes;", "")).findings
    added = parse("dne", text.replace("node Sky {", "node Sky { evidence = dim;"))
    assert added.unconfirmed == {"Sky"}


def test_dropping_leaves_a_shield_whole(path):
    js.save(js.shield(js.load(path).replace(constraints=[RULE])).network, path)
    net = js.load(path, findings="drop")
    assert set(net.findings) == net.helpers and net.shielded.certified
    assert js.marginals(net)["Sale", "on"] == pytest.approx(0.1)
