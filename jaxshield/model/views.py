"""A node's table as a labelled pandas frame."""

from typing import Any

import numpy as np
import pandas as pd

from jaxshield.display import one_line, short_probability
from jaxshield.errors import ModelError
from jaxshield.model.expansion import full_table
from jaxshield.model.network import Network
from jaxshield.tracing import is_traced


class TableFrame(pd.DataFrame):
    """A frame of probabilities that prints rare ones in full. pandas would show 0.99999997 as 1."""

    def __repr__(self) -> str:
        with pd.option_context("display.float_format", _text):
            return repr(self._shown())

    def _repr_html_(self) -> Any:
        with pd.option_context("display.float_format", _text, "display.html.use_mathjax", False):
            return self._shown()._repr_html_()

    def _shown(self) -> pd.DataFrame:
        # The node's name is only shown, so that a node of another name takes the frame too.
        name = self.attrs.get("node")
        return pd.DataFrame(self).rename_axis(columns=name and one_line(name))


def _text(value: float) -> str:
    return short_probability(value, 6)


def table_frame(net: Network, name: str) -> pd.DataFrame:
    """`Network.table`."""
    node = net[name]
    if node.table is None:
        raise ModelError(f"Node {node.name!r} has no table. Give it one, or learn it with fit().")
    table = full_table(node, net.variables, f"For its parameters, see net[{node.name!r}].table.")
    if is_traced(table):
        raise ModelError(f"A frame cannot be traced. Use net[{node.name!r}].table.")
    levels = [pd.Index(list(net.variables[parent]), name=parent) for parent in node.parents]
    index = pd.MultiIndex.from_product(levels) if levels[1:] else (levels or [pd.Index([""])])[0]
    frame = TableFrame(np.array(table).reshape(len(index), -1), index, list(node.states))
    frame.attrs["node"] = node.name
    return frame
