"""From the words of a command line to names, states and keyword arguments."""

import os
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

import jaxshield as js
from jaxshield.cli.overwriting import suffix
from jaxshield.errors import EvidenceError, ModelError, OptionError
from jaxshield.model.labels import Label, LabelIndex
from jaxshield.model.variables import Variables

LIMITS = ("memory_limit", "work_limit")


def given(args: Namespace, *options: str) -> dict[str, Any]:
    """Those of the options that the user gave. The others keep the library's defaults."""
    return {name: value for name in options if (value := getattr(args, name)) is not None}


def flag_of(option: str) -> str:
    """The flag for a keyword, such as --memory-limit for memory_limit."""
    return f"--{option.replace('_', '-')}"


def flags_used(args: Namespace, *options: str) -> list[str]:
    """Those of the options that this command has and the user gave, spelled as flags."""
    values = {name: getattr(args, name, None) for name in options}
    used = [name for name, x in values.items() if x is not None and x is not False and x != []]
    return list(map(flag_of, used))


def split_names(words: Iterable[str], known: LabelIndex) -> list[str]:
    """Names given as words or joined by commas. A known name may itself hold a comma."""
    lists = ([word] if known.find(word) is not None else word.split(",") for word in words)
    return [name for names in lists for name in names]


def node_names(words: Iterable[str], variables: Variables) -> list[str]:
    """The nodes that the words name, as the model spells them."""
    names = split_names(words, variables.name_index)
    for name in names:
        if "=" in name and variables.name_index.find(name) is None:
            raise OptionError(f"{name!r} stands among names of nodes. Put evidence before options.")
    numbers = variables.select(names)
    return [variables.names[number] for number in numbers]


def node_states(words: Iterable[str], variables: Variables) -> list[tuple[str, Label]]:
    """The pairs in words such as `A=yes` and `B,C=no`, as the model spells them."""
    pairs = []
    for word in words:
        cuts = [at for at, character in enumerate(word) if character == "="]
        if not cuts:
            raise OptionError(f"{word!r} has no state. Write NAME=STATE, or A,B,C=STATE.")
        # Names and states may hold "=" too, as in Age=>=65.
        cut = next((at for at in cuts if variables.name_index.find(word[:at]) is not None), cuts[0])
        for name in node_names([word[:cut]], variables):
            code = variables.code(variables.numbers[name], word[cut + 1 :], ModelError)
            pairs.append((name, variables[name][code]))
    return pairs


def experience_options(args: Namespace, variables: Variables) -> dict[str, Any]:
    """The keywords `experience` and `tied`. A word such as `A,B=10` overrides a bare `50`."""
    experience: dict[str, float] = {}
    for word in sorted(args.experience, key=lambda word: "=" in word):
        names, _, number = word.rpartition("=")
        try:
            cases = float(number)
        except ValueError:
            raise OptionError(
                f"--experience takes N or NAME=N, not {word!r}. Put evidence before options."
            ) from None
        experience |= dict.fromkeys(node_names([names], variables) if names else variables, cases)
    tied = [node_names(words, variables) for words in args.tied]
    return {"experience": experience, "tied": tied or None}


def _one_case(pairs: Iterable[tuple[str, Label]]) -> dict[str, Label]:
    """The pairs as `{name: label}`. Two states for one node are refused."""
    case: dict[str, Label] = {}
    for name, label in pairs:
        if case.setdefault(name, label) != label:
            raise EvidenceError(f"The evidence gives two states of {name!r}. Keep one.")
    return case


def split_evidence(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words that give one case, and those that name CSV files."""
    tables = [word for word in words if os.path.exists(word) and suffix(word) != ".evid"]
    return [word for word in words if word not in tables], tables


def read_evidence(words: Sequence[str], variables: Variables) -> tuple[dict[str, Label], list[str]]:
    """The case that the words give, and the CSV files that they name."""
    stated, (others, tables) = [], split_evidence(words)
    for word in others:
        if os.path.exists(word):
            stated += [f"{name}={label}" for name, label in js.load_evidence(word).items()]
        elif "=" in word:
            stated.append(word)
        else:
            raise EvidenceError(f"{word!r} is neither NAME=STATE nor a file that exists.")
    return _one_case(node_states(stated, variables)), tables
