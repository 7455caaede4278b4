"""`jaxshield learn`: a network's arcs and tables, learned from a CSV file."""

from argparse import Namespace
from typing import Any

import jaxshield as js
from jaxshield.cli.info import describe
from jaxshield.cli.inputs import reading
from jaxshield.cli.output import report
from jaxshield.cli.plot import check_picture
from jaxshield.cli.words import given
from jaxshield.errors import OptionError
from jaxshield.learn.structure.columns import target_number
from jaxshield.learn.structure.comparison import MODELS, USUAL_MODELS, Learner

_WITHOUT_TARGET = ("spanning_tree", "dependency_network", "remove_loops", "hidden_tree")


def run(args: Namespace) -> None:
    check_picture(args.plot)
    usual = ["spanning_tree" if args.target is None else "tree_augmented"]
    kinds = args.model or (USUAL_MODELS if args.compare else usual)
    kind, compared = kinds[0], args.compare or len(kinds) > 1
    if args.target is None and (compared or kind not in _WITHOUT_TARGET):
        what = "A comparison" if compared else f"--model {kind}"
        raise OptionError(f"{what} needs the column to predict. Name it with --target.")
    if args.folds is not None and not compared:
        raise OptionError("--folds needs --compare.")
    ignored = [name for word in args.ignore for name in word.split(",")]
    cases = js.learn.read_cases(args.data, ignore=ignored, **reading(args))
    target: Any = None if args.target is None else cases.names[target_number(cases, args.target)]
    lines, scores = [], {}
    if compared:
        options = given(args, "folds", "pseudocount", "seed")
        comparison = js.learn.compare(cases, target, models=kinds, **options)
        kind, lines = comparison.best, [str(comparison), ""]
        scores = {"scores": [score._asdict() for score in comparison]}
    net = MODELS[kind](Learner(cases, target, args.pseudocount, args.seed))
    if args.output is not None:
        js.save(net, args.output)
    if args.plot is not None:
        js.plot(js.learn.dependence(cases), path=args.plot)
    text, facts = describe(net)
    lines.append(f"Learned {kind} from {len(cases):,} rows: {text}")
    report(args, "\n".join(lines), {"model": kind, "rows": len(cases), **scores, **facts})
