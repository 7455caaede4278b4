"""Messages about a network's findings, above all those that a file left entered.

Netica saves whatever case was last entered. Such findings hold, as they do there, but are
*unconfirmed* until the caller has chosen to keep or drop them.
"""

from collections.abc import Collection

from jaxshield.display import clip
from jaxshield.errors import EvidenceError, ModelError
from jaxshield.model.markov import MarkovNetwork
from jaxshield.model.network import Network

CHOICE = 'Load the file with findings="drop" to clear them, or findings="keep" if they always hold.'

_MOST_SHOWN = 12
"""The most findings that one message lists."""


def shown_findings(model: Network | MarkovNetwork, names: Collection[str] | None = None) -> str:
    """The findings on `names` as text, or "" if there are none. By default all but the helpers'."""
    if not isinstance(model, Network) or not model.structure.findings:
        return ""
    if names is None:
        names = model.findings.keys() - model.helpers
    pairs = [(name, label) for name, label in model.findings.items() if name in names]
    shown = ", ".join(f"{clip(name)}={clip(label)}" for name, label in pairs[:_MOST_SHOWN])
    return f"{shown} and {len(pairs) - _MOST_SHOWN:,} more" if pairs[_MOST_SHOWN:] else shown


def given_findings(findings: str) -> list[str]:
    """The line that ends a printed answer, given the text from `shown_findings`. [] for none."""
    return [f"Given the findings {findings}"] if findings else []


def blame_findings(model: Network | MarkovNetwork, names: Collection[str] | None = None) -> str:
    """Sentences that name the findings, to end an error that they may have caused. May be empty."""
    if not (shown := shown_findings(model, names)):
        return ""
    advice = f" {CHOICE}" if isinstance(model, Network) and model.unconfirmed else ""
    return f" The network has the findings {shown}.{advice}"


def left_entered(net: Network, consequence: str, names: Collection[str] | None = None) -> str:
    """A message that names unconfirmed findings, their `consequence` and the remedy."""
    shown = shown_findings(net, net.unconfirmed if names is None else names)
    return f"The model's file has the findings {shown} entered, {consequence}. {CHOICE}"


def refuse_unconfirmed(net: Network, what: str) -> None:
    """Refuse unconfirmed findings in `what`, a call that fits tables, which they would bias."""
    if net.unconfirmed:
        raise ModelError(left_entered(net, f"so {what} would take them to hold in every case"))


def refuse_columns(model: Network | MarkovNetwork, columns: Collection[int]) -> None:
    """Refuse a table of cases that has a column for a node whose finding is unconfirmed."""
    if not isinstance(model, Network) or not model.unconfirmed:
        return
    if names := model.unconfirmed.intersection(model.names[number] for number in columns):
        consequence = "which would override blanks in the table and clash with its other states"
        raise EvidenceError(left_entered(model, consequence, names))
