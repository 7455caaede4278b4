"""One row of the sweep: a public call, and how to make its input at any size."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import jaxshield as js


class Entry(NamedTuple):
    """A call whose necessary work is at most proportional to the size of its input.

    Attributes:
        name: The public name, such as "fit", "Network.with_arc" or "jaxshield query".
        variant: What sets this entry apart from others of that name.
        unit: What the size counts.
        usual: The middle one of the three sizes.
        prepare: Makes an input of a size, untimed, and returns the call to time.
    """

    name: str
    variant: str
    unit: str
    usual: int
    prepare: Callable[[int], Callable[[], Any]]

    @property
    def sizes(self) -> list[int]:
        return [max(4, self.usual // 100), self.usual, 10 * self.usual]


def entry(
    title: str,
    usual: int,
    unit: str,
    arguments: Callable[[int], Sequence[Any]],
    call: Callable[..., Any] | None = None,
    **options: Any,
) -> Entry:
    """An entry that times a public name on `arguments(size)` and `options`.

    Args:
        title: The name, and after a space the variant. A member such as "Network.with_arc" is
            looked up on the first argument; an attribute is only read.
        call: What to time in place of the name itself, such as its gradient under `jax.jit`.
    """
    name, _, variant = title.partition(" ")
    owner, _, member = name.rpartition(".")

    def prepare(size: int) -> Callable[[], Any]:
        is_member = owner not in ("", "learn")
        function = call or (partial(_use_member, member) if is_member else attrgetter(name)(js))
        return partial(function, *arguments(size), **options)

    return Entry(name, variant, unit, usual, prepare)


def _use_member(name: str, owner: Any, /, *arguments: Any, **options: Any) -> Any:
    member = getattr(owner, name)
    return member(*arguments, **options) if callable(member) else member
