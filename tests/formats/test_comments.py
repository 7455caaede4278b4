"""Comments in a file's syntax stay with their node."""

import pytest

import jaxshield as js

TEXTS = {
    "dne": """// head
bnet N { // of the network
visual V1 { };
// about A
node A { states = (yes, no); probs = (.5, .5); }; // after A
node B { states = (up, down); parents = (A); /* in
  B */ probs =
    // up    down     // A
    ((.1, .9),        // yes
     (.2, .8));       // guessed for B
};
}; /* tail""",
    "net": """% head
net { % of the network
}
% about A
node A { states = ("yes" "no"); } % after A
node B { % in B
  states = ("up" "down"); }
potential (A) { data = (.5 .5); }
potential (B | A) { data = ((.1 .9) % A=yes
  (.2 .8)); % guessed for B
}
% tail""",
    "bif": """// head
network N { // of the network
}
// about A
variable A { type discrete [2] {yes, no}; } // after A
variable B { /* in B */ type discrete [2] {up, down}; }
probability (A) { table .5, .5; }
probability (B | A) { (yes) .1, .9; (no) .2, .8; // guessed for B
} /* by B */
/* tail""",
    "xmlbif": """<!-- head --><BIF><NETWORK><!-- of the network --><NAME>N</NAME><!-- about A -->
<VARIABLE><NAME>A</NAME><OUTCOME>yes</OUTCOME><OUTCOME>no</OUTCOME><!-- after A --></VARIABLE>
<VARIABLE><!-- in B --><NAME>B</NAME><OUTCOME>up</OUTCOME><OUTCOME>down</OUTCOME></VARIABLE>
<DEFINITION><FOR>A</FOR><TABLE>.5 .5</TABLE></DEFINITION><DEFINITION><FOR>B</FOR><GIVEN>A</GIVEN>
<TABLE>.1 .9<!-- guessed for B -->.2<!-- and B --> .8</TABLE></DEFINITION>
</NETWORK></BIF><!-- tail -->""",
    "xdsl": """<!-- head --><smile><!-- of the network --><nodes><!-- about A -->
<cpt id="A"><state id="yes"/><state id="no"/><probabilities>.5 .5</probabilities><!-- after A -->
</cpt><cpt id="B"><state id="up"/><state id="down"/><parents>A</parents>
<probabilities>.1 .9<!-- guessed for B -->.2 .8</probabilities></cpt></nodes>
<extensions><genie><node id="B"><!-- in B --></node></genie></extensions></smile><!-- tail -->""",
}
OF_B = ["in B", "guessed for B"]
OTHERS = ["head", "of the network", "about A", "after A", "tail"]


def present(text):
    return [words for words in OF_B + OTHERS if words in " ".join(text.split())]


@pytest.mark.parametrize("suffix", TEXTS)
def test_comments_stay_with_their_node(suffix, parse, written, caplog):
    net = parse(suffix, TEXTS[suffix])
    assert net["B"].table.tolist() == [[0.1, 0.9], [0.2, 0.8]]
    text = written(suffix, net)
    assert present(text) == OF_B + OTHERS
    again = parse(suffix, text)
    assert written(suffix, again) == written(suffix, parse("json", written("json", net))) == text
    assert present(written(suffix, again.without_node("B"))) == OTHERS
    assert not caplog.text
    written("net" if suffix == "dne" else "dne", net)
    assert "comments in the file's syntax of the network, 'A', 'B'" in caplog.text


@pytest.mark.parametrize(("suffix", "mark"), [("dne", "//"), ("net", "%")])
def test_row_labels_follow_edits(suffix, mark, parse, written):
    net = parse(suffix, TEXTS[suffix]).with_node(js.Node("A", ["wet", "dry"], table=[0.5, 0.5]))
    text = written(suffix, net)
    assert f"(0.2{',' * (suffix == 'dne')} 0.8))\t{mark} dry\n" in text and "yes" not in text
    assert f"{mark} up  down  {mark}  A\n" in text


@pytest.mark.parametrize(
    ("suffix", "old", "new", "comment"),
    [
        ("dne", "// guessed for B", "// no?", "// no?"),
        ("dne", "for B\n};", 'for B\ntitle = "T"; // down\n};', "// down\n"),
        ("net", "% A=yes", "% A=yes!", "% A=yes!"),
        ("net", "for B\n}", "for B\n% yes\n}", "% yes\n    data"),
    ],
)
def test_a_remark_made_of_labels_is_no_row_label(suffix, old, new, comment, parse, written):
    assert comment in written(suffix, parse(suffix, TEXTS[suffix].replace(old, new)))


@pytest.mark.parametrize("kind", ["BAYES", "MARKOV"])
def test_comments_in_uai_files_get_a_notice(kind, parse, caplog):
    parse("uai", f"{kind} 1 2 1\n1 0 # Rain\n#\n2 .5 .5\nc from the survey\n")
    assert "has 2, starting with '# Rain'" in caplog.text


def test_the_note_of_a_uai_file_is_no_comment(parse, written, caplog):
    net = js.Network([js.Node("0", [0, 1], table=[0.5, 0.5])], helpers=["0"])
    assert parse("uai", written("uai", net)).helpers == {"0"} and not caplog.text
