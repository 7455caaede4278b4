"""What a scan is given, and what it gives back."""

from typing import Any, Literal, NamedTuple

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.kernels.arithmetic import WideValue
from jaxshield.engine.types import Scope
from jaxshield.tracing import Array

ABSENT = -1
"""In `SliceRoles.columns`, a column of the codes that the slice does not read."""

ScanKind = Literal["mass", "smooth", "filter", "derivatives", "counts", "max", "sample", "simulate"]
"""What to compute beside each sequence's log mass.

- "mass": nothing else.
- "smooth", "filter": the outputs' marginals, given all steps or the steps so far.
- "derivatives": the gradient of the weighted sum of the log masses, by the graphs' values.
- "counts": that gradient times the values, which gives the expected counts of EM.
- "max", "sample": the outputs' most probable states, or a draw from their posterior.
- "simulate": a draw without evidence, each step given the states of the one before.
"""

PATHS = ("max", "sample", "simulate")
"""The kinds whose result is a state of each output at each step."""
GRADIENTS = ("derivatives", "counts")
"""The kinds whose result is laid out like the graphs' values."""


class SliceRoles(NamedTuple):
    """Which of a slice's variables are observed, passed on, and asked for.

    Attributes:
        columns: the variable of each column of the codes, or `ABSENT`.
        sliced: the columns' variables that have no blanks and no soft factor, so that their codes
            can index the tables. They are never among the variables below.
        soft: the variable of each soft factor (a likelihood).
        logs: for each soft factor, whether it comes as logarithms.
        past: the interface of the step before. These variables have no tables in this slice.
        future: this slice's interface: the same nodes one step later, in the same order.
        outputs: the variables to answer for.
        maximised: for "max", the outputs and any other variables that are not summed out.
    """

    columns: Scope
    sliced: frozenset[int]
    soft: Scope
    logs: tuple[bool, ...]
    past: Scope
    future: Scope
    outputs: Scope
    maximised: Scope = ()


class Slice(NamedTuple):
    """The factors of one time step, and the roles of their variables."""

    graph: FactorGraph
    """No two factors share values, unless those are traced."""
    roles: SliceRoles


class ScanEvidence(NamedTuple):
    """The evidence of all sequences, as arrays.

    Attributes:
        codes: state positions, (sequences, steps, columns), with -1 for a blank.
        soft: the soft factors side by side, (sequences, steps, entries). No entry is above 1.
        lengths: the number of steps in each sequence, (sequences,).
        start: to continue earlier filtering, the distribution of the interface before the first
            step, (sequences, *states).
        resumed: if there is both a slice for step 0 and a `start`, which sequences continue from
            the latter, (sequences,). They skip step 0.
        weights: what each sequence counts for in a sum of derivatives, (sequences,).
        seed: for sampling, two random 32-bit words.
    """

    codes: Array
    soft: Array
    lengths: Array
    start: WideValue | None = None
    resumed: Array | None = None
    weights: Array | None = None
    seed: Array | None = None


class ScanResult(NamedTuple):
    """The result of a scan.

    Attributes:
        log_mass: (sequences,). -inf where a sequence is impossible; all else is then meaningless.
        possible: how many of each sequence's steps have a probability above 0.
        last: the distribution of the interface after the last step, (sequences, *states).
        values: the outputs' marginals end to end or their states, (sequences, steps, entries),
            meaningless past a sequence's end. For derivatives, an array for each slice that is laid
            out like its graph's values.
    """

    log_mass: Array
    possible: Array
    last: WideValue
    values: Any
