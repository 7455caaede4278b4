"""`shield` and `shield_many`: a network with constraints as an ordinary one."""

from collections.abc import Iterable, Mapping
from functools import partial
from numbers import Real
from typing import Any, Unpack, overload

from jaxshield.errors import ModelError, OptionError, check_choice, check_whole, listing
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.model.network import Network
from jaxshield.shielding.export.account import Shielded
from jaxshield.shielding.export.batch import ShieldedBatch
from jaxshield.shielding.export.nodes import network_of
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.zeros import SMALL
from jaxshield.shielding.separate import EXACT, SearchOptions, ShieldOptions, shield_separately
from jaxshield.shielding.stacked.batches import shield_stack
from jaxshield.shielding.stacked.tables import listed_title, read_stack, stack_of

METHODS = ("auto", "anti-factor", "anti-network", "hidden-state", "clique", "chain", "anti-nodes")

_FEWEST_STACKED = 8
"""The fewest networks of one structure in a list whose anti-networks are found as arrays."""

_SEARCH_OPTIONS = tuple(SearchOptions.__annotations__)


def shield(
    net: Network,
    method: str = "auto",
    *,
    tolerance: float = EXACT,
    seed: int = 0,
    **search: Unpack[SearchOptions],
) -> Shielded:
    """An ordinary network with the shielded distribution, for other tools or for inspection.

    Queries need no call to this: they shield constraints themselves.

    Args:
        method: "auto" takes the exact form of least plan cost for each group. Where there is none
            and the tolerance was loosened, it fits an anti-network. The other methods are
            "anti-factor", "anti-network", "hidden-state", "clique", "chain" and "anti-nodes".
        tolerance: the largest `.error` to accept, which is a relative error of the posteriors.
        seed: for the fitted methods.
        search: for "anti-network": `restarts`, the random starts for each group; `starts="random"`
            to skip the known solutions; `widen=False` to keep the clones at their original size.

    Returns:
        A `Shielded`. Its `.network` has helper nodes and findings in place of the constraints.

    Raises:
        ShieldError: no shield exists, or the method does not reach the tolerance.
        TooLarge: the method's tables would be too large.

    Example:
        >>> yn = ["yes", "no"]
        >>> keen = js.Node("Keen", yn, table=[0.3, 0.7])
        >>> ann = js.Node("Ann", yn, ["Keen"], table=[[0.8, 0.2], [0.2, 0.8]])
        >>> bob = js.Node("Bob", yn, table=[0.5, 0.5])
        >>> net = js.Network([keen, ann, bob], [js.at_least_one(["Ann", "Bob"], "yes")])
        >>> result = js.shield(net)
        >>> result.network.names
        ('Keen', 'Ann', 'Bob', 'constraint_1', 'shield_1')
        >>> round(float(js.marginals(result.network)["Keen", "yes"]), 6), result.error
        (0.3, 0.0)
    """
    return shield_many([net], method, tolerance=tolerance, seed=seed, **search)[0]


@overload
def shield_many(
    nets: Iterable[Network],
    method: str = "auto",
    *,
    tables: None = None,
    tolerance: float = EXACT,
    seed: int = 0,
    **search: Unpack[SearchOptions],
) -> list[Shielded]: ...


@overload
def shield_many(
    nets: Network,
    method: str = "auto",
    *,
    tables: Mapping[str, Any],
    tolerance: float = EXACT,
    seed: int = 0,
    **search: Unpack[SearchOptions],
) -> ShieldedBatch: ...


def shield_many(
    nets: Iterable[Network] | Network,
    method: str = "auto",
    *,
    tables: Mapping[str, Any] | None = None,
    tolerance: float = EXACT,
    seed: int = 0,
    **search: Unpack[SearchOptions],
) -> list[Shielded] | ShieldedBatch:
    """`shield` for each of many problems, with the fits of one shape solved as one batch.

    The options are those of `shield`. An error says which problem it is about.

    Args:
        nets: a list of networks, which gives a list of `Shielded`. With `tables`, one network.
        tables: `{name: array}` to use in place of those nodes' tables, each of the shape (problems,
            *parents' sizes, states). The result is then a `ShieldedBatch`. A frame, a Series, a
            DataArray or a list of labelled tables is read by its labels.

    Example:
        >>> yn = ["yes", "no"]
        >>> keen = js.Node("Keen", yn, table=[0.3, 0.7])
        >>> ann = js.Node("Ann", yn, ["Keen"], table=[[0.8, 0.2], [0.2, 0.8]])
        >>> bob = js.Node("Bob", yn, table=[0.5, 0.5])
        >>> net = js.Network([keen, ann, bob], [js.at_least_one(["Ann", "Bob"], "yes")])
        >>> batch = js.shield_many(net, tables={"Bob": np.array([[0.1, 0.9], [0.9, 0.1]])})
        >>> [round(float(js.marginals(each.network)["Ann", "yes"]), 3) for each in batch]
        [0.793, 0.397]
    """
    if isinstance(method, Mapping):
        raise ModelError("shield_many takes stacked tables by keyword: pass tables={name: array}.")
    options = _checked_options(method, tolerance, seed, search)
    if tables is not None:
        if isinstance(nets, list | tuple):
            raise ModelError("With tables=, shield_many takes one network, not a list.")
        stack = read_stack(network_of(nets, "shield_many"), tables)
        return shield_stack(stack, options)
    if isinstance(nets, Network | DynamicNetwork) or not isinstance(nets, Iterable):
        raise ModelError(
            "shield_many takes a list of networks, or one with tables=. For just one, call shield."
        )
    nets = list(nets)
    stack = stack_of(nets) if method == "anti-network" and len(nets) >= _FEWEST_STACKED else None
    if (
        stack
        and not stack.net.shielded
        and all(problem.volume <= SMALL for problem in Base.of(stack.net).problems)
    ):
        batch = shield_stack(stack, options)
        errors = enumerate(batch.errors.tolist())
        return [Shielded.later(partial(batch.__getitem__, n), error) for n, error in errors]
    title = listed_title if len(nets) > 1 else None
    return shield_separately(nets, title, options)


def _checked_options(
    method: str, tolerance: Any, seed: Any, search: SearchOptions
) -> ShieldOptions:
    check_choice("method", method, METHODS)
    if not (isinstance(tolerance, Real) and float(tolerance) >= 0):
        raise OptionError(f"tolerance must be a number from 0 up, such as 1e-6, not {tolerance!r}.")
    seed = check_whole("seed", seed)
    if unknown := search.keys() - (_SEARCH_OPTIONS if method == "anti-network" else ()):
        raise OptionError(
            f"{listing(sorted(unknown))}: no such option for method={method!r}. All methods take "
            f"'tolerance' and 'seed', and 'anti-network' also {listing(_SEARCH_OPTIONS)}."
        )
    return ShieldOptions(method, float(tolerance), seed, search)
