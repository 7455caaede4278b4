"""Learning from data. The names here, `js.learn.*`, learn structure; `js.fit` learns tables."""

from jaxshield.learn.structure.builders import (
    dependency_network,
    naive_bayes,
    spanning_tree,
    tree_augmented,
)
from jaxshield.learn.structure.comparison import Comparison, Score, compare
from jaxshield.learn.structure.measures import Dependence, dependence
from jaxshield.learn.structure.reading.discretizing import discretize
from jaxshield.learn.structure.reading.states import read_cases
from jaxshield.learn.structure.revising.hidden import add_hidden, merge_hidden
from jaxshield.learn.structure.revising.loops import remove_loops
from jaxshield.learn.structure.revising.revision import Revision, Step
from jaxshield.learn.structure.revising.selection import select_nodes
from jaxshield.learn.structure.searching.equivalence import distance
from jaxshield.learn.structure.searching.search import score, search
from jaxshield.learn.structure.searching.strength import ArcStrength, arc_strength

__all__ = [
    "ArcStrength",
    "Comparison",
    "Dependence",
    "Revision",
    "Score",
    "Step",
    "add_hidden",
    "arc_strength",
    "compare",
    "dependence",
    "dependency_network",
    "discretize",
    "distance",
    "merge_hidden",
    "naive_bayes",
    "read_cases",
    "remove_loops",
    "score",
    "search",
    "select_nodes",
    "spanning_tree",
    "tree_augmented",
]
