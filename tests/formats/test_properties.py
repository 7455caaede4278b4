"""Generated models come back from every format as they were."""

import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import jaxshield as js
from jaxshield.display import one_line
from jaxshield.model.details import details_of
from tests.formats.models import AWKWARD, NAMED, assert_same

SYNTAX = "aB_1 .-\"'\\/*%#&<>{}()[];,|=:@\n\r\t\x85\xa0é"
names = st.sampled_from(AWKWARD) | st.text(SYNTAX, min_size=1, max_size=4) | st.text(min_size=1)
texts = st.none() | names
finite = st.floats(allow_nan=False, allow_infinity=False)
ECHO = js.Details(state_comments={"a": "a"})
coordinates = st.floats(-1e6, 1e6)


@st.composite
def nodes(draw, name, earlier):
    size = draw(st.integers(1, 3))

    def distinct(elements, count=size):
        return draw(st.lists(elements, min_size=count, max_size=count, unique=True))

    states, values = distinct(names | st.integers() | st.booleans()), None
    if (kind := draw(st.sampled_from(["labels", "bands", "values"]))) == "values":
        values = distinct(finite)
    elif kind == "bands":
        edges = sorted(distinct(finite, size + 1))
        if size > 1 and draw(st.booleans()):
            edges[-1] = math.inf
        labels, closed = draw(st.sampled_from([None, states])), st.sampled_from(["left", "right"])
        states = js.Bands(edges, labels, draw(closed))
    parents = draw(st.permutations(earlier))[: draw(st.integers(0, 2))]
    shape = [len(parent.states) for parent in parents]
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    first = next(iter(states))
    return js.Node(
        name,
        states,
        [parent.name for parent in parents],
        rng.dirichlet(np.full(size, 0.02), shape),
        title=draw(texts),
        position=draw(st.none() | st.tuples(coordinates, coordinates)),
        values=values,
        experience=draw(st.none() | st.floats(0, 1e300)),
        details=js.Details(
            draw(texts),
            state_titles={first: title} if (title := draw(texts)) else (),
            state_comments={first: comment} if (comment := draw(texts)) else (),
        ),
    )


@st.composite
def networks(draw):
    made = []
    for name in draw(st.lists(names, min_size=1, max_size=3, unique=True)):
        made.append(draw(nodes(name, made)))
    findings = {node.name: node.states[-1] for node in made if draw(st.booleans())}
    details = js.Details(draw(texts), name=draw(texts), title=draw(texts))
    return js.Network(draw(st.permutations(made)), findings=findings, details=details)


def prose(net):
    """The text of the network and its nodes, but for titles that only repeat a name or label."""
    found = []
    for details in map(details_of, [net, *net.nodes]):
        title = None if details.title == details.name else details.title
        repeats = {x: ("", str(x), one_line(str(x)).strip()) for x, _ in details.state_titles}
        titles = {x: text for x, text in details.state_titles if text not in repeats[x]}
        comments = {x: text for x, text in details.state_comments if text}
        found.append((details.name, title, details.comment, titles, comments))
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("generated")


@example(net=js.Network([js.Node("A", ["a"], table=[1], details=ECHO)]))
@given(net=networks())
def test_any_network_survives_every_format(net, folder):
    for suffix in NAMED:
        loaded = net
        for _ in range(2):  # The second time, the network has what it kept from the file.
            js.save(loaded, folder / f"model.{suffix}")
            loaded = js.load(folder / f"model.{suffix}")
            assert_same(loaded, net)
            assert prose(loaded) == prose(net), suffix
