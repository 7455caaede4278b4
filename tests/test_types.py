"""What a type checker tells a user of the library."""

import inspect
import json
import subprocess
import sys
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Unpack, get_origin

import pytest

import jaxshield as js
from jaxshield.engine.options import RunOptions
from jaxshield.inference.loopy import loopy_marginals
from jaxshield.inference.options import LoopyOptions, QueryOptions, SamplingOptions
from jaxshield.inference.sampling.weighting import sampled_marginals
from jaxshield.shielding.fitted import Search
from jaxshield.shielding.methods import SearchOptions

PROGRAM = """
import jax.numpy as jnp
import jaxshield as js

net, case = js.load("model.bif"), {"B": "yes"}
js.marginals(net, case, memory_limit=1e9, dtype=jnp.float32, blanks=["?"])["A"].sum()
js.marginals(net, memory_limt=1e9)  # wrong
js.marginals(net, memory_limit="1 GB")  # wrong
js.marginals(net)["A"].summ()  # wrong
js.marginals(net, method="loopy", damping=0.5).converged
js.marginals(net, method="loopy", dampng=0.5)  # wrong
js.marginals(net, method="sampling", samples=100).stderr["A"].max()
js.marginals(net).stderr  # wrong
js.log_evidence(net, "cases.csv", ignore=["id"], separator=";").mean()
js.log_evidence(net, case).meen()  # wrong
js.log_evidence(net, "cases.csv", seperator=";")  # wrong
js.joint(net, ["A", "B"]).values.reshap(-1)  # wrong
js.most_probable(net, case).codes.tolst()  # wrong
js.fit(net, "cases.csv", backend="numpy").network.names
js.fit(net, "cases.csv", bakend="numpy")  # wrong
js.shield(net, "anti-network", restarts=2)
js.shield(net, "anti-network", restart=2)  # wrong
js.side_effects(net, method="cutset", impossible="nan")
js.to_logits(net, packed=True).siz  # wrong
net.nams  # wrong
"""


@pytest.mark.skipif(not find_spec("pyright"), reason="needs pyright")
def test_pyright_reports_the_wrong_lines_and_no_others(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    settings = {"extraPaths": [str(Path(js.__file__).parents[1])]}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    lines = PROGRAM.split("\n")
    reported = {
        lines[x["range"]["start"]["line"]] for x in json.loads(output)["generalDiagnostics"]
    }
    assert reported == {line for line in lines if line.endswith("# wrong")}


@pytest.mark.parametrize(("declared", "owner"), [(RunOptions, js.Options), (SearchOptions, Search)])
def test_declared_options_are_the_fields_of_their_class(declared, owner):
    assert declared.__optional_keys__ == {field.name for field in fields(owner)}


@pytest.mark.parametrize(
    ("declared", "method"), [(LoopyOptions, loopy_marginals), (SamplingOptions, sampled_marginals)]
)
def test_declared_options_are_the_keywords_of_their_method(declared, method):
    own = declared.__optional_keys__ - QueryOptions.__optional_keys__
    assert own == set(inspect.getfullargspec(method).kwonlyargs)


def test_every_public_function_declares_its_further_keywords():
    public = [getattr(module, name) for module in (js, js.learn) for name in module.__all__]
    for function in filter(inspect.isfunction, public):
        if name := (spec := inspect.getfullargspec(inspect.unwrap(function))).varkw:
            assert get_origin(spec.annotations[name]) is Unpack, function
