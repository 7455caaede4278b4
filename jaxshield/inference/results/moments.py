"""Which nodes are shown with a mean and a standard deviation, and how those are written."""

import math

from jaxshield.inference.results.beliefs import Marginals
from jaxshield.model.bands import bands_of, given_values, values_of
from jaxshield.model.labels import Label


def is_measured(states: tuple[Label, ...]) -> bool:
    """Whether a node was given numbers: values, or bands that all have a middle."""
    given = bands_of(states) is not None or given_values(states) is not None
    return given and values_of(states) is not None


def is_numeric(states: tuple[Label, ...]) -> bool:
    """Whether a node has a mean worth showing.

    That of a node with just two numbers as labels, such as 0 and 1, would only repeat a
    probability.
    """
    return is_measured(states) or (len(states) > 2 and values_of(states) is not None)


def moments_text(beliefs: Marginals, name: str) -> str:
    """Such as "mean 115.2, sd 12.4", for one case. A small deviation adds digits to the mean."""
    mean, spread = beliefs.mean(name).item(), beliefs.std(name).item()
    size = math.log10(abs(mean)) if abs(mean) > 0 else 0
    digits = max(size - math.log10(spread) + 2 if spread > 0 else 0, size + 1, 4)
    if abs(mean) < 1e-12 * spread:
        mean = 0.0
    return f"mean {mean:z.{int(min(digits, 10))}g}, sd {float(f'{spread:.3g}'):g}"
