"""The one call that draws everything."""

from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any, Unpack

from jaxshield.errors import ModelError, OptionError, check_whole, spelled
from jaxshield.inference.advice import OBSERVE, advises, approximate
from jaxshield.inference.impact import Impact
from jaxshield.inference.options import MarginalsOptions
from jaxshield.inference.results.beliefs import Marginals
from jaxshield.inference.sequences.results import SequenceMarginals
from jaxshield.inference.side_effects import SideEffects
from jaxshield.inference.swings import Sensitivity
from jaxshield.learn.evaluation import Evaluation
from jaxshield.learn.fitting.calibrate import Calibration
from jaxshield.learn.fitting.result import Fit
from jaxshield.learn.fitting.update import Update
from jaxshield.learn.structure.measures import Dependence
from jaxshield.learn.structure.searching.strength import ArcStrength
from jaxshield.learn.uncertainty import Uncertainty
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.model.markov import MarkovNetwork
from jaxshield.model.network import Network
from jaxshield.optional import need
from jaxshield.pictures.scene import compose

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def need_for_plot(module: str) -> None:
    """Import matplotlib or pygraphviz, or say how to install both."""
    need(module, "plot", "matplotlib pygraphviz")


@advises(
    no_bars=lambda _: f"draw the structure alone with {spelled('bars=False', '--no-bars')}",
    nodes="draw fewer nodes with nodes=",
    evidence=OBSERVE,
    method=approximate,
)
def plot(
    net: Any,
    evidence: Any = None,
    *,
    nodes: Any = None,
    path: str | PathLike | None = None,
    depth: int = 1,
    bars: bool = True,
    conditioned: bool = False,
    positions: bool = True,
    top: int = 15,
    change: float = 0.1,
    level: float = 0.9,
    memory: str = "full",
    **options: Unpack[MarginalsOptions],
) -> "Figure":
    """Draw a network with its beliefs, or a result. Needs the extra `plot`.

    Args:
        net: a `Network`, `MarkovNetwork` or `InfluenceDiagram`, or the result of `shield`,
            `side_effects`, `sensitivity`, `mutual_information`, `impact`, `uncertainty`,
            `evaluate`, `fit`, `update`, `calibrate`, `learn.dependence` or `learn.arc_strength`.
        evidence: one case, for a network. With sequences, a `DynamicNetwork` gives its beliefs over
            time, as do the results of its `marginals` and `forecast`.
        nodes: the nodes to draw a network around, or those to keep in a chart.
        path: a file to write. Its suffix gives the format, such as `.png`, `.svg` or `.pdf`.
        depth: how many arcs away from `nodes` the picture reaches.
        bars: False draws the structure alone, and runs no query.
        conditioned: True adds, beside each shielded belief, that of `condition(net)`.
        positions: False lays the nodes out afresh, although they have stored positions.
        top: the most entries, findings or nodes in a chart.
        change: for `sensitivity`, the share of itself by which each entry is lowered and raised.
        level: for `uncertainty`, the share of the draws within an interval.
        memory: as in `decide`, for an influence diagram.
        options: those of `marginals`, for a network.

    Returns:
        A Matplotlib figure, which shows itself in a notebook. Pyplot does not hold on to it.

    Example:
        >>> rain = js.Node("Rain", ["yes", "no"], table=[0.2, 0.8])
        >>> wet = js.Node("Wet", ["yes", "no"], ["Rain"], [[0.9, 0.1], [0.1, 0.9]])
        >>> figure = js.plot(js.Network([rain, wet]), {"Wet": "yes"}, path="rain.svg")
        >>> [text.get_text() for text in figure.axes[0].texts[:5]]
        ['Rain', 'yes', '0.692', 'no', '0.308']
    """
    need_for_plot("matplotlib")
    from jaxshield.pictures import canvas, charts, diagnostics, over_time

    depth, top = check_whole("depth", depth, 0), check_whole("top", top, 1)
    if path is not None:
        canvas.check_format(path)
    if isinstance(evidence, str | PathLike) and canvas.is_picture(evidence):
        raise OptionError(f"The second argument is the evidence. Write path={str(evidence)!r}.")
    # Other results that hold a network, such as that of `shield`, are drawn as that network.
    subject = (
        net if isinstance(net, Fit | Calibration | ArcStrength) else getattr(net, "network", net)
    )
    if isinstance(subject, DynamicNetwork):
        if conditioned:
            raise OptionError("conditioned=True is not for a dynamic network. Use its unroll().")
        if evidence is None or not bars:
            need_for_plot("pygraphviz")
            if evidence is None and options:
                raise OptionError(
                    f"{next(iter(options))} applies to beliefs over time. Give the data too."
                )
            figure = over_time.one_step(subject.checked(), nodes, depth)
        else:
            figure = over_time.of_data(subject, evidence, nodes, top, options)
    elif isinstance(subject, InfluenceDiagram):
        if conditioned:
            raise OptionError("conditioned=True is not for a diagram. Print its side_effects.")
        need_for_plot("pygraphviz")
        from jaxshield.pictures.diagrams import compose_diagram
        from jaxshield.pictures.drawing import draw

        scene = compose_diagram(subject.checked(), evidence, nodes, depth, bars, memory, options)
        figure = draw(scene, positions)
    elif isinstance(subject, Network | MarkovNetwork):
        need_for_plot("pygraphviz")
        from jaxshield.pictures.drawing import draw

        model = subject.checked()
        scene = compose(model, evidence, nodes, depth, options, bars=bars, conditioned=conditioned)
        figure = draw(scene, positions)
    elif evidence is not None or options:
        raise OptionError(
            f"The picture of a result takes no {next(iter(options), 'evidence')}=. Leave it out."
        )
    elif isinstance(subject, SequenceMarginals):
        figure = over_time.of_beliefs(subject, nodes, top)
    elif isinstance(subject, SideEffects):
        figure = charts.shifts(subject, nodes, top)
    elif isinstance(subject, Sensitivity):
        figure = diagnostics.swings(subject, nodes, top, change)
    elif isinstance(subject, Impact):
        figure = diagnostics.impacts(subject, nodes, top)
    elif isinstance(subject, Uncertainty):
        figure = diagnostics.intervals(subject, nodes, top, level)
    elif isinstance(subject, Evaluation):
        figure = diagnostics.calibration(subject)
    elif isinstance(subject, Update):
        figure = diagnostics.changes(subject, nodes, top)
    elif isinstance(subject, Fit | Calibration):
        figure = charts.history(subject)
    elif isinstance(subject, ArcStrength):
        figure = charts.strengths(subject, nodes, top)
    elif isinstance(subject, Dependence):
        figure = charts.matrix(subject, nodes)
    elif isinstance(subject, Mapping) and not isinstance(subject, Marginals):
        figure = charts.information(subject, nodes, top)
    else:
        raise ModelError(
            f"plot cannot draw a {type(subject).__name__}. Pass a network and its evidence, or the "
            "result of shield, side_effects, sensitivity, mutual_information, impact, "
            "uncertainty, evaluate, fit, update, calibrate, learn.dependence or learn.arc_strength."
        )
    if path is not None:
        canvas.save(figure, path)
    return figure
