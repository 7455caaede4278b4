"""Learning structure from data: the names of `jaxshield.learn`."""

from jaxshield.learn.columns import read_cases
from jaxshield.learn.comparison import Comparison, Score, compare
from jaxshield.learn.hidden import add_hidden, merge_hidden
from jaxshield.learn.loops import remove_loops
from jaxshield.learn.measures import Dependence, dependence
from jaxshield.learn.revision import Revision, Step
from jaxshield.learn.selection import select_nodes
from jaxshield.learn.structures import (
    dependency_network,
    naive_bayes,
    spanning_tree,
    tree_augmented,
)

__all__ = [
    "Comparison",
    "Dependence",
    "Revision",
    "Score",
    "Step",
    "add_hidden",
    "compare",
    "dependence",
    "dependency_network",
    "merge_hidden",
    "naive_bayes",
    "read_cases",
    "remove_loops",
    "select_nodes",
    "spanning_tree",
    "tree_augmented",
]
