"""Write reference.md from the signatures and docstrings of the public names."""

import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path
from typing import Any

import jaxshield as js

PAGE = Path(__file__).with_name("reference.md")

HEAD = """# Reference

Every public name, from its docstring. The examples follow `import jaxshield as js` and
`import numpy as np`. `python docs/make_reference.py` makes this page.
"""

BUILT_BY_USERS = (
    *("Bands", "Cases", "Constraint", "Decision", "Details", "DynamicNetwork"),
    *("InfluenceDiagram", "Likelihood", "MarkovNetwork", "Network", "NetworkClassifier", "Node"),
    *("Options", "Sequences", "Utility"),
)
"""Every other class is an error or a result, whose constructor is of no use to a reader."""

HOOKS = ("tree_flatten", "tree_unflatten", "sheet", "sheets")
"""The methods through which JAX and printing use a class. No user calls them."""

_EXAMPLE = re.compile(r"(^    >>> .*\n?(?:^    .*\n?)*)", re.MULTILINE)


def public() -> dict[str, Any]:
    """Every public function and class, by the name that follows `js.`."""
    names = [name for name in [*js.__all__, "NetworkClassifier"] if name != "learn"]
    things = {name: getattr(js, name) for name in sorted(names, key=str.lower)}
    return things | {f"learn.{name}": getattr(js.learn, name) for name in js.learn.__all__}


def kind_of(thing: Any) -> str:
    if not inspect.isclass(thing):
        return "Functions"
    if thing.__name__ in BUILT_BY_USERS:
        return "Models, evidence and options"
    return "Errors" if issubclass(thing, Exception) else "Results"


def signature(function: Any) -> str:
    """Without annotations or `self`, and with 1e9 for 1000000000.0."""
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return re.sub(
        r"\b(\d+?)(0{6,})\.0\b", lambda m: f"{m[1]}e{len(m[2])}", str(inspect.Signature(plain))
    )


def markdown(docstring: str) -> str:
    """A docstring with its indented sections as lists, and its examples as blocks of code."""
    parts = _EXAMPLE.split(docstring)
    for at, text in enumerate(parts):
        if at % 2:
            text = f"```pycon\n{textwrap.dedent(text).rstrip()}\n```\n"
        else:
            text = re.sub(r"^([A-Z][a-z]+):\n", r"**\1**\n\n", text, flags=re.M)
            text = re.sub(r"^    (\w+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.M)
            text = re.sub(r"^ {4,}", lambda indent: "  " * (len(indent[0]) > 4), text, flags=re.M)
        parts[at] = text
    return "".join(parts).rstrip()


def members(kind: type) -> dict[str, Any]:
    """The public methods and properties that a class has from jaxshield, inherited ones too."""
    found = {}
    for base in kind.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("jaxshield") else ():
            computed = isinstance(member, property | cached_property)
            if (computed or inspect.isfunction(member)) and name[0] != "_" and name not in HOOKS:
                found.setdefault(name, member)
    return found


def listed_attributes(text: str) -> list[str]:
    """The names under "Attributes" in the Markdown of a docstring."""
    section = text.partition("**Attributes**")[2].partition("\n**")[0]
    return re.findall(r"\w+", " ".join(re.findall(r"^- `(.*?)`", section, re.M)))


def member_sections(name: str, kind: type, described: str) -> list[str]:
    """Properties, unless `described` lists them, and short methods as a list. Then the others."""
    listed, sections = [], []
    attributes = listed_attributes(described)
    for attribute, member in members(kind).items():
        text, method = inspect.cleandoc(member.__doc__ or ""), inspect.isfunction(member)
        call = signature(member) if method else ""
        if text.startswith("For internal use"):
            continue
        if re.search(r"^[A-Z][a-z]+:$", text, re.M):
            sections += [f"### {name}.{attribute}", f"`.{attribute}{call}`", markdown(text)]
        elif text and (method or attribute not in attributes):
            listed.append(f"- `.{attribute}{call}`: {' '.join(text.split())}")
    return ["**Members**", "\n".join(listed)] * bool(listed) + sections


def entry(name: str, thing: Any) -> str:
    called = not inspect.isclass(thing) or name in BUILT_BY_USERS
    text = markdown(inspect.getdoc(thing) or "")
    parts = [f"## {name}", f"`js.{name}{signature(thing) if called else ''}`", text]
    if inspect.isclass(thing):
        bases = [base.__name__ for base in thing.__bases__ if base.__name__ in js.__all__]
        parts[1] += "".join(f", a kind of [{base}](#{base.lower()})" for base in bases)
        parts += member_sections(name, thing, text)
    return "\n\n".join(parts) + "\n"


def index(things: dict[str, Any]) -> str:
    """Links by kind. A heading that differs from an earlier one only in case gets "-1"."""
    links, anchors = {}, []
    for name, thing in things.items():
        anchors.append(anchor := name.lower().replace(".", ""))
        link = f"[{name}](#{anchor}{'-1' * (anchors.count(anchor) - 1)})"
        links.setdefault(kind_of(thing), []).append(link)
    return "".join(f"- **{kind}:** {', '.join(links[kind])}\n" for kind in sorted(links))


def reference() -> str:
    things = public()
    return "\n".join([HEAD, index(things), *(entry(*item) for item in things.items())])


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
