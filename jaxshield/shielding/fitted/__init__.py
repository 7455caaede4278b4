"""Shields that are fitted: anti-networks, and hidden states for counts without a closed form.

`choice` gives each group one of three fits, which all use the loop in `descent`:

    cloned    small groups, on all states; `layouts` has its shapes and `search` its restarts
    mixture   a single count, on the states of `count_samples`
    wide      any other group, on the states of `draws`, seen through `features`; it widens
              a product (`parts`) of `terms`, `sums` and `chains`

`assessment` measures the error of a fit on sampled states.
"""

from jaxshield.shielding.fitted.choice import (
    anti_networks,
    automatic,
    hidden_states,
    sampled_log_kept,
)
from jaxshield.shielding.fitted.cloned import AntiNetworks
from jaxshield.shielding.fitted.search import Search

__all__ = [
    "AntiNetworks",
    "Search",
    "anti_networks",
    "automatic",
    "hidden_states",
    "sampled_log_kept",
]
