"""The format of the UAI inference competitions, and its evidence files."""

import math
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from jaxshield.errors import ModelError
from jaxshield.formats.common.agrum import warn_of_axis_order
from jaxshield.formats.common.json_fields import fitted_zero_fields, shield_fields
from jaxshield.formats.common.limits import ParseError
from jaxshield.formats.common.note import NOTE_KEY, write_note
from jaxshield.formats.reading.drafts import Drafts
from jaxshield.formats.syntax.strings import excerpt, mask
from jaxshield.formats.syntax.words import numbers, split_list, whole_number
from jaxshield.formats.writing.omissions import Omissions
from jaxshield.formats.writing.plain_tables import with_plain_tables
from jaxshield.model.arrays import check_weights
from jaxshield.model.bands import given_values
from jaxshield.model.details import details_of
from jaxshield.model.markov import MarkovNetwork
from jaxshield.model.network import Network
from jaxshield.text import notify

# Solvers take a comment from "#", or from the word "c" as in DIMACS files, to the end of its line.
_COMMENT = re.compile(r"#[^\n]*+|c(?<!\Sc)(?!\S)[^\n]*+")
_KIND = re.compile(rf"(?:\s++|{_COMMENT.pattern})*+(?ai:MARKOV|BAYES)[\s#]")
_PROPERTY = re.compile(rf"# ({NOTE_KEY}\w*+) = ([^\n]*)")

# pyAgrum lets the first parent vary fastest. In a Markov network, a comment on each table lists its
# variables from fastest to slowest. Its files are known by their comments and spacing.
_PYAGRUM_BAYES = re.compile(r"BAYES\n\d+\n[\d ]++\n\d+\n(?:\d+(?: \d+)++   # .*\n)++\n\n\d+\n  \S")
_PYAGRUM_MARKOV = re.compile(r"MARKOV\n\d+ # nbr Nodes\n")
_PYAGRUM_AXES = re.compile(r"^\d+ # \{([\d, ]*)\}", re.MULTILINE)


class _Words:
    """The words of a file, taken in order.

    While they are read, the `at` of an error is the index of a word. `located` makes it an offset.
    """

    def __init__(self, text: str) -> None:
        self.comments: list[tuple[int, str]] = []
        self.text = mask(text, _COMMENT, self.comments)
        self.words = self.text.split()
        self.next = 0

    def take(self, count: int) -> list[str]:
        """The next `count` words."""
        self.next += count
        if self.next > len(self.words):
            raise ParseError("The file ends before all that it declares.", len(self.words) - 1)
        return self.words[self.next - count : self.next]

    def counts(self, count: int) -> list[int]:
        """The next `count` words, as whole numbers."""
        start = self.next
        return [whole_number(word, at) for at, word in enumerate(self.take(count), start)]

    def count(self) -> int:
        """The next word, as a whole number."""
        return whole_number(self.take(1)[0], self.next - 1)

    def located(self, error: ParseError) -> ParseError:
        """The same error at the offset of its word."""
        word = next(islice(re.finditer(r"\S+", self.text), max(error.at, 0), None), None)
        return ParseError(str(error), word.start() if word else 0)


def read(text: str) -> Network | MarkovNetwork:
    """The model in the text of a UAI file."""
    if not _KIND.match(text):
        raise ParseError(f"Expected MARKOV or BAYES, not {excerpt(text[:100])}.")
    words, drafts = _Words(text), Drafts()
    for key, value in _PROPERTY.findall(text):
        drafts.add_property(key, value, len(words.words) - 1)
    try:
        model = _model(words, drafts, text)
    except ParseError as error:
        raise words.located(error) from None
    _warn_of_comments([comment for _, comment in words.comments])
    return model


def _warn_of_comments(comments: list[str]) -> None:
    """Say that comments are dropped: they may hold the only names that the variables have."""
    if dropped := [text for text in comments if text[1:].strip() and not _PROPERTY.match(text)]:
        notify(
            "Comments in a UAI file are not kept, so a saved copy will lack them. This one has "
            "%d, starting with %s.",
            len(dropped),
            excerpt(dropped[0]),
        )


def _model(words: _Words, drafts: Drafts, text: str) -> Network | MarkovNetwork:
    kind = words.take(1)[0].upper()
    sizes = words.counts(words.count())
    drafts.count_states(sum(sizes), 2)
    for number, size in enumerate(sizes):
        drafts.declare(str(number), tuple(range(size)), number + 2)
    scopes = []
    for _ in range(words.count()):
        scopes.append(scope := words.counts(words.count()))
        if len(set(scope)) < len(scope) or max(scope, default=-1) >= len(sizes):
            raise ParseError(
                f"A scope needs distinct variables below {len(sizes)}.", words.next - 1
            )
    factors = []
    for scope in _table_axes(scopes, text, words.next):
        at, names, shape = words.next, list(map(str, scope)), [sizes[v] for v in scope]
        if kind == "MARKOV":
            drafts.count_entries(shape, at)
        elif not scope:
            raise ParseError("A table of a BAYES file needs at least one variable.", at)
        else:
            drafts.link(names[-1], names[:-1], at)
        if (size := words.count()) != math.prod(shape):
            raise ParseError(f"This table declares {size} numbers, not {math.prod(shape)}.", at)
        values = numbers(words.take(size), at)
        if kind == "MARKOV":
            factors.append((names, values.reshape(shape), at))
        else:
            drafts.nodes[names[-1]].fill(values)
    if words.next < len(words.words):
        raise ParseError("The file goes on after its last table. Is a count wrong?", words.next)
    return drafts.network() if kind == "BAYES" else _markov(drafts, factors)


def _table_axes(scopes: list[list[int]], text: str, at: int) -> list[list[int]]:
    """The variables of each table, from the one that varies slowest to the fastest."""
    if _PYAGRUM_BAYES.match(text):
        axes = [scope[-2::-1] + scope[-1:] for scope in scopes]
    elif _PYAGRUM_MARKOV.match(text):
        listed = [split_list(comment)[::-1] for comment in _PYAGRUM_AXES.findall(text)]
        axes = [[whole_number(word, at) for word in words] for words in listed]
        if list(map(sorted, axes)) != list(map(sorted, scopes)):
            raise ParseError(
                "pyAgrum wrote this file, but the comments that give the order of each table's "
                "axes do not fit its scopes. Convert the model with from_pyagrum.",
                at,
            )
    else:
        return scopes
    if axes != scopes:
        warn_of_axis_order()
    return axes


def _markov(drafts: Drafts, factors: list[tuple[list[str], np.ndarray, int]]) -> MarkovNetwork:
    """The Markov network. If a table is refused, the error points at that table."""
    variables = {name: draft.states for name, draft in drafts.nodes.items()}
    try:
        return MarkovNetwork(variables, [factor[:2] for factor in factors])
    except ModelError:
        for _, table, at in factors:
            try:
                check_weights(table, "This table")
            except ModelError as error:
                raise ParseError(str(error), at) from None
        raise


def read_evidence(text: str) -> dict[str, int]:
    """The one case in the text of an evidence file."""
    words = _Words(text)
    try:
        found = words.counts(len(words.words))
        # A count and its pairs make an odd number of words. Older files put "1 sample" first.
        if len(found) % 2 == 0 and found[:1] == [1]:
            del found[0]
        if found and len(found) != 1 + 2 * found[0]:
            raise ParseError(
                "Expected one case: a count, and then that many pairs of variable and state. "
                "Put each case in a file of its own."
            )
        case: dict[str, int] = {}
        for number, (variable, state) in enumerate(zip(found[1::2], found[2::2], strict=True)):
            if case.setdefault(str(variable), state) != state:
                raise ParseError(f"Variable {variable} is given two states.", 2 * number + 2)
    except ParseError as error:
        raise words.located(error) from None
    return case


def write(model: Network | MarkovNetwork) -> Iterator[str]:
    """The lines of a UAI file."""
    if isinstance(model, Network):
        model = with_plain_tables(model)
        factors = tuple(((*node.parents, node.name), node.table) for node in model.nodes)
    else:
        factors = model.factors
    variables = model.variables
    if any(
        name != str(number) or repr(states) != repr(tuple(range(len(states))))
        for number, (name, states) in enumerate(variables.items())
    ):
        notify(
            "UAI has no names: variables and states are numbered from 0 in their declared order."
        )
    if isinstance(model, Network):
        _omissions(model).warn("UAI")
    yield "BAYES" if isinstance(model, Network) else "MARKOV"
    yield str(len(variables))
    yield " ".join(map(str, variables.sizes))
    yield str(len(factors))
    for names, _ in factors:
        yield " ".join(map(str, [len(names), *[variables.numbers[name] for name in names]]))
    for _, table in factors:
        yield f"\n{table.size}"
        for row in table.reshape(-1, table.shape[-1] if table.ndim else 1).tolist():
            yield " ".join(map(repr, row))
    if isinstance(model, Network):
        yield from (f"# {key} = {value}" for key, value in _note(model).items())


def _omissions(net: Network) -> Omissions:
    """What the network has that UAI cannot hold."""
    omissions, details = Omissions(), details_of(net)
    omissions.add_extras(net, "uai")
    for key in "title", "comment":
        if getattr(details, key):
            omissions.unsupported(f"the network's {key}")
    for node in net.nodes:
        details = details_of(node)
        present = {
            "bands": node.bands,
            "state values": given_values(node.states),
            "experience": node.experience is not None,
            "titles": node.title,
            "comments": details.comment,
            "state titles": any(dict(details.state_titles).values()),
            "state comments": any(dict(details.state_comments).values()),
        }
        for kind in filter(present.get, present):
            omissions.unsupported(kind, node.name)
    return omissions


def _note(net: Network) -> dict[str, str]:
    """The note, in which nodes and states go by their numbers. Gives notice of any findings."""
    number = net.variables.numbers
    findings = {str(number[n]): net.variables.code(number[n], x) for n, x in net.findings.items()}
    if findings:
        pairs = " ".join(f"{variable} {state}" for variable, state in findings.items())
        notify(
            "In other tools, give the findings as this evidence file: %s %s", len(findings), pairs
        )
    helpers = [str(number[name]) for name in net.names if name in net.helpers]
    entered = [str(number[name]) for name in net.names if name in net.unconfirmed]
    note = {"findings": findings, "unconfirmed": entered, "helpers": helpers}
    zeros = fitted_zero_fields(net, list(map(str, range(len(net)))))
    return write_note(note | {"shielded": shield_fields(net), "fitted_zeros": zeros})
