import pickle
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxshield as js
from jaxshield.learn.structure.comparison import MODELS, Learner
from tests.learn.planted import hidden_cause, with_blanks


def test_models_that_know_of_the_dependence_beat_naive_bayes():
    frame = with_blanks(hidden_cause(600), 0.03)
    found = pickle.loads(pickle.dumps(js.learn.compare(frame, "Y", folds=2)))
    assert found.rows == frame["Y"].count() and not found.to_frame().isna().any(axis=None)
    assert found["prior"].log_loss == pytest.approx(np.log(2), abs=0.01)
    for model in "select_backward", "tree_augmented", "hidden_naive":
        assert found[model].log_loss < found["naive_bayes"].log_loss < found["prior"].log_loss
    assert found["prior"].cost < found["naive_bayes"].cost and found.best in repr(found)


def test_a_row_is_never_scored_by_a_model_that_saw_it():
    frame = pd.DataFrame({"Y": list("aaabbb"), "X": list("uvwxyz")})
    found = js.learn.compare(frame, "Y", models=["naive_bayes"], folds=3)
    assert found["naive_bayes"].log_loss == pytest.approx(np.log(2))


@pytest.mark.parametrize("option", [{"models": ["forest"]}, {"folds": 1}, {"pseudocount": 0}])
def test_bad_options_are_refused(option):
    with pytest.raises(js.OptionError, match=next(iter(option))):
        js.learn.compare(hidden_cause(20), "Y", **option)


def test_the_example_runs_on_a_file_of_the_user(tmp_path, monkeypatch, capsys):
    hidden_cause(60).rename_axis("id").to_csv(path := tmp_path / "rows.csv", sep=";")
    arguments = [str(path), "--target", "Y", "--ignore", "id", "--models", "prior", "naive_bayes"]
    monkeypatch.setattr(sys, "argv", ["learn_from_csv.py", *arguments])
    example = Path(__file__).parents[2] / "examples" / "learn_from_csv.py"
    runpy.run_path(str(example), run_name="__main__")
    assert "Predicting Y: 60 rows" in capsys.readouterr().out


def test_a_shared_search_gives_the_network_of_a_direct_call():
    cases = js.learn.read_cases(hidden_cause(300))
    naive = js.learn.naive_bayes(cases, "Y")
    direct = js.learn.add_hidden(naive, cases, "Y", training="backward")
    shared = MODELS["hidden_backward"](Learner(cases, "Y", 1, 0))
    assert direct.hidden
    for ours, theirs in zip(shared.tables, direct.network.tables, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
