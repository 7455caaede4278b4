"""The anti-network of any group whose f can be computed for a given state of its shield nodes.

g is a product of parts: `Terms` for what small rules and arcs do to neighbouring causes, and `Sums`
for what wide rules do to all of them. Where an effect is passed far along narrow constraints, a
`Chain` takes the place of the sums. It starts as a child of each cause, and is widened while that
pays, until the tolerance is met or the network would be too dear to query.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.plan.tree import plan_cost
from jaxshield.engine.solve import solve
from jaxshield.engine.types import NO_EVIDENCE, Factor, Task
from jaxshield.errors import TooLarge
from jaxshield.shielding.fitted.chains import Chain, Link, contraction
from jaxshield.shielding.fitted.draws import (
    Draw,
    Drawer,
    Families,
    Features,
    assessed,
    graph_of,
    log_masses,
    on_all_states,
    possible,
    work_of,
)
from jaxshield.shielding.fitted.parts import Parts, Sample
from jaxshield.shielding.fitted.sums import Probes, Sums, counters, fit_together, hidden_root
from jaxshield.shielding.fitted.terms import Terms, neighbours
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.gadget import Form, Gadget
from jaxshield.shielding.groups.problem import UNCOMPILED, Problem
from jaxshield.shielding.groups.room import reserve, work_limit
from jaxshield.tracing import concrete

_WANTED_CUT = 300
"""However loose the tolerance, it is widened until the spread of ln(f g) is this much smaller."""
_LEAST_CUT = 150
"""This will do where more is dear, or would be at the cost of the extreme states."""
_WORK_ON_F = 1e11
"""Multiply-adds for the states to fit on, unless the fewest take more."""
_FEWEST_STATES, _USUAL_STATES, _MOST_STATES = 1024, 4096, 24576
_MOST_VALUES = 2**25
"""Features times states."""
_MOST_PRODUCTS = 2**27
"""Terms times states."""
_MOST_ENTRIES = 2**24
"""Of the helpers' tables."""
_QUERY_COST = 2**29
"""The multiply-adds that a query of the shielded group may always take."""
_FAVOURED = 256
"""States that are drawn from the shielded network."""
_REPAIRS = 4
_CHAIN_STATES = (16, 48, 128, 256)
_CHAIN_FUTURES = 128
_ROOT_STATES = (8, 24, 64, 128)
_COUNTERS = ((0.65, 128), (0.9, 320))
"""The sharpness of the peaks and the most of them, in the order tried."""


def wide_form(problem: Problem, base: Base, tolerance: float, seed: int, widen: bool) -> Form:
    """The narrowest anti-network that is good enough, or else the best that was found."""
    fit = _Fit(problem, base, tolerance, np.random.default_rng(seed))
    for _ in fit.widenings(widen):
        if fit.good_enough() and (form := fit.finished()).error <= tolerance:
            return form
    return fit.finished()


class _Fit:
    """The best parts so far. States that are held out decide whether wider ones are kept."""

    def __init__(
        self, problem: Problem, base: Base, tolerance: float, rng: np.random.Generator
    ) -> None:
        self.problem, self.base, self.tolerance, self.rng = problem, base, tolerance, rng
        families, self.drawer = Families(problem), Drawer(problem, base, rng)
        self.near, self.wanted_cut = neighbours(families), _WANTED_CUT
        length = _training_length(problem, len(families.scopes) * any(self.near))
        self.fresh_length = min(length, _USUAL_STATES, _MOST_VALUES // len(families.scopes))
        self.fresh_length = max(self.fresh_length, _FEWEST_STATES)
        remedy = "Give its effect nodes fewer parents."
        reserve(families.starts[-1] * self.fresh_length // 8, f"fitting {problem}", remedy)
        self.features, self.probes = self._probe(families)
        slopes = self.probes.slopes[:, self.probes.from_prior]
        self._first_terms = Terms.single(self.features, slopes.mean(axis=1))
        self.parts, self._chains = Parts(self._first_terms), dict[int, Chain | None]()
        self._draw(length, stress=False)
        self.most_cost = max(_QUERY_COST, min(256 * self._cost(), 2**34))

    def _probe(self, families: Families) -> tuple[Features, Probes]:
        """How f responds to the causes: at states from the prior, and at the extremes they show."""
        states = self.drawer.prior(self.fresh_length)
        log_f = log_masses(self.problem.graph, states)
        kept = np.flatnonzero(possible(self.problem, log_f))[: len(states) // 16]
        responses = families.responses(states[kept])
        features = Features(families, states, responses)
        self.drawer.aim(features, features.slopes(responses))
        extreme = self.drawer.draw(len(states) // 16, every=1)
        responses = np.hstack([responses, families.responses(extreme.states)])
        features = Features(families, states, responses)
        values = features.at(np.vstack([states[kept], extreme.states]))
        from_prior, slopes = np.arange(values.shape[1]) < len(kept), -features.slopes(responses)
        return features, Probes(values, -np.r_[log_f[kept], extreme.log_f], slopes, from_prior)

    def _draw(self, length: int, stress: bool) -> None:
        """New states to fit on, and to hold out.

        Args:
            stress: make half of them extreme. Otherwise extreme ones are fewer and count for less,
                so that they do not spoil the fit of the usual ones.
        """
        length = max(min(length, _MOST_VALUES // max(len(self.features), 1)), _FEWEST_STATES)
        every, distance = (2, 1) if stress else (4, math.sqrt(self.problem.inputs) / 3)
        self.training, self.held_out = (
            Sample(self.drawer.draw(count, every), self.features, distance)
            for count in (length, self.fresh_length)
        )
        self.stressed, self.score = stress, self.held_out.score(self.parts)

    def good_enough(self) -> bool:
        within = self.score.span <= max(0.9 * math.log1p(self.tolerance), 1e-12)
        return within and self.score.left <= 1 / self.wanted_cut

    def widenings(self, widen: bool) -> Iterator[None]:
        """Improves `parts`, and yields after each improvement."""
        yield
        if not len(self.features):
            return
        curvatures, slopes = self.probes.bends()[1], self.probes.slopes[:, self.probes.from_prior]
        changes = np.linalg.svd(slopes - slopes.mean(axis=1, keepdims=True), compute_uv=False) ** 2
        # The part that has the most to explain goes first, since the others would mimic it badly.
        stages = [self._wider_root, self._wider_counters]
        stages = stages if (curvatures * np.abs(curvatures)).sum() >= 0 else stages[::-1]
        local = changes[: min(len(self.near) // 6, 16)].sum() <= 0.9 * changes.sum()
        if not widen:
            yield from islice(self._more_terms(), 2) if local else islice(stages[0](), 1)
            return
        if local:
            yield from self._more_terms(share=0.45)
            yield from self._wider_chain(most_left=1 / _LEAST_CUT)
            yield from self._more_terms()
        for again in (False, True):
            for stage in [] if self.parts.chain else stages:
                for _ in stage():
                    yield
                    yield from self._more_terms() if any(self.near) else ()
            yield from self._more_terms()
            yield from self._wider_chain()
            if again:
                return
            if self.score.left <= 1 / _LEAST_CUT:
                self.wanted_cut = _LEAST_CUT
                yield
                self._draw(max(len(self.training.weights), 2 * self.fresh_length), stress=True)
            elif self.training.discount(self.parts) and self.held_out.discount(self.parts):
                # 1/f is too steep at some extremes, as near its zeros. They spoil the usual states.
                self.score = self.held_out.score(self.parts)
            else:
                return

    def _keep(self, parts: Parts, share: float, most_left: float = math.inf) -> bool:
        """Take the parts if they leave at most this share of the loss."""
        score = self.held_out.score(parts)
        most_left = max(self.score.left, 1 / _LEAST_CUT) if self.stressed else most_left
        better = score.loss < share * self.score.loss and score.left <= most_left
        if better:
            self.parts, self.score = parts, score
        return better

    def _wider_chain(self, most_left: float = math.inf) -> Iterator[None]:
        """Chains in place of all the parts so far."""
        nothing = Terms.single(self.features, np.zeros(len(self.features)))
        for width in _CHAIN_STATES:
            if (chain := self._chain(width)) is None:
                return
            if self._keep(Parts(nothing, chain=chain), 0.9, most_left):
                yield
                yield from self._more_terms()

    @cached_property
    def _links(self) -> list[Link] | None:
        return contraction(self.features.families)

    def _chain(self, width: int) -> Chain | None:
        if width not in self._chains:
            chain, rows = None, sum(len(link.matrices) for link in self._links or ())
            if self._links and rows * width**2 <= _MOST_ENTRIES / 2:
                states = self.training.draw.states[:_CHAIN_FUTURES]
                chain = Chain.of(self.features.families, self._links, states, width)
            affordable = chain and self._affordable(Parts(self._first_terms, chain=chain))
            self._chains[width] = chain if affordable else None
        return self._chains[width]

    def _probes(self, given: Sequence[Terms | Sums]) -> Probes:
        """Those of what some parts leave."""
        values, heights, slopes, from_prior = self.probes
        heights = heights - sum(part.log_g(values) for part in given)
        return Probes(values, heights, slopes - sum(p.slopes(values) for p in given), from_prior)

    def _more_terms(self, share: float = 0.9) -> Iterator[None]:
        """Rounds of longer terms, while each leaves at most this share of the loss."""
        length = len(self.training.weights)
        most, near = min(length // 4, _MOST_PRODUCTS // length), self.near
        if len(self.parts.terms.terms) > most:
            return
        targets = self.training.left_by(self.parts, self.parts.sums)
        if self._keep(self.parts._replace(terms=self.parts.terms.fitted(targets)), 0.98):
            yield
        while any(near):
            terms = self.parts.terms
            near = [own.union(*[self.near[other] for other in own]) for own in near]
            more = terms.candidates(near, targets)[: most - len(terms.terms)]
            while more and not self._affordable(self.parts._replace(terms=terms.extended(more))):
                more = more[: len(more) * 2 // 3]
            if not more:
                return
            before = self.score.loss
            if self._keep(self.parts._replace(terms=terms.extended(more).fitted(targets)), 0.9):
                yield
            if self.score.loss >= share * before:
                return

    def _fit_sums(self, parts: Parts, share: float) -> bool:
        """Fit the sums of these parts, and `_keep` the result."""
        targets = self.training.left_by(parts, [parts.terms], _USUAL_STATES * (1 + self.stressed))
        enough = min(math.log1p(self.tolerance) / 300, self.held_out.draw.log_f.std() / 1e5)
        found = {part.peaked: part for part in fit_together(parts.sums, targets, enough)}
        parts = Parts(parts.terms, found.get(True), found.get(False))
        return self._affordable(parts) and self._keep(parts, share)

    def _wider_root(self) -> Iterator[None]:
        if self.parts.root and self._fit_sums(self.parts, 0.98):
            yield
        for count in _ROOT_STATES:
            probes, root = self._probes(self.parts.on_features), self.parts.root
            curvatures = probes.bends()[1]
            if root is None:
                if count < min(2 * (curvatures > 0.02 * curvatures.max()).sum(), _ROOT_STATES[1]):
                    continue
                root = hidden_root(self.features, probes, count, self.rng)
            elif count > len(root.components):
                root = root.wider(probes, count, self.rng)
            else:
                continue
            parts = self.parts._replace(root=root)
            self.wanted_cut = _LEAST_CUT if count > _ROOT_STATES[1] else self.wanted_cut
            if not (root and self._affordable(parts) and self._fit_sums(parts, 0.75)):
                return
            yield

    def _wider_counters(self) -> Iterator[None]:
        if self.parts.counters and not self.parts.root and self._fit_sums(self.parts, 0.98):
            yield
        given = self.parts._replace(counters=None).on_features
        targets, probes = (
            self.training.left_by(self.parts, given, _USUAL_STATES),
            self._probes(given),
        )
        curvatures = probes.bends()[1]
        sums = int((curvatures < -0.1 * np.abs(curvatures).max(initial=0)).sum())
        # Beside a root, further counters would multiply the cost of queries for little gain.
        sums = min(sums, 1 if self.parts.root else 3)
        for sharpness, count in _COUNTERS[bool(self.parts.counters) :]:
            starts = (
                counters(self.features, probes, targets, width, sharpness, count)
                for width in range(sums, 0, -1)
            )
            wider = (self.parts._replace(counters=start) for start in starts if start)
            parts = next(filter(self._affordable, wider), None)
            if parts is None or not self._fit_sums(parts, 0.6):
                return
            yield

    def _affordable(self, parts: Parts) -> bool:
        entries = sum(part.entries() for part in parts.sums)
        return entries <= _MOST_ENTRIES and self._cost(parts.gadget(self.problem)) <= self.most_cost

    def _model(self, *gadgets: Gadget) -> tuple[list[int], list[Factor], dict[int, int]]:
        """The group with its ancestors and these helpers, as from `Base.part`."""
        placed = [(self.problem, gadget) for gadget in (self.problem.constraint, *gadgets)]
        return self.base.part(self.base.above(self.problem.numbers), placed)

    def _cost(self, *gadgets: Gadget) -> float:
        """The multiply-adds of a pass over that."""
        sizes, factors, _ = self._model(*gadgets)
        return plan_cost((tuple(sizes), tuple([factor.scope for factor in factors])))

    def _favoured(self, gadget: Gadget) -> Draw:
        """States drawn from the shielded network itself.

        If g is far too high somewhere, they come from there, however rare that is under the prior.
        """
        if self._cost(gadget) > self.most_cost:  # The causes' own network is too dear.
            return self.drawer.draw(_FAVOURED)
        problem, (sizes, factors, place) = self.problem, self._model(gadget)
        task = Task("sample", tuple([(place[node],) for node in problem.numbers[: problem.inputs]]))
        seeds = self.rng.integers(2**32, size=(1, 2), dtype=np.uint32)
        rows = NO_EVIDENCE._replace(seeds=seeds, draws=_FAVOURED)
        states = concrete(solve(FactorGraph(sizes, factors), rows, task, UNCOMPILED).values)
        states = states.reshape(problem.inputs, _FAVOURED).T
        return Draw(states, log_masses(problem.graph, states), np.ones(_FAVOURED))

    def finished(self) -> Form:
        """The parts as nodes. Sums are fitted again where they draw the causes to rare states."""
        favoured = self._favoured(gadget := self.parts.gadget(self.problem))
        for _ in range(_REPAIRS if self.parts.sums else 0):
            values = self.features.at(favoured.states)
            logs = favoured.log_f + sum(part.log_g(values) for part in self.parts.on_features)
            usual = self.held_out.left_by(self.parts, self.parts.on_features).log_f
            if not len(high := np.flatnonzero(logs > usual.max() + self.score.span / 4)[:64]):
                break
            for sample in self.training, self.held_out:
                sample.prepend(Draw(*[array[high] for array in favoured]), values[:, high])
            self.score = self.held_out.score(self.parts)
            self._fit_sums(self.parts, 1.0)
            favoured = self._favoured(gadget := self.parts.gadget(self.problem))
        return self._assessed(gadget, favoured)

    def _assessed(self, gadget: Gadget, favoured: Draw) -> Form:
        """The form, with the error that the engine finds in the gadget's tables."""
        fresh = self.drawer.draw(self.fresh_length - _FAVOURED).joined(favoured)
        logs = fresh.log_f + log_masses(graph_of(self.problem, gadget), fresh.states)
        everywhere = on_all_states(self.problem, gadget)
        gadget.log_scale -= np.median(logs)
        form = Form("anti-network", gadget, note=", ".join(p.note for p in self.parts if p))
        return assessed(form, fresh.log_f, logs, fresh.pushed == 0, everywhere)


def _training_length(problem: Problem, tied: int) -> int:
    """How many states to fit on. Terms among `tied` families need more than sums do."""
    work = work_of(problem.graph, problem.inputs)
    if (least := 4 * _FEWEST_STATES * work) > work_limit():
        raise TooLarge(
            f"Fitting an anti-network for {problem} takes {least:.3g} multiply-adds, and the limit "
            f"is {work_limit():.3g}. Use fewer counts or labels on the same nodes, or lower "
            "bounds; or observe its causes in each query."
        )
    wanted = np.clip(256 * tied, _USUAL_STATES, _MOST_STATES)
    return int(np.clip(_WORK_ON_F / work, _FEWEST_STATES, wanted))
