"""Loading and saving models: the choice of format, the limits, and safe writing."""

import gzip
import os
import zlib
from collections.abc import Callable, Iterable
from importlib import import_module
from itertools import islice
from types import ModuleType
from typing import Any

import jax

from jaxshield.collector import collector_paused
from jaxshield.errors import (
    FormatError,
    ModelError,
    ShieldError,
    abridged,
    check_choice,
    listing,
    spelled,
)
from jaxshield.formats.atomic import replacing
from jaxshield.formats.common.limits import MAX_BYTES, MAX_ENTRIES, ParseError, check_limit
from jaxshield.formats.writing.omissions import warn_of_missing_memory_arcs
from jaxshield.formats.writing.preparation import prepare
from jaxshield.formats.writing.refusals import refusal
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.model.findings import left_entered
from jaxshield.model.markov import MarkovNetwork
from jaxshield.model.network import Network
from jaxshield.text import find_encoding, notify

FilePath = str | os.PathLike[str]

FORMATS = {
    ".bif": "bif",
    ".xmlbif": "xmlbif",
    ".bifxml": "xmlbif",
    ".xml": "xmlbif",
    ".net": "hugin",
    ".oobn": "hugin",
    ".xdsl": "xdsl",
    ".dne": "netica",
    ".dnet": "netica",
    ".uai": "uai",
    ".json": "native",
}
"""For each suffix, the name of its format's module in this package."""

CLOSED_FORMATS = {
    ".neta": "Netica also opens and saves .dne.",
    ".hkb": "Hugin also opens and saves .net.",
}
"""Suffixes of binary formats that are not documented, each with the advice to give."""

_XML = ("xmlbif", "xdsl")
"""The formats whose readers take bytes, and locate an error by its line instead of an offset."""
_FINDINGS_SHOWN = 12


def load(
    path: FilePath,
    *,
    findings: str | None = None,
    encoding: str | None = None,
    shield: str = "keep",
) -> Network | Any:
    """Read a model from a file: a `Network`, or whichever other kind it holds.

    A file with a decision or a utility gives an `InfluenceDiagram`.

    Args:
        path: the suffix chooses the format, and may be followed by `.gz`: `.bif`, `.xmlbif`,
            `.bifxml`, `.xml`, `.net`, `.xdsl`, `.dne`, `.uai` or `.json`.
        findings: "keep" or "drop" the file's findings, other than those of helper nodes. Without
            a choice they hold. But those entered in another tool may be a case left over, so they
            get a notice, and `fit` and tables with a column for their nodes are refused.
        encoding: such as "cp1250". By default UTF-8, UTF-16, UTF-32 and Windows-1252 are told
            apart, and XML is read as it declares.
        shield: "drop" reads a network made by `shield` as a plain one, with no guarantee.

    Raises:
        FormatError: with the file and line, if the file is damaged, is past a limit, or holds
            continuous nodes, or dynamic ones in a format other than XDSL.
        ShieldError: if the file holds a shield, and what that covers has been edited.

    Example:
        >>> with open("coin.bif", "w") as file:
        ...     print("variable Coin { type discrete [2] {heads, tails}; }", file=file)
        ...     print("probability (Coin) { table 0.6, 0.4; }", file=file)
        >>> coin = js.load("coin.bif")["Coin"]
        >>> coin.states, coin.table.tolist()
        (('heads', 'tails'), [0.6, 0.4])
    """
    model = read_model(path, findings, encoding, shield)
    announce_unconfirmed(path, model)
    return model


def read_model(
    path: FilePath, findings: str | None = None, encoding: str | None = None, shield: str = "keep"
) -> Any:
    """`load`, without the notice about unconfirmed findings."""
    if findings is not None:
        check_choice("findings", findings, ("keep", "drop"))
    check_choice("shield", shield, ("keep", "drop"))
    format = format_of(path)
    model = _read(path, _module(format).read, encoding, xml=format in _XML)
    if not isinstance(model, Network | InfluenceDiagram):
        return model
    if shield == "drop" and isinstance(model, Network):
        model = model.replace(shielded=None)
    if findings is not None and model.findings:
        kept = {n: x for n, x in model.findings.items() if findings == "keep" or n in model.helpers}
        model = model.replace(findings=kept, unconfirmed=())
    try:
        return model.checked()
    except ShieldError as error:
        raise ShieldError(f"{path}: {error}") from None


def announce_unconfirmed(path: FilePath, model: Any) -> None:
    """Give a notice of the findings that the file at `path` left entered, if the model has any."""
    if isinstance(model, Network | InfluenceDiagram) and model.unconfirmed:
        net = model if isinstance(model, Network) else model.skeleton
        notify("%s: %s", path, left_entered(net, "and every answer is given them"))


def load_evidence(path: FilePath) -> dict[str, int]:
    """Read a UAI evidence file (`.evid`) as `{name: label}`.

    As in a UAI model, the variables are named "0", "1", ... and their states are 0, 1, ...

    Example:
        >>> with open("case.evid", "w") as file:
        ...     print("2  0 1  3 0", file=file)
        >>> js.load_evidence("case.evid")
        {'0': 1, '3': 0}
    """
    return _read(path, _module("uai").read_evidence)


@collector_paused()
def save(
    model: Network | MarkovNetwork | DynamicNetwork | InfluenceDiagram,
    path: FilePath,
    *,
    allow_underflow: bool = False,
) -> None:
    """Write a model to a file, which is replaced in one step or not at all.

    JSON holds every model. The other formats refuse constraints. UAI holds Markov networks too, and
    all but BIF and UAI hold influence diagrams. A model that is saved in the format that it came
    from keeps its comments, equations and the like. What is left out, and what the user of another
    tool must know, such as findings to enter, is logged as a warning by the logger "jaxshield".

    Args:
        model: a network of any kind, or an influence diagram.
        path: the suffix chooses the format, as for `load`.
        allow_underflow: write a shielded network even though its findings are so improbable that
            other tools would round their probability to zero.

    Raises:
        FormatError: if the format cannot hold the model. Nothing is written then.

    Example:
        >>> rain = js.Node("Rain", ["yes", "no"], table=[0.2, 0.8], title="Rain overnight")
        >>> js.save(js.Network([rain]), "rain.dne")
        >>> js.load("rain.dne")["Rain"].title
        'Rain overnight'
    """
    module = _module(format := format_of(path))
    if not isinstance(model, Network | MarkovNetwork | DynamicNetwork | InfluenceDiagram):
        raise ModelError(
            f"save takes a network and then a path, not a {type(model).__name__}. "
            "For a result of shield or fit, pass its .network."
        )
    if model.traced:
        raise ModelError("A traced network has no values to save. Save it outside jit or grad.")
    model = model.checked()
    if format != "native":
        _check_exportable(model, path, format, allow_underflow)
    if format in ("native", "uai"):  # JSON holds any name, and UAI none, so neither has RULES.
        return _write(path, module.write(model))
    assert isinstance(model, Network | InfluenceDiagram)
    export = prepare(model, module.RULES)
    _write(path, module.write(export))
    export.omissions.warn(path)
    if isinstance(model, InfluenceDiagram):
        warn_of_missing_memory_arcs(model, path)
    if export.renamed:
        notify("%s spells some names and labels otherwise: %s.", path, abridged(export.renamed))
    findings = {n.name: n.finding for n in export.nodes.values() if n.finding is not None}
    if findings and not module.RULES.holds_findings:
        notify("After opening %s in another tool, enter the findings %s.", path, _listed(findings))


def _listed(findings: dict[str, str]) -> str:
    """Findings as text for a notice, cut short because a wide shield has hundreds."""
    shown = ", ".join(
        f"{name} = {state}" for name, state in islice(findings.items(), _FINDINGS_SHOWN)
    )
    rest = len(findings) - _FINDINGS_SHOWN
    return f"{shown} and {rest:,} more, which `jaxshield info` lists" if rest > 0 else shown


def _check_exportable(model: Any, path: FilePath, format: str, allow_underflow: bool) -> None:
    """Refuse a model that a format other than JSON cannot hold without changing its meaning."""
    if isinstance(model, InfluenceDiagram) and format in ("bif", "uai"):
        names = [node.name for node in (*model.decisions, *model.utilities)]
        follow = spelled("save decide(diagram).network", "pass --follow for a network")
        raise FormatError(
            f"{path} cannot hold decisions and utilities ({listing(names)}). Save the diagram as "
            f".dne, .xdsl, .net, .xmlbif or .json, or {follow}, which follows the best policy."
        )
    if isinstance(model, DynamicNetwork):
        steps = spelled("net.unroll(steps)", "some steps of it, with `convert --unroll N`,")
        raise FormatError(
            f"{path} cannot be written from a dynamic network. Save it as .json, or save {steps} "
            "in this format."
        )
    if sum(table.size for table in jax.tree.leaves(model)) > MAX_ENTRIES:
        raise FormatError(f"{path} would be past the {MAX_ENTRIES:,} numbers that load accepts.")
    if isinstance(model, MarkovNetwork):
        if format != "uai":
            raise FormatError(f"{path} cannot hold a Markov network. Save it as .uai or .json.")
        return
    if not len(model):
        raise FormatError(f"{path} cannot hold a network without nodes. Save it as .json.")
    if reason := refusal(model, path, allow_underflow):
        raise FormatError(f"{reason} A .json file holds the model as it is.")


def _compressed(path: FilePath) -> bool:
    return os.fspath(path).lower().endswith(".gz")


def format_of(path: FilePath) -> str:
    """The name of the format that a path's suffix chooses. Refuses a suffix that has none."""
    if not isinstance(path, str | os.PathLike):
        raise FormatError(f"Expected the path of a file, not a {type(path).__name__}.")
    suffix = "." + os.fspath(path).lower().removesuffix(".gz").rpartition(".")[2]
    if suffix in CLOSED_FORMATS:
        raise FormatError(f"{path} is in a closed format. {CLOSED_FORMATS[suffix]}")
    if suffix == ".dsc":
        raise FormatError(
            f"{path} is in MSBN's .dsc format, which is not supported. bnlearn and GeNIe also "
            "open it, and save .net."
        )
    if suffix not in FORMATS:
        raise FormatError(f"The suffix of {path} names no format. Use {listing(FORMATS)}.")
    return FORMATS[suffix]


def _module(format: str) -> ModuleType:
    """A format's module, imported on first use. Each has `read` and `write`, and most `RULES`."""
    return import_module(f"jaxshield.formats.{format}")


@collector_paused()
def _read(
    path: FilePath, parse: Callable[[Any], Any], encoding: str | None = None, *, xml: bool = False
) -> Any:
    """The result of `parse` on a file's content, with any `ParseError` given its path and line."""
    text = ""
    try:
        if xml and encoding is None:
            return parse(_bytes(path))
        return parse(text := _text(_bytes(path), encoding, path))
    except ParseError as error:
        line = max(error.at, 1) if xml else text.count("\n", 0, error.at) + 1
        raise FormatError(f"{path}, line {line}: {error}") from None


def _bytes(path: FilePath) -> bytes:
    """A file's content, decompressed in chunks so as to stop at the limit on its size."""
    chunks, size = [], 0
    try:
        with (gzip.open if _compressed(path) else open)(path, "rb") as file:
            while chunk := file.read(2**16):
                chunks.append(chunk)
                check_limit(size := size + len(chunk), MAX_BYTES, "bytes", 0)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ParseError(f"This is not a complete gzip file ({error}).") from None
    return b"".join(chunks)


def _text(data: bytes, encoding: str | None, path: FilePath) -> str:
    """The decoded content, with all line ends as in Unix."""
    if (codec := find_encoding(data, encoding)) is None:
        raise ParseError("This is not a text file. Save the model in a text format, as UTF-8.")
    try:
        text = data.decode(codec)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FormatError(
            f"{path}, line {line}: This is not {encoding or codec} text. Name the file's encoding "
            "with encoding=, or save it as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _write(path: FilePath, lines: Iterable[str]) -> None:
    data = "\n".join([*lines, ""]).encode()
    if len(data) > MAX_BYTES:
        raise FormatError(f"{path} would be past the {MAX_BYTES:,} bytes that load accepts.")
    with replacing(path) as file:
        file.write(gzip.compress(data, 6, mtime=0) if _compressed(path) else data)
