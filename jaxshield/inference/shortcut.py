"""A fast path for `marginals` on one `{name: label}` after another.

Once the engine has compiled code that takes any single case of a model, a call need only look its
labels up and run that code. Whatever is unusual, errors included, is left to the general path.
"""

from typing import Any

import numpy as np

from jaxshield.engine.runtime.compiled import Executable
from jaxshield.engine.runtime.solver import solver_for
from jaxshield.engine.types import NO_EVIDENCE, Task
from jaxshield.inference.query import Query
from jaxshield.lowering.graphs import Model
from jaxshield.model.network import Network
from jaxshield.modes import forked
from jaxshield.shielding.exact.shields import Shields


def _holds_for_any_evidence(model: Model, task: Task) -> bool:
    """Whether all evidence gives the same graph.

    It may not under constraints: evidence can make a group matter, or change how a wide one is
    shielded.
    """
    if not isinstance(model, Network) or not model.constraints:
        return True
    shields = Shields.of(model, for_rows=True)
    groups, wide, _ = shields.active(NO_EVIDENCE, [node for (node,) in task.outputs])
    return len(groups) == len(shields.base.groups) and not wide


class Shortcut:
    """Code that is compiled for any one case, and the place of each name and label in its input."""

    def __init__(self, query: Query, executable: Executable) -> None:
        variables = query.model.variables
        self._log_scale = float(query.graph.log_scale - query.log_total)
        self._blank, self._call = executable.blank, executable.for_cases(query.graph)
        lines, self._exact = executable.lines.tolist(), query.lowered.exact
        self._places = {
            name: (line, index.by_value)
            for name, line, index in zip(
                variables.names, lines, variables.state_indexes, strict=False
            )
        }

    @staticmethod
    def after(query: Query, task: Task) -> "Shortcut | None":
        """The shortcut after a query has run, if that left code which is right for any case."""
        executable = solver_for(query.graph, task, None).for_any_case
        if (
            query.model.traced
            or forked()
            or not (executable and _holds_for_any_evidence(query.model, task))
        ):
            return None
        return Shortcut(query, executable)

    def __call__(self, case: dict[Any, Any]) -> tuple[np.ndarray, Any, bool] | None:
        """The packed marginals, the log evidence and `exact`, or None to take the general path."""
        codes, places = self._blank.copy(), self._places
        cells = codes.ravel().data
        try:
            for name, label in case.items():
                if type(label) is not str and type(label) is not int:  # True would pass for 1.
                    return None
                line, states = places[name]
                cells[line] = states[label]
            found = None if forked() else np.array(self._call(codes))
        except Exception:  # The general path words a wrong label, and allows for JAX's guards.
            return None
        if found is None or not (log_mass := found[0]) > -np.inf:
            return None
        return found[1:], log_mass + self._log_scale, self._exact
