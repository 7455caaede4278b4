"""The names and states of a model, and finding them from what a user wrote."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from jaxshield.errors import EvidenceError, JaxShieldError, ModelError
from jaxshield.model.bands import NumericStates, bands_of
from jaxshield.model.labels import AnyOf, Label, LabelIndex


class Variables(Mapping[str, tuple[Label, ...]]):
    """A model's `{name: states}`, with the variables numbered in their declared order.

    Attributes:
        states: the mapping itself.
        names, sizes: for each variable, its name and its number of states.
        numbers: `{name: number}`, for names that are spelled exactly.
    """

    def __init__(self, states: Mapping[str, tuple[Label, ...]]) -> None:
        self.states = states
        self.names = tuple(states)
        self.sizes = tuple(map(len, states.values()))
        self.numbers = {name: number for number, name in enumerate(self.names)}

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __getitem__(self, name: str) -> tuple[Label, ...]:
        return self.states[name]

    @cached_property
    def _key(self) -> str:
        # repr keeps the label True apart from the label 1.
        numeric = [(n, s.key) for n, s in self.states.items() if type(s) is NumericStates]
        return repr((self.states, numeric))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, Variables) else self.states == other

    @cached_property
    def name_index(self) -> LabelIndex:
        """Finds a variable's number from its name in any spelling."""
        return LabelIndex(self.names)

    @cached_property
    def state_indexes(self) -> list[LabelIndex]:
        """For each variable, the index of its states. Variables with equal states share one."""
        shared: dict[str, LabelIndex] = {}
        return [
            shared.get(key := repr(states) + (states.key if type(states) is NumericStates else ""))
            or shared.setdefault(key, LabelIndex(states))
            for states in self.states.values()
        ]

    def number(self, name: Any, error: type[JaxShieldError] = ModelError) -> int:
        """The number of the variable that `name` stands for."""
        number = self.name_index.find(name)
        if number is None:
            raise error(f"The model has no node {name!r}. {self.name_index.advice(name)}")
        return number

    def is_banded(self, name: Any) -> bool:
        """Whether `name` stands for a variable whose states are bands."""
        number = self.name_index.find(name)
        return number is not None and bands_of(self.states[self.names[number]]) is not None

    def select(self, names: Any) -> tuple[int, ...]:
        """The numbers of a name or of a list of names, in the order given. None has none."""
        if names is None:
            return ()
        if isinstance(names, str) or not isinstance(names, Iterable):
            return (self.number(names),)
        return tuple(map(self.number, names))

    def code(self, number: int, label: Any, error: type[JaxShieldError] = EvidenceError) -> int:
        """The position of the state of a variable that a label or a number stands for."""
        index, name = self.state_indexes[number], self.names[number]
        if isinstance(label, AnyOf):
            code, *others = self.codes(number, label, error)
            if others:
                raise error(f"{label!r} names several states of {name!r}. Name just one here.")
        elif (code := index.match(label)) is None:
            raise error(f"{label!r} {index.fault(label, name)}")
        return code

    def codes(
        self, number: int, label: Any, error: type[JaxShieldError] = EvidenceError
    ) -> list[int]:
        """As `code`, for `one_of(labels)` too: the positions in order, each once."""
        labels = label.labels if isinstance(label, AnyOf) else [label]
        return sorted({self.code(number, each, error) for each in labels})
