"""`jaxshield evaluate`: how well a network predicts one column of a table."""

from argparse import Namespace

import jaxshield as js
from jaxshield.cli.advice import with_flags
from jaxshield.cli.inputs import load_model, read_data
from jaxshield.cli.output import findings_facts, report
from jaxshield.cli.words import LIMITS, given
from jaxshield.inference.query import check_model

_FACTS = ("target", "states", "accuracy", "log_loss", "brier", "auc", "blank", "dropped")


def run(args: Namespace) -> None:
    model = check_model(load_model(args))
    options = given(args, "weights", "impossible", *LIMITS)
    result = js.evaluate(model, read_data(args, model.variables), args.target, **options)
    if args.plot is not None:
        js.plot(result, path=args.plot)
    facts = {key: getattr(result, key) for key in _FACTS} | findings_facts(model)
    facts |= {"states": list(result.states), "rows": len(result.rows)}
    facts["confusion"] = result.confusion.to_numpy().tolist()
    report(args.format, with_flags(str(result), args), facts)
