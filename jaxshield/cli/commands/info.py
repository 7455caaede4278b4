"""`jaxshield info`: what a model file holds, and what a query on it costs."""

from argparse import Namespace

import jaxshield as js
from jaxshield.cli.advice import for_command
from jaxshield.cli.descriptions import describe
from jaxshield.cli.inputs import load_model
from jaxshield.cli.output import report
from jaxshield.errors import JaxShieldError


def run(args: Namespace) -> None:
    model = load_model(args)
    text, facts = describe(model)
    if isinstance(model, js.DynamicNetwork | js.InfluenceDiagram):
        return report(args.format, text, facts)
    try:
        plan = js.plan(model)
        cost = f"{plan.cost:,} multiply-adds and {plan.peak_bytes:,} bytes a case"
        facts["plan"] = {"cost": float(plan.cost), "peak_bytes": float(plan.peak_bytes)}
    except JaxShieldError as error:  # A model that cannot be queried can still be described.
        cost, facts["plan"] = str(for_command(error, args)), None
    report(args.format, f"{text}\nAll marginals: {cost}", facts)
