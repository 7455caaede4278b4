"""Finds the public functions, methods and commands for which the sweep has no entry."""

import inspect
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any

import jaxshield as js
from benchmarks.sweep.entry import Entry
from jaxshield.cli.parser import COMMANDS

INPUT_PACKAGES = ("jaxshield.model.", "jaxshield.evidence.")
"""Users build the classes of these packages. Other classes are results, which calls return."""

CONSTANT_WORK = {"Decision", "Decision.replace", "Details", "Marginals.get", "Marginals.states"}
CONSTANT_WORK |= {"previous"}
"""Public names whose work does not grow with a model or with data."""

INTERNAL_METHODS = {
    *["as_node", "bind", "bound_experience", "bound_table", "bound_zeros", "by_name", "checked"],
    *["facts", "finding", "joint", "later", "of", "of_parts", "packed", "rows", "sheet", "sheets"],
    *["tree_flatten", "tree_unflatten", "with_observed", "with_template", "with_timeline"],
    "with_values",
}
"""Methods that the library and JAX call. They are timed within the calls that use them."""


def uncovered(entries: Iterable[Entry]) -> list[str]:
    """The names that need an entry and have none. An inherited method needs one for all heirs."""
    names = {entry.name for entry in entries} | CONSTANT_WORK
    calls = dict(_public_calls())
    covered = [calls[name] for name in names & calls.keys()]
    missing = [name for name, call in calls.items() if call not in covered]
    return sorted([*missing, *({f"jaxshield {command}" for command in COMMANDS} - names)])


def _public_calls() -> Iterator[tuple[str, Any]]:
    """Each public function, constructor of an input and method, with its name below `js`."""
    for name in [*js.__all__, "NetworkClassifier", *(f"learn.{name}" for name in js.learn.__all__)]:
        item = attrgetter(name)(js)
        if not inspect.isclass(item):
            if callable(item):
                yield name, item
        elif not issubclass(item, Exception):
            if item.__module__.startswith(INPUT_PACKAGES):
                yield name, item
            for method, function in inspect.getmembers(item, inspect.isroutine):
                written_here = str(getattr(function, "__module__", "")).startswith("jaxshield.")
                if written_here and callable(function) and _is_for_users(method):
                    yield f"{name}.{method}", function


def _is_for_users(method: str) -> bool:
    return not method.startswith("_") and method not in INTERNAL_METHODS
