"""Which cells mean "not observed"."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxshield.errors import OptionError
from jaxshield.model.labels import TRUTH_VALUES, LabelIndex, as_label, is_missing, one_or_many

_SPREADSHEET_ERRORS = "#n/a #na #div/0! #value! #ref! #name? #num! #null! #spill! #calc!"
_IN_ANY_CASE = frozenset(["?", "*", "n/a", "<na>", "\\n", *_SPREADSHEET_ERRORS.split()])
"""The marks for a blank that match in any letter case."""
_TYPED = frozenset(["?", "*", "na", "n/a", "#n/a", "nan"])
"""The marks that are also accepted for the value of a single case."""
_REGIONS = frozenset(["EU", "EMEA", "APAC", "LATAM"])
"""States beside which NA is likely to mean North America."""
_AS_SPELLED = frozenset(["NA", "na", "NaN", "nan", "NAN", "NaT", "NULL", "null"])
"""The marks for a blank that match only as spelled here. Na, Nan, Nat and Null are names."""


def is_empty(value: Any) -> bool:
    """Whether a cell holds nothing, and so is blank whatever the options."""
    return not value.strip() if isinstance(value, str) else is_missing(value)


def is_blank_word(value: Any) -> bool:
    """Whether a cell holds one of the marks that programs and people write for a blank."""
    if not isinstance(value, str):
        return False
    return (text := value.strip()) in _AS_SPELLED or text.lower() in _IN_ANY_CASE


def is_typed_blank(word: str) -> bool:
    """Whether a mark for a blank is one that a person would give as the value of one case."""
    return word.strip().lower() in _TYPED


def may_be_state(word: str, states: Sequence[Any]) -> bool:
    """Whether a mark for a blank resembles the states: * among ** and ***, NA among EU and US."""
    others = [str(state).strip() for state in states]
    if not word.isalpha():
        return len(word) == 1 and any(set(other) == {word} for other in others)
    if any(other.lower() == word.lower() for other in others):
        return True
    if len(word) > 2 or not others:
        return False
    pairs = [o for o in others if len(o) == 2 and o.isalpha() and o.lower() not in TRUTH_VALUES]
    codes = sum(map(str.isupper if word.isupper() else str.islower, pairs))
    return 2 * codes >= len(others) or not _REGIONS.isdisjoint(others)


def is_named(value: Any, blanks: Sequence[Any]) -> bool:
    """Whether a cell is among the caller's `blanks`. Letter case counts: NA is not Na."""
    text = str(as_label(value)).strip()
    return any(
        text == blank.strip() if isinstance(blank, str) else LabelIndex([blank]).find(value) == 0
        for blank in blanks
    )


def blanks_by_column(blanks: Any, names: Sequence[Any]) -> dict[Any, tuple[Any, ...]]:
    """The option `blanks`, as `{column: values}` for the columns that it covers."""
    if blanks is None:
        return {}
    if not isinstance(blanks, Mapping):
        return dict.fromkeys(names, _labels(blanks))
    index, found = LabelIndex(names), {}
    for name, values in blanks.items():
        if (position := index.find(name)) is None:
            raise OptionError(f"blanks= names {name!r}, which is no column. {index.advice(name)}")
        found[names[position]] = _labels(values)
    return found


def _labels(values: Any) -> tuple[Any, ...]:
    return tuple(map(as_label, one_or_many(values)))
