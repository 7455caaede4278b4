"""`jaxshield learn`: a network's arcs and tables, learned from a CSV file."""

from argparse import Namespace
from typing import Any

import jaxshield as js
from jaxshield.cli.descriptions import describe
from jaxshield.cli.inputs import reading
from jaxshield.cli.output import report
from jaxshield.cli.words import given, split_names
from jaxshield.errors import OptionError
from jaxshield.learn.structure.columns import states_of, target_number
from jaxshield.learn.structure.comparison import MODELS, USUAL_MODELS, Learner, search_options

_WITHOUT_TARGET = ("search", "spanning_tree", "dependency_network", "remove_loops", "hidden_tree")


def run(args: Namespace) -> None:
    guided = given(
        args, "score", "required", "forbidden", "tier", "max_parents", "effort", "resamples"
    )
    usual = ["search" if guided else "spanning_tree" if args.target is None else "tree_augmented"]
    kinds = args.model or (USUAL_MODELS if args.compare else usual)
    kind, compared = kinds[0], args.compare or len(kinds) > 1
    if args.target is None and (compared or kind not in _WITHOUT_TARGET):
        what = "A comparison" if compared else f"--model {kind}"
        raise OptionError(f"{what} needs the column to predict. Name it with --target.")
    if args.folds is not None and not compared:
        raise OptionError("--folds needs --compare.")
    ignored = [name for word in args.ignore for name in word.split(",")]
    bands = dict(map(_bands, args.bands))
    cases = js.learn.read_cases(
        args.data, bands=bands, weights=args.weights, ignore=ignored, **reading(args)
    )
    names = states_of(cases).name_index
    searching = search_options(
        kinds,
        required=args.required,
        forbidden=args.forbidden,
        tiers=args.tier and [split_names(words, names) for words in args.tier],
        **given(args, "score", "max_parents", "effort"),
    )
    target: Any = None if args.target is None else cases.names[target_number(cases, args.target)]
    lines: list[str] = []
    scores: dict[str, Any] = {}
    if compared:
        options = given(args, "folds", "pseudocount", "seed")
        comparison = js.learn.compare(cases, target, models=kinds, **options, **searching)
        kind, lines = comparison.best, [str(comparison), ""]
        scores = {"scores": [score._asdict() for score in comparison]}
    net = MODELS[kind](Learner(cases, target, args.pseudocount, args.seed, searching))
    strength = None
    if args.resamples is not None:
        strength = js.learn.arc_strength(cases, args.resamples, seed=args.seed, **searching)
        lines += [str(strength), ""]
        scores["strengths"] = strength.strongest(None)
    if args.output is not None:
        js.save(net, args.output)
    if args.plot is not None:
        js.plot(strength or js.learn.dependence(cases), path=args.plot)
    text, facts = describe(net)
    lines.append(f"Learned {kind} from {len(cases):,} rows: {text}")
    report(args.format, "\n".join(lines), {"model": kind, "rows": len(cases), **scores, **facts})


def _bands(word: str) -> tuple[str, Any]:
    """A word such as `Pulse=4`, for a number of bands, or `Pulse=0,60,100,inf`, for their edges."""
    name, _, text = word.rpartition("=")
    try:
        if name:
            return name, [float(edge) for edge in text.split(",")] if "," in text else int(text)
    except ValueError:
        pass
    raise OptionError(f"--bands takes COLUMN=NUMBER or COLUMN=EDGE,EDGE,..., not {word!r}.")
