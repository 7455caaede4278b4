"""A model file, with the constraints that the command line adds to it."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import jaxshield as js
from jaxshield.cli.inputs import announced, read_quietly
from jaxshield.cli.words import given, node_names, node_states
from jaxshield.errors import ModelError, OptionError
from jaxshield.model.constraints import Count
from jaxshield.model.labels import Label
from jaxshield.model.variables import Variables


def load_constrained(args: Namespace) -> Any:
    """The model at `args.path`, with the constraints of the flags."""
    # The findings are announced last, since --constraint-node turns some into constraints.
    return announced(_constrained(read_quietly(args), args), args)


def _constrained(model: Any, args: Namespace) -> Any:
    variables = model.variables
    rules = [
        *[js.at_least_one(_counted(words, variables)) for words in args.at_least_one],
        *[js.at_most_one(_counted(words, variables)) for words in args.at_most_one],
        *[js.exactly_one(_counted(words, variables)) for words in args.exactly_one],
        *[_between(words, variables) for words in args.count_between],
        *[js.all_equal(node_names(words, variables)) for words in args.all_equal],
        *[js.all_different(node_names(words, variables)) for words in args.all_different],
    ]
    if not (rules or args.constraint_node or args.unsatisfiable):
        return model
    if isinstance(model, js.DynamicNetwork):
        if args.constraint_node or args.unsatisfiable:
            raise OptionError("A dynamic network takes no --constraint-node or --unsatisfiable.")
        return model.replace(constraints=[*model.constraints, *rules])
    changes = given(args, "unsatisfiable")
    if isinstance(model, js.InfluenceDiagram):
        return model.replace(constraints=[*model.constraints, *rules], **changes)
    if not isinstance(model, js.Network):
        raise ModelError(f"{args.path} holds a Markov network, which cannot take constraints.")
    for word in args.constraint_node:
        for name, state in _observed(word, model):
            model = js.as_constraint(model, name, state)
    return model.replace(constraints=[*model.constraints, *rules], **changes)


def _counted(words: Sequence[str], variables: Variables) -> dict[str, list[Label]]:
    """`{node: the states that count}`. A node may be named with several states."""
    counted: dict[str, list[Label]] = {}
    for name, label in node_states(words, variables):
        counted.setdefault(name, []).append(label)
    return counted


def _between(words: Sequence[str], variables: Variables) -> Count:
    if len(words) < 3 or not (words[0].isdecimal() and words[1].isdecimal()):
        raise OptionError(
            "--count-between takes two whole numbers and then states, as in 1 2 A,B,C=yes."
        )
    return js.count_between(_counted(words[2:], variables), low=int(words[0]), high=int(words[1]))


def _observed(word: str, net: js.Network) -> list[tuple[str, Label]]:
    """The nodes and states in a word of --constraint-node. A bare name takes its finding."""
    if "=" in word and word not in net:
        return node_states([word], net.variables)
    names = node_names([word], net.variables)
    for name in names:
        if name not in net.findings:
            raise ModelError(
                f"Node {name!r} has no finding. Say in which state it is observed, as in "
                f"{name}={net[name].states[0]}."
            )
    return [(name, net.findings[name]) for name in names]
