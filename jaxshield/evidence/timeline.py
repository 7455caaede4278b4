"""The labels of sequences and of their steps, which results carry on."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxshield.segments import starts_of

if TYPE_CHECKING:
    import pandas as pd


class RowPlaces(NamedTuple):
    """The sequence and the step of each row of a table, and the rows' index as `labels`.

    `array[sequences, steps]` takes the rows out of an array over time.
    """

    sequences: np.ndarray
    steps: np.ndarray
    labels: "pd.Index"


class Timeline(NamedTuple):
    """The labels of sequences and of their steps. Without labels, both are numbered from 0."""

    labels: "pd.Index | None" = None
    """The label of each sequence."""
    times: "pd.Index | None" = None
    """The time of each step of each sequence, end to end."""
    starts: np.ndarray | None = None
    """Where each sequence begins in `times`."""
    source: RowPlaces | None = None
    """The rows of the pandas frame that was read, in its order and with its index."""

    def every_step(self, lengths: np.ndarray) -> RowPlaces:
        """All steps in order, blank ones too, with an index of (sequence, time)."""
        import pandas as pd

        sequences, steps = places_of_steps(lengths)
        labels = pd.RangeIndex(len(lengths)) if self.labels is None else self.labels
        times = pd.Index(steps)
        if self.times is not None and self.starts is not None:
            times = self.times[self.starts[sequences] + steps]
        names = [labels.name or "sequence", times.name or "time"]
        index = pd.MultiIndex.from_arrays([labels.to_flat_index()[sequences], times], names=names)
        return RowPlaces(sequences, steps, index)

    def rows(self, lengths: np.ndarray) -> RowPlaces:
        """The rows of a result as a table: those of the frame that was read, else every step."""
        return self.source or self.every_step(lengths)

    def take(self, chosen: Any, start: int) -> "Timeline":
        """The timeline of the sequences `chosen`, from the step `start` on."""
        labels = None if self.labels is None else self.labels[chosen]
        return Timeline(
            labels, self.times, None if self.starts is None else self.starts[chosen] + start
        )


def places_of_steps(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sequence and the step of each row, for sequences that are laid end to end."""
    sequences = np.repeat(np.arange(len(lengths)), lengths)
    return sequences, np.arange(len(sequences)) - starts_of(lengths)[sequences]
