"""`jaxshield shield`: the side effects of a model's constraints, and the network without them."""

from argparse import Namespace
from typing import Any

import jaxshield as js
from jaxshield.cli.advice import for_command
from jaxshield.cli.answers import Answers, records
from jaxshield.cli.constraints import load_constrained
from jaxshield.cli.output import findings_facts, report
from jaxshield.cli.words import LIMITS, given
from jaxshield.errors import ModelError, TooLarge
from jaxshield.text import notify

_GROUP_FACTS = ("nodes", "absorbed", "shield", "helpers", "method", "error", "certified")


def run(args: Namespace) -> None:
    net = load_constrained(args)
    if not getattr(net, "constraints", ()):
        raise ModelError(
            f"{args.path} has no constraints to shield. Add one, as in --at-least-one A,B,C=yes, "
            "or name a node that stands for one with --constraint-node NAME=STATE."
        )
    shielded = js.shield(net, **given(args, "method", "tolerance", "seed"))
    text = str(shielded)
    facts: dict[str, Any] = {
        "error": float(shielded.error),
        "certified": bool(shielded.certified),
        "excluded": shielded.excluded,
        "groups": [{key: getattr(group, key) for key in _GROUP_FACTS} for group in shielded.groups],
        "side_effects": None,
    }
    try:
        effects = js.side_effects(net, **given(args, *LIMITS))
    except TooLarge as error:  # The shield is still worth writing.
        notify("The side effects are not shown. %s", for_command(error, args))
    else:
        text += f"\n\nSide effects of plain constraint nodes, which the shield removes\n{effects}"
        facts["side_effects"] = {"largest": effects.largest, "shifts": effects.shifts} | {
            key: next(records(Answers(getattr(effects, key), []), None))["marginals"]
            for key in ("shielded", "conditioned")
        }
    if args.output is not None:
        js.save(shielded.network, args.output, allow_underflow=args.allow_underflow)
    report(args.format, text, facts | findings_facts(net))
