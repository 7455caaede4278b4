"""`jaxshield impact`: what each finding does to one node's beliefs."""

from argparse import Namespace
from functools import partial
from typing import Any

import numpy as np

import jaxshield as js
from jaxshield.cli.answers import Columns
from jaxshield.cli.inputs import load_model
from jaxshield.cli.output import Report
from jaxshield.cli.questions import answer, read_question
from jaxshield.cli.words import LIMITS, given
from jaxshield.inference.query import check_model


def run(args: Namespace) -> None:
    model = check_model(load_model(args))
    target = model.names[model.variables.number(args.target)]
    labels = list(map(str, model.variables[target]))
    ask = partial(js.impact, model, target, **given(args, "impossible", *LIMITS))

    def columns(result: js.Impact) -> Columns:
        header = [f"{result.node}={label}" for label in labels]
        header += [f"{name} on {state}" for name in result for state in header]
        numbers = np.hstack([result.beliefs.packed, *result.values()])
        return Columns(header, np.atleast_2d(numbers), [])

    def describe(result: js.Impact) -> Report:
        def by_state(values: Any) -> dict[str, float]:
            return dict(zip(labels, values.tolist(), strict=True))

        facts = {"target": result.node, "posterior": by_state(result.beliefs.packed)}
        facts["impact"] = {name: by_state(shift) for name, shift in result.items()}
        return result.sheet(whole=True).text(), facts

    answer(
        read_question(args, model.variables),
        model,
        args,
        ask,
        len(labels) * len(model.names),
        describe,
        columns,
    )
