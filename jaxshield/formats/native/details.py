"""The JSON form of `Details`. Keys at their defaults are left out."""

from dataclasses import fields as dataclass_fields
from typing import Any

from jaxshield.formats.syntax.words import point
from jaxshield.model.details import Details, Part, Source, details_of


def details_fields(owner: object) -> dict[str, Any]:
    """The details of a node or a network."""
    details = details_of(owner)
    fields = {field.name: getattr(details, field.name) for field in dataclass_fields(details)}
    if source := details.source:
        fields["source"] = _given(source._asdict() | {"parts": _part_fields(source.parts)})
    return _given(fields)


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields that are not empty."""
    return {key: value for key, value in fields.items() if value not in (None, (), [], {})}


def _part_fields(parts: tuple[Part, ...]) -> list[dict[str, Any]]:
    return [
        _given(p._asdict() | {"attributes": dict(p.attributes), "parts": _part_fields(p.parts)})
        for p in parts
    ]


def read_details(fields: Any) -> Details | None:
    """The details that `details_fields` gave."""
    if fields is None:
        return None
    source = fields.pop("source", None)
    return Details(**fields, source=None if source is None else _source(**source))


def _source(
    *, parts: Any = (), states: Any = (), parents: Any = (), position: Any = None, **texts: Any
) -> Source:
    source = Source(
        **{key: str(text) for key, text in texts.items()},
        parts=tuple(_part(**part) for part in parts),
        states=tuple(states),
        parents=tuple(map(str, parents)),
        position=point(position),
    )
    hash(source)  # Refuses a list among the states.
    return source


def _part(*, key: Any, text: Any = None, attributes: Any = None, parts: Any = ()) -> Part:
    pairs = tuple((name, str(value)) for name, value in (attributes or {}).items())
    inner = tuple(_part(**part) for part in parts)
    return Part(str(key).strip(), None if text is None else str(text), pairs, inner)
