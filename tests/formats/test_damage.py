"""Cut, mutated and hostile files give a model or a FormatError with a line."""

import gzip
import random
import re

import numpy as np
import pytest

import jaxshield as js
from jaxshield.formats import files
from tests.formats.models import SUFFIXES, garden, random_network
from tests.formats.test_readers import BIF, DNE, NET, XDSL

SAMPLES = {
    "bif": BIF % "(dry, dim) .9 .1; default .5 .5;",
    "net": NET % "data = ((1 1 2) (0 5 0));",
    "xdsl": XDSL % ("", ""),
    "dne": DNE % "probs = ((.1, .2), (.5, .5)); value = 3;",
}
PIECES = [
    *'(){}[];,|="<>/\\%#*@&\0\n',
    *["", "0", "-1", "1e999", "1e308", "nan", "9" * 30, "null", "[]", "{}", "true", '""', "é", "²"],
]


def mutate(text, rng):
    """The text cut short, or with a few words removed, repeated, swapped or replaced."""
    if rng.random() < 0.15:
        return text[: rng.randrange(len(text))]
    words = re.findall(r'"\w*"|[\w.]+|\s+|.', text)
    for _ in range(rng.choice([1, 1, 2, 4])):
        i, j = rng.randrange(len(words)), rng.randrange(len(words))
        span = slice(i, i + rng.choice([1, 1, 1, 8]))
        words[span] = rng.choice([[rng.choice(PIECES)], [words[j]], words[span] * 2, [""]])
    return "".join(words)


def load_or_refuse(parse, suffix, content):
    try:
        model = parse(suffix, content)
    except js.FormatError as error:
        assert re.search(r"model\.\w+, line \d+: ", str(error))
        str(error).encode()
        return False
    for node in getattr(model, "nodes", ()):
        if isinstance(node.table, np.ndarray):
            assert node.table.min() >= 0
            assert abs(node.table.sum(axis=-1) - 1).max() < 1e-12
    return True


def samples(suffix, written):
    """Texts that between them use all the syntax of a format."""
    models = [garden(findings={"Sky": "dim"}), random_network(5, size=3)]
    if suffix in ("uai", "json"):
        models.append(js.MarkovNetwork({"0": [0, 1]}, [(["0"], [1, 2])]))
    if suffix == "json":
        rules = [js.at_most_one({"Sky": "dim"}), js.Constraint(["Soil"], [1, 2])]
        noisy = js.Node("N", [0, 1], ["Crop"], js.noisy_or([0.5]))
        models.append(js.Network([*garden().nodes, noisy], rules))
    return [written(suffix, model) for model in models] + [SAMPLES.get(suffix)] * (
        suffix in SAMPLES
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_mutated_files(suffix, parse, written):
    rng, texts = random.Random(suffix), samples(suffix, written)
    loaded = [load_or_refuse(parse, suffix, mutate(rng.choice(texts), rng)) for _ in range(800)]
    assert 0 < sum(loaded) < len(loaded)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_files_cut_at_any_point_never_load_in_part(suffix, parse, written):
    text = written(suffix, garden()).rstrip("\n;")
    assert not any(load_or_refuse(parse, suffix, text[:end]) for end in range(len(text)))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_noise_is_refused(suffix, parse):
    rng = random.Random(1)
    assert not any(load_or_refuse(parse, suffix, rng.randbytes(n)) for n in range(0, 300, 7))


WIDE = [f"P{i}" for i in range(40)]
ENTITIES = "".join(f'<!ENTITY e{i} "{f"&e{i - 1};" * 10}">' for i in range(1, 12))
BOMBS = [
    ("uai", "MARKOV 1 999999999999 0", "states"),
    ("uai", "MARKOV 999999999999 2 2", "ends before"),
    ("uai", "MARKOV 2 99999 99999 1 2 0 1 9999800001 1", "numbers"),
    ("uai", "MARKOV " + "9" * 9999, "digits"),
    ("uai", f"MARKOV 70 {'1 ' * 70} 1 70 {' '.join(map(str, range(70)))} 1 1", "variables"),
    ("dne", "bnet B { node X { numstates = 999999999999; }; };", "states"),
    ("bif", "variable A { type discrete [999999999] {a}; }", "declares"),
    (
        "bif",
        "".join(f"variable {name} {{ type discrete [2] {{a, b}}; }}" for name in WIDE)
        + f"probability ({' '.join(WIDE)}) {{ default .5 .5; }}",
        "numbers",
    ),
    (
        "dne",
        "bnet B {"
        + "".join(f"define node C (C) {{ f{i} = 1; }};" for i in range(200)).replace("(C)", "", 1)
        + "}",
        "class",
    ),
    ("net", ";" * 2**23, "fields"),
    ("xml", "<a>" + "<b/>" * 2**22, "tags"),
    ("net", "a {" * 10**5, "nesting"),
    ("net", f"node A {{ states = {'(' * 10**5}; }}", "nesting"),
    ("dne", "bnet B {" * 10**5, "nesting"),
    ("xml", "<a>" * 10**5, "nesting"),
    ("json", "[" * 10**5, "nesting"),
    ("xml", f'<!DOCTYPE BIF [<!ENTITY e0 "ha">{ENTITIES}]><BIF>&e11;</BIF>', "entity"),
    ("xdsl", '<!DOCTYPE smile [<!ENTITY e SYSTEM "other.txt">]><smile>&e;</smile>', "entity"),
    ("bif.gz", b"not compressed", "gzip"),
    ("bif.gz", gzip.compress(b"network a {}")[:-6], "gzip"),
]


@pytest.mark.parametrize(("suffix", "text", "message"), BOMBS, ids=range(len(BOMBS)))
def test_absurd_files_are_refused(suffix, text, message, parse):
    with pytest.raises(js.FormatError, match=message):
        parse(suffix, text)


def test_a_gzip_bomb_is_not_read_past_the_limit(parse, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 2**21)
    with pytest.raises(js.FormatError, match=r"limit of .* bytes"):
        parse("bif.gz", gzip.compress(b" " * 2**20) * 10**4)
