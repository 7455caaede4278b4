"""What a network does not compute with comes back whole, or is named."""

import dataclasses
import pickle
import re
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest

import jaxshield as js
from jaxshield.cli import main
from tests.formats.models import AWKWARD, NAMED, assert_same, garden
from tests.formats.test_public_files import manifest

DNE = r"""// ~->[DNET-1]->~
// Licence: ask the harbour master.
bnet Harbour {
autoupdate = TRUE; title = "The harbour"; comment = "Two lines,\n\
    and a \"quote\"";
user U1 { Owner = "Ada"; };
visual V2 { nodefont = font {shape= "Arial"; size= 9;}; NodeSet Seen {Color = 0xc0;}; };
node Wind { kind = NATURE; discrete = FALSE; states = (calm, gale); levels = (0, 8, 12);
    statetitles = ("Calm", "A gale"); statecomments = (, "Stay in"); units = "Bft";
    probs = (0.75, 0.25); numcases = 40; comment = "At the pier"; evidence = gale; value = 9.5;
    belief = (0, 1); visual V2 { center = (100, 50); height = 1; }; };
node Tide { states = (low, high); user U1 { Gauge = "North"; };
    visual V2 { center = (300, 50); }; };
node Sails { chance = DETERMIN; states = (yes, no); inputs = (, water); parents = (Wind, Tide);
    functable = ((no, yes), (no, no));
    equation = "Sails (Wind, water) =\nWind < Most && water == high ? yes : no";
    visual V2 { center = (200, 200); link 2 { path = ((300, 70), (210, 180)); }; }; };
node Most { kind = CONSTANT; discrete = FALSE; value = 8; comment = "By law"; };
NodeSet Seen { Nodes = (Wind, Tide, Most); };
ElimOrder = (Wind, Tide, Sails);
};"""

NET = r"""class Harbour { inputs = (Wind); HR_Desc = "The \"old\" port"; HR_Grid_X = "10";
node Wind { label = "Wind"; states = ("calm" "gale"); HR_State_1 = "Stay in"; Owner = "Ada";
    HR_Desc = "At the pier"; HR_LinkMode = "[Sails:0]"; }
node Sails { states = ("false" "true"); subtype = boolean; }
potential (Wind) { data = (3 1); }
potential (Sails | Wind) { model_nodes = (); model_data = (Wind == "calm" % Not "Wind".
    ); data = ((0 1)(1 0)); experience = (5 6); fading = (0.9 1); } }"""

XDSL = """<?xml version="1.0"?><!-- Ask the harbour master. -->
<smile version="1.0" id="Harbour" numsamples="50"><properties><property id="Owner">Ada &amp; Ben
</property></properties><nodes>
<cpt id="Wind" diagtype="target"><state id="calm" /><state id="gale" label="A gale" fault="true" />
  <probabilities>.75 .25</probabilities><property id="Unit">Bft</property></cpt>
<deterministic id="Sails"><state id="yes" /><state id="no" /><parents>Wind</parents>
  <resultingstates>yes no</resultingstates></deterministic></nodes>
<cases><case name="Monday"><evidence node="Wind" state="gale" /></case></cases>
<extensions><genie version="1.0" app="GeNIe" name="The harbour"><comment>Two
lines</comment><submodel id="Weather"><name>Weather</name><node id="Wind"><name>Wind</name>
  <interior color="ff0000" /><position>10 10 75 41</position><comment>At the pier</comment>
  <state id="gale"><fix>Wait</fix><comment>Stay in</comment></state></node></submodel>
<node id="Sails"><name>It sails</name><position>100 100 180 140</position>
  <defcomment row="0" col="1">By law</defcomment></node>
<textbox><caption>Draft</caption></textbox><arccomment parent="Wind" child="Sails">Why</arccomment>
</genie></extensions></smile>"""

BIF = """/* Ask the harbour master. */ network "Old harbour" { property author Ada; }
variable Wind { type discrete [2] {calm, gale}; property "unit = Bft; at the pier"; }
probability (Wind) { table .75, .25; property source = survey; }"""

TEXTS = {"dne": DNE, "net": NET, "xdsl": XDSL, "bif": BIF}
EXPECTED = {
    "dne": [
        *["// Licence: ask the harbour master.", "bnet Harbour {", 'title = "The harbour";'],
        *[r'comment = "Two lines,\nand a \"quote\"";', 'Owner = "Ada";', 'Gauge = "North";'],
        *['nodefont = font { shape = "Arial"; size = 9; };', 'statetitles = ("Calm", "A gale");'],
        *['statecomments = ("", "Stay in"); levels = (0, 8, 12); units = "Bft";', "value = 9.5;"],
        *["visual V2 { center = (100, 50); height = 1; };", "chance = DETERMIN;", "numcases = 40;"],
        "inputs = (, water); parents = (Wind, Tide); functable = ((no, yes), (no, no));",
        r'equation = "Sails (Wind, water) =\nWind < Most && water == high ? yes : no";',
        'node Most { kind = CONSTANT; discrete = FALSE; value = 8; comment = "By law"; };',
        *["link 2 { path", "Nodes = (Wind, Tide, Most);", "ElimOrder = (Wind, Tide, Sails);"],
        "states = (low, high); parents = (); user",
    ],
    "net": [
        *["class Harbour {", "inputs = (Wind);", r'HR_Desc = "The \"old\" port";', "HR_Grid_X ="],
        *['label = "Wind";', 'HR_State_1 = "Stay in";', 'Owner = "Ada";', '"[Sails:0]"'],
        *["subtype = boolean;", 'model_data = (Wind == "calm" );', "fading = (0.9 1);"],
    ],
    "xdsl": [
        *["<!-- Ask the", 'id="Harbour" numsamples="50"', "Ada &amp; Ben", 'diagtype="target"'],
        *['label="A gale" fault="true"', '</probabilities> <property id="Unit">Bft'],
        *["<resultingstates>yes no<", '<evidence node="Wind" state="gale" />', "Two lines"],
        *['name="The harbour"', '<name>Weather</name> <node id="Wind">', "10 10 75 41", "ff0000"],
        *["<fix>Wait</fix> <comment>Stay in<", "By law", "<caption>Draft<", ">Why</arccomment>"],
    ],
    "bif": [
        *["/* Ask the harbour master. */", 'network "Old harbour" { property author Ada; }'],
        *['property "unit = Bft; at the pier";', "0.25; property source = survey; }"],
    ],
}


@pytest.fixture
def saved(written, caplog):
    """The text of a saved file on one line. The log holds the notices of that saving alone."""

    def save(suffix, net):
        caplog.clear()
        return " ".join(written(suffix, net).split())

    return save


@pytest.mark.parametrize("suffix", TEXTS)
def test_a_file_comes_back_whole(suffix, parse, written, saved, caplog):
    net = parse(suffix, TEXTS[suffix])
    text = saved(suffix, net)
    assert [words for words in EXPECTED[suffix] if words not in text] == []
    assert "{'" not in text and not caplog.text
    assert saved(suffix, parse(suffix, written(suffix, net))) == text
    assert saved(suffix, parse("json", written("json", net))) == text
    assert saved(suffix, pickle.loads(pickle.dumps(net))) == text


def test_parts_follow_new_names(parse, saved, caplog):
    names = {"Wind": "Breeze (Bft)", "Sails": "Wind"}
    text = saved("dne", parse("dne", DNE).rename(names | {"Tide": "Most"}))
    assert r'"Wind (Breeze_Bft, water) =\nBreeze_Bft < Most && water' in text
    assert "Nodes = (Breeze_Bft, nMost, Most);" in text and "out of date" not in caplog.text
    text = saved("net", parse("net", NET).rename(names))
    assert '(Breeze_Bft == "calm" )' in text and "inputs = (Breeze_Bft)" in text
    assert '"[Wind:0]"' in text
    text = saved("xdsl", parse("xdsl", XDSL).rename(names))
    assert '<name>Weather</name> <node id="Breeze_Bft">' in text
    assert 'node="Breeze_Bft"' in text and 'parent="Breeze_Bft" child="Wind"' in text


def test_an_equation_is_dropped_if_a_new_name_would_change_its_meaning(parse, saved, caplog):
    assert "equation" not in saved("dne", parse("dne", DNE).rename({"Wind": "high"}))
    assert "equations of 'Sails'" in caplog.text


@pytest.mark.parametrize(("suffix", "gone"), [("dne", "equation"), ("net", "model_")])
@pytest.mark.parametrize("edit", ["row", "arc", "states", "bands"])
def test_an_equation_goes_with_its_table(suffix, gone, edit, parse, written, saved, caplog):
    net = parse(suffix, TEXTS[suffix]).replace(findings={})
    wind, sails = net["Wind"], net["Sails"]
    edited = {
        "row": lambda: net.with_node(sails.replace(table=sails.table[..., ::-1])),
        "arc": lambda: net.without_arc("Wind", "Sails"),
        "states": lambda: net.with_node(wind.replace(states=["still", "gale"])),
        "bands": lambda: net.with_node(wind.replace(states=js.Bands([0, 5, 12], wind.states))),
    }[edit]()
    text = saved(suffix, edited)
    assert gone not in text and "DETERMIN" not in text and "Stay in" in text
    assert "out of date: equations of 'Sails'" in caplog.text
    loaded = parse(suffix, written(suffix, edited))
    np.testing.assert_array_equal(loaded.tables[-1], edited.tables[-1])


def test_an_equation_outlives_a_fit_of_other_tables(parse, saved, caplog):
    net = parse("dne", DNE).replace(findings={})
    cases = [{"Wind": "calm", "Tide": "low", "Sails": "no"}] * 3
    text = saved("dne", js.fit(net, cases, frozen=["Sails"]).network)
    assert "equation =" in text and "functable" in text and "By law" in text and not caplog.text
    assert "states = (low, high); parents = (); probs" in text and "value = 9.5" not in text


def test_parts_follow_parents_and_states(parse, saved, caplog):
    net = parse("dne", DNE)
    text = saved("dne", net.without_arc("Wind", "Sails").without_node("Wind"))
    assert "inputs = (water);" in text and "link 1 { path" in text and "(Tide, Most)" in text
    assert "path" not in saved("dne", net.with_node(net["Tide"].replace(position=(0, 0))))
    turned = net.with_node(net["Wind"].replace(states=["gale", "calm"]))
    assert 'statetitles = ("A gale", "Calm"); statecomments = ("Stay in", "")' in saved(
        "dne", turned
    )
    added = net.with_node(net["Tide"].replace(name="Copy"))
    assert "Nodes = (Wind, Tide, Most)" in (text := saved("dne", added)) and "Elim" not in text

    net = parse("xdsl", XDSL)
    text = saved("xdsl", net.with_node(net["Wind"].replace(states=["storm", "calm"][::-1])))
    assert '<state id="storm" label="A gale" fault="true" />' in text and "<evidence" not in text
    text = saved("xdsl", net.without_arc("Wind", "Sails"))
    assert "arccomment" not in text and '<cpt id="Sails">' in text
    assert "comments on arcs; comments on tables of 'Sails'" in caplog.text


def test_titles_that_stood_for_labels_go_with_them(parse, written):
    net = js.Network([js.Node("A", js.Bands([0, 5, np.inf]), table=[0.5, 0.5])])
    net = parse("dne", written("dne", net))
    text = written("dne", net.with_node(net["A"].replace(states=js.Bands([0, 7, np.inf]))))
    assert 'statetitles = ("0 to 7", ">= 7");' in text


def test_convert_names_what_is_left_out(tmp_path, capsys):
    (source := tmp_path / "harbour.dne").write_text(DNE)
    assert main(["convert", str(source), str(tmp_path / "harbour.xdsl")]) == 0
    assert "equations of 'Sails'" in capsys.readouterr().err


def test_a_shield_keeps_the_details(parse, saved):
    net = parse("dne", DNE).replace(findings={})
    net = net.with_node(js.Node("Late", ["yes", "no"], ["Tide"], [[0.5, 0.5], [0.2, 0.8]]))
    ruled = net.replace(constraints=[js.at_least_one(["Sails", "Late"], "yes")])
    text = saved("dne", js.shield(ruled).network)
    assert "equation =" in text and "node Most" in text and "bnet Harbour" in text


@pytest.mark.parametrize("source", ["dne", "net", "xdsl"])
@pytest.mark.parametrize("target", NAMED)
def test_common_text_crosses_between_formats(source, target, parse, written):
    net = parse(source, TEXTS[source])
    loaded = parse(target, written(target, net))
    assert_same(loaded, net)
    assert loaded["Wind"].details.comment == "At the pier"
    assert dict(loaded["Wind"].details.state_comments)["gale"] == "Stay in"
    assert dict(loaded["Wind"].details.state_titles).get("gale", "A gale") == "A gale"
    assert dataclasses.astuple(loaded.details)[:3] == dataclasses.astuple(net.details)[:3]


def test_what_another_format_cannot_hold_is_named(parse, saved, caplog):
    text = saved("net", parse("dne", DNE))
    assert 'HR_Desc = "At the pier";' in text and "experience = 40;" in text
    lost, noted = (record.getMessage() for record in caplog.records[:2])
    for words in "equations of 'Sails'", "constants", "node sets", "units of 'Wind'", "visual":
        assert words in lost
    assert "state titles of 'Wind'" in noted and "the network's title" in noted
    saved("dne", parse("xdsl", XDSL))
    assert all(words in caplog.text for words in ["saved cases", "submodels", "text boxes"])


@pytest.mark.parametrize("suffix", NAMED)
def test_any_text_stays_text(suffix, parse, written):
    text = "\r\n".join([*AWKWARD, '"; }; node X {', "--></comment>", "\\"])
    about = js.Details(text, state_titles={"<5": text}, state_comments={7: text})
    node = js.Node("A", ["<5", 7], table=[0.5, 0.5], details=about)
    net = js.Network([node], details=js.Details(text, name=text, title=text))
    for _ in range(2):
        net = parse(suffix, written(suffix, net))
        found = net["A"].details
        assert net.names == ("A",) and dataclasses.astuple(net.details)[:3] == (text,) * 3
        assert found.comment == dict(found.state_titles)["<5"] == dict(found.state_comments)[7]
        assert found.comment == text


def test_wrong_details_are_refused(parse, written):
    with pytest.raises(js.ModelError, match="text"):
        js.Details(5)
    with pytest.raises(js.ModelError, match="label: text"):
        js.Details(state_titles=["Low", "High"])
    with pytest.raises(js.ModelError, match=r"Details\(comment"):
        written("dne", garden(details="A garden"))
    with pytest.raises(js.FormatError, match="remarks"):
        parse("json", written("json", parse("bif", BIF)).replace('"source": {', '"remarks": {'))


STRING = r'"(?:[^"\\]|\\.)*"'
FIELD = re.compile(rf"(\w+)\s*=\s*((?:{STRING}|[^;{{}}\"])*);", re.DOTALL)
COUNTED = re.compile(
    "comment|hr_desc|levels|state_values|numcases|experience|equation|model_data|statetitles|title"
    r"|hr_state_\d+|nodes|center|position|inputs|functable|whenchanged"
)


def census(path):
    """Each comment, level, count, equation and so on in a file, found without the readers."""
    data = path.read_bytes()
    if path.suffix in (".xdsl", ".xml", ".bifxml"):
        tags = "comment", "name", "position", "barchart", "interior", "PROPERTY", "resultingstates"
        found = [x for x in ElementTree.fromstring(data).iter() if x.tag in tags]
        texts = [(x.tag, re.sub(r"\s|\.0\b", "", x.text or ""), *x.items()) for x in found]
        return Counter(text for text in texts if any(text[1:]) and "description" not in text[1])
    text = data.decode(errors="replace")
    text = re.sub(r"\r\n?", "\n", text if "\ufffd" not in text else data.decode("cp1252"))
    text = re.sub(rf"({STRING})|(//|%)[^\n]*", lambda match: match[1] or "", text, flags=re.DOTALL)
    if path.suffix == ".bif":
        return Counter(
            ("property", re.sub(r'[\s"]', "", x)) for x in re.findall("property(.*);", text)
        )
    found = Counter()
    for key, value in FIELD.findall(text):
        if COUNTED.fullmatch(key := key.lower()) and value != '""':
            words = re.findall(rf"{STRING}|[^\s(),]+", value, re.DOTALL)
            words = [re.sub(r"\\\n\s*|\\\|", "", word) for word in words]
            words = [float(w) if re.fullmatch(r"[-\d.][\d.e-]*", w) else w for w in words]
            same = key == "numcases" and len(set(words)) == 1  # One count stands for all rows.
            found[key, *(words[:1] if same else words)] += 1
    return found


def test_no_public_file_loses_anything(data_dir, tmp_path, caplog):
    seen = Counter()
    for name in manifest(data_dir, "load"):
        path = data_dir / "formats" / name
        net, before = js.load(path), census(path)
        js.save(net, tmp_path / "between.json")
        caplog.clear()
        for model in net, js.load(tmp_path / "between.json"):
            js.save(model, copy := tmp_path / f"copy{path.suffix}")
            assert not before - census(copy), name
        assert "leaves out" not in caplog.text and "in a note" not in caplog.text, name
        assert_same(js.load(copy), net)
        seen.update(key for key, *_ in before.elements())
    least = {"comment": 15, "hr_desc": 5, "levels": 25, "numcases": 60, "experience": 19}
    assert seen >= Counter(least, equation=1, state_values=1), seen


@pytest.mark.parametrize("suffix", ["bif", "xmlbif", "net", "xdsl", "dne"])
@pytest.mark.parametrize(
    ("name", "title"),
    [("Farm", "Farm"), ("Network", "Network"), ("unknown", None), (None, "Network")],
)
def test_a_name_or_title_that_looks_like_a_default_comes_back(suffix, name, title, parse, written):
    net = garden().replace(details=js.Details(name=name, title=title))
    for _ in range(2):
        net = parse(suffix, written(suffix, net))
        assert (net.details.name, net.details.title) == (name, title)


def test_a_title_set_in_another_tool_wins_over_one_that_was_the_name(parse, written):
    text = written("xdsl", garden().replace(details=js.Details(name="Farm", title="Farm")))
    assert parse("xdsl", text.replace('name="Farm"', 'name="Estate"')).details.title == "Estate"
    assert parse("xdsl", text.replace('"Farm"', '"Estate"')).details.title is None
