"""`jaxshield decide`: the best policies for one case, or the next action for each of many."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

import jaxshield as js
from jaxshield.cli.answers import Columns
from jaxshield.cli.inputs import load_model
from jaxshield.cli.output import Report
from jaxshield.cli.questions import answer, read_question
from jaxshield.cli.words import LIMITS, given, node_names
from jaxshield.display import aligned
from jaxshield.errors import ModelError, OptionError, listing
from jaxshield.evidence.frames import Column
from jaxshield.inference.decisions.strategy import Strategy
from jaxshield.inference.decisions.tables import utility_text
from jaxshield.model.labels import Label
from jaxshield.text import notify

_MOST_ROWS = 40
"""The most rows of each policy that the text report shows."""

Answer = tuple[Strategy, dict[str, Any]]
"""A strategy, and the value of observing each node that was asked about."""


def run(args: Namespace) -> None:
    model = load_model(args)
    if not isinstance(model, js.InfluenceDiagram):
        raise ModelError(f"{args.path} holds no decisions. For beliefs, use `jaxshield query`.")
    question = read_question(args, model.variables)
    if args.policy and args.value_of:
        raise OptionError("--policy writes one table, with no place for --value-of. Leave one out.")
    observed, before = node_names(args.value_of, model.variables), _before(model, args)
    options = given(args, "memory", "impossible", *LIMITS)

    def ask(evidence: Any, **more: Any) -> Answer:
        strategy = js.decide(model, evidence, **options, **more)
        if not strategy.exact:
            notify("These policies may not be the best: changing several at once might do better.")
        worth = partial(js.value_of_information, model, before=before, evidence=evidence)
        return strategy, {name: worth(name, **options, **more) for name in observed}

    taken = {*question.case, *model.findings}
    choices = [f"{d.name}={x}" for d in model.decisions if d.name not in taken for x in d.states]

    def columns(result: Answer) -> Columns:
        if args.policy:
            return _policy_columns(result[0], args.policy, model)
        return _case_columns(result, choices)

    def describe(result: Answer) -> Report:
        if question.format == "json":  # Only this form lists every row of every policy.
            return "", _facts(result, model, args.policy)
        return _text(result, model, args.policy, before), {}

    answer(question, model.skeleton, args, ask, len(choices), describe, columns)


def _before(model: js.InfluenceDiagram, args: Namespace) -> str:
    """The decision before which nodes would be observed."""
    names = [decision.name for decision in model.decisions]
    if args.before is not None and not args.value_of:
        raise OptionError("--before needs --value-of, which names what would be observed.")
    if args.value_of and not names:
        raise OptionError(f"--value-of needs a decision, but {args.path} has utilities alone.")
    if args.value_of and args.before is None and len(names) != 1:
        raise OptionError(f"--value-of needs --before, with one of {listing(names)}.")
    return args.before or "".join(names[:1])


def _case_columns(result: Answer, choices: list[str]) -> Columns:
    """The columns for some cases. They are the same whichever decisions come next in these."""
    import pandas as pd

    strategy, gains = result
    frame = strategy.to_frame()
    labels = {"decision": strategy.next, "action": strategy.action}
    labels["settled"] = np.where(
        pd.isna(strategy.action), "", np.where(strategy.settled, "yes", "no")
    )
    texts = []
    for name, cells in labels.items():
        positions, values = pd.factorize(np.array(cells, object, ndmin=1))
        texts.append((name, Column([*map(str, values), ""], positions)))
    header = ["expected_utility", *choices]
    numbers = [frame.reindex(columns=header).to_numpy(float), *map(np.atleast_1d, gains.values())]
    header += [f"value of {name}" for name in gains]
    return Columns(header, np.column_stack(numbers), texts)


def _situations(strategy: Strategy, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A decision's table, without the situations that cannot occur.

    Returns:
        The codes of what is given (rows, given), those of the choices (rows,), and the expected
        utilities (rows, options).
    """
    values = np.asarray(strategy.options[name])
    possible = ~np.isnan(values).all(axis=-1)
    return (
        np.argwhere(possible),
        np.asarray(strategy.policy[name].codes)[possible],
        values[possible],
    )


def _policy_columns(strategy: Strategy, name: str, model: js.InfluenceDiagram) -> Columns:
    policy, (known, chosen, values) = strategy.policy[name], _situations(strategy, name)
    columns = zip([*policy.given, policy.name], [*known.T, chosen], strict=True)
    texts = [(n, Column([*map(str, model.variables[n]), ""], codes)) for n, codes in columns]
    return Columns([f"{policy.name}={state}" for state in policy.states], values, texts)


def _rows(
    strategy: Strategy, name: str, model: js.InfluenceDiagram
) -> Iterator[tuple[dict[str, Label], Label | None, list[float]]]:
    """For each situation: what is known, the choice, and the expected utility of each option."""
    policy = strategy.policy[name]
    for codes, choice, values in zip(*_situations(strategy, name), strict=True):
        known = {n: model.variables[n][code] for n, code in zip(policy.given, codes, strict=True)}
        yield known, (*policy.states, None)[choice], values.tolist()


def _shown(strategy: Strategy, policy: str | None) -> list[str]:
    """The decisions to report: the one that --policy names, or all."""
    return [strategy.policy[policy].name] if policy else list(strategy.policy)


def _text(result: Answer, model: js.InfluenceDiagram, policy: str | None, before: str) -> str:
    strategy, gains = result
    lines = [f"Expected utility: {utility_text(strategy.expected_utility)}"]
    if strategy.action is not None:
        proviso = "" if strategy.settled else " for now, but what is yet to be seen may change that"
        lines.append(f"Next: {strategy.next}={strategy.action}{proviso}")
    lines += [f"Value of seeing {n} before {before}: {utility_text(x)}" for n, x in gains.items()]
    for name in _shown(strategy, policy):
        lines += ["", *_policy_lines(strategy, name, model, None if policy else _MOST_ROWS)]
    return "\n".join(lines)


def _policy_lines(
    strategy: Strategy, name: str, model: js.InfluenceDiagram, most: int | None
) -> list[str]:
    policy, rest = strategy.policy[name], _rows(strategy, name, model)
    rows = [[*policy.given, name, *[f"{name}={state}" for state in policy.states]]]
    for known, choice, values in islice(rest, most):
        rows.append([*map(str, [*known.values(), choice]), *map(utility_text, values)])
    more = [f"... For all rows, pass --policy {name!r}."] if next(rest, None) else []
    return [*aligned(rows), *more]


def _facts(result: Answer, model: js.InfluenceDiagram, policy: str | None) -> dict[str, Any]:
    strategy, gains = result
    names, values = _shown(strategy, policy), {name: float(x) for name, x in gains.items()}

    def record(name: str, known: Mapping, choice: Any, values: list[float]) -> dict[str, Any]:
        options = dict(zip(map(str, model.variables[name]), values, strict=True))
        return {"given": known, "choice": choice, "options": options}

    return {
        "expected_utility": float(strategy.expected_utility),
        "exact": bool(strategy.exact),
        "decision": strategy.next,
        "action": strategy.action,
        "settled": bool(strategy.settled),
        "policies": {n: [record(n, *row) for row in _rows(strategy, n, model)] for n in names},
    } | ({"value_of_information": values} if values else {})
