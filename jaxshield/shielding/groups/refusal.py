"""The refusals of a group that is too large, with the remedies that only a group has."""

from collections.abc import Sequence

from jaxshield.errors import Intractable, spelled


def no_exact_shield(cause: str, limits: Sequence[str] = ()) -> Intractable:
    """For a group whose f is within reach for each state of its causes, but not for all."""
    error = Intractable(cause, limits)
    error.futile = ("nodes",)
    fitted = spelled(
        "js.shield(net, tolerance=0.1).network", "from `jaxshield shield --tolerance 0.1`"
    )
    error.remedies = {
        "fitted": f"query the fitted shield {fitted}",
        "method": 'estimate marginals with method="sampling"',
        "evidence": "observe more of the causes",
        "condition": "allow the side effect with js.condition(net)",
    }
    return error


def no_exact_counts(cause: str, limits: Sequence[str]) -> Intractable:
    """For a group whose rules are past the limits even with all its causes known."""
    error = Intractable(cause, limits, final=True)
    error.futile = ("nodes", "evidence", "method")
    error.remedies = {
        "model": "use fewer counts or labels on the same nodes, or lower bounds",
        "condition": "approximate, side effect included, with "
        'js.marginals(js.condition(net), method="loopy")',
    }
    return error
