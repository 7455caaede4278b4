"""A progress bar for long work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(
    total: int | None, wanted: bool | None, seconds: float = 60.0, unit: str = "row"
) -> Iterator[Callable[[int], object]]:
    """Show a progress bar for a block of code, and yield the function that advances it.

    Args:
        total: the number of units of work, or None if it is not known.
        wanted: True always shows the bar and False never does. None shows it on a terminal, once
            the work has taken two seconds.
        seconds: a guess at the time needed. For short work tqdm is not even imported.
    """
    if wanted is False or (wanted is None and seconds < 0.5):
        yield lambda _: None
        return
    from tqdm import tqdm

    disable, delay = (False, 0) if wanted else (None, 2)
    with tqdm(total=total, unit=unit, disable=disable, delay=delay, leave=bool(wanted)) as bar:
        yield bar.update
