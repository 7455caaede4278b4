"""Write reference.md from the signatures and docstrings of the public names."""

import inspect
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import jaxshield as js

PAGE = Path(__file__).with_name("reference.md")

BUILT_BY_USERS = (
    *("Cases", "Constraint", "Likelihood", "MarkovNetwork", "Network", "NetworkClassifier"),
    *("Decision", "DynamicNetwork", "InfluenceDiagram", "Node", "Options", "Sequences", "Utility"),
)
"""Every other class is an error or a result, whose constructor is of no use to a reader."""


def is_result(thing: Any) -> bool:
    made = inspect.isclass(thing) and thing.__name__ not in BUILT_BY_USERS
    return made and not issubclass(thing, Exception)


def signature(thing: Any) -> str:
    if inspect.isclass(thing) and thing.__name__ not in BUILT_BY_USERS:
        return ""
    parameters = inspect.signature(thing).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return re.sub(
        r"\b(\d+?)(0{6,})\.0\b", lambda m: f"{m[1]}e{len(m[2])}", str(inspect.Signature(plain))
    )


def members(result: type) -> str:
    """A list of the methods and properties that a result class defines and documents."""
    lines = []
    for name, member in vars(result).items():
        computed = isinstance(member, property | cached_property)
        if not name.startswith("_") and (computed or inspect.isfunction(member)) and member.__doc__:
            call = "" if computed else re.sub(r"^\(self(, )?", "(", signature(member))
            summary = " ".join(inspect.cleandoc(member.__doc__).split("\n\n")[0].split())
            lines.append(f"- `.{name}{call}`: {summary}\n")
    return "".join(["\n**Members**\n\n", *lines]) if lines else ""


def entry(name: str, thing: Any) -> str:
    """A docstring as Markdown, with its indented sections as lists."""
    text = inspect.getdoc(thing) or ""
    text = re.sub(r"^(Args|Attributes|Returns|Raises|Example):\n", r"**\1**\n\n", text, flags=re.M)
    text = re.sub(r"^    (\w+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.M)
    text = re.sub(r"^    >>> (.*?)(  # doctest.*)?$", r"`\1`", text, flags=re.M)
    text = re.sub(r"^ {4,}", lambda indent: "  " * (len(indent[0]) > 4), text, flags=re.M)
    listed = members(thing) if is_result(thing) else ""
    return f"## {name}\n\n`js.{name}{signature(thing)}`\n\n{text}\n{listed}"


def public() -> dict[str, Any]:
    """Every public function and class, by the name that follows `js.`."""
    names = [name for name in [*js.__all__, "NetworkClassifier"] if name != "learn"]
    things = {name: getattr(js, name) for name in sorted(names, key=str.lower)}
    return things | {f"learn.{name}": getattr(js.learn, name) for name in js.learn.__all__}


def reference() -> str:
    head = "# Reference\n\nMade from the docstrings by `python docs/make_reference.py`.\n"
    return "\n".join([head, *(entry(*item) for item in public().items())])


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
