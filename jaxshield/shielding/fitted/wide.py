"""The anti-network of any group whose f can be computed for a given state of its shield nodes.

g is a product of parts: `LocalTerms` for what small rules and arcs do to neighbouring causes, and
`GlobalSums` for what wide rules do to all of them. Where an effect is passed far along narrow
constraints, a `CloneChain` takes the place of the sums. g starts as a child of each cause, and is
widened greedily while that pays, until the tolerance is met or queries would cost too much.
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
from jaxshield.shielding.fitted.assessment import (
    assessed,
    graph_of,
    log_masses,
    on_all_states,
    work_of,
)
from jaxshield.shielding.fitted.chains import ChainLink, CloneChain, contraction
from jaxshield.shielding.fitted.draws import DrawnStates, StateSampler, possible
from jaxshield.shielding.fitted.features import Features, ParentSets
from jaxshield.shielding.fitted.parts import WeightedStates, WideParts
from jaxshield.shielding.fitted.sums import GlobalSums, Probes, counters, fit_together, hidden_root
from jaxshield.shielding.fitted.terms import LocalTerms, neighbours
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.gadget import Gadget, ShieldForm
from jaxshield.shielding.groups.problem import UNCOMPILED, Problem
from jaxshield.shielding.groups.room import reserve, work_limit
from jaxshield.tracing import concrete

_WANTED_CUT = 300
"""However loose the tolerance, widening goes on until the standard deviation of ln(f g) under the
prior is this many times smaller than that of ln f."""
_LEAST_CUT = 150
"""The same factor where more would be expensive, or would worsen the fit at the extreme states."""
_WORK_ON_F = 1e11
"""The multiply-adds to spend on f at the states to fit on, unless the fewest states take more."""
_FEWEST_STATES, _USUAL_STATES, _MOST_STATES = 1024, 4096, 24576
"""How many states a draw has."""
_MOST_VALUES = 2**25
"""The limit on features times states, for memory."""
_MOST_PRODUCTS = 2**27
"""The limit on terms times states, for memory."""
_MOST_ENTRIES = 2**24
"""The most entries in the helpers' tables."""
_QUERY_COST = 2**29
"""The multiply-adds that a query of the shielded group may always take."""
_SHIELDED_DRAWS = 256
"""How many states are drawn from the shielded network itself, to find where g is too high."""
_REPAIRS = 4
"""The most times that the sums are fitted again with such states."""
_CHAIN_STATES = (16, 48, 128, 256)
"""The sizes of a chain's hidden nodes, in the order tried."""
_CHAIN_FUTURES = 128
"""How many backward messages a chain is fitted on."""
_ROOT_STATES = (8, 24, 64, 128)
"""The sizes of a hidden root, in the order tried."""
_COUNTERS = ((0.65, 128), (0.9, 320))
"""The sharpness of the peaks and the most of them, in the order tried."""


def wide_form(problem: Problem, base: Base, tolerance: float, seed: int, widen: bool) -> ShieldForm:
    """The narrowest anti-network that is good enough, or else the best that was found."""
    fit = _WideFit(problem, base, tolerance, np.random.default_rng(seed))
    for _ in fit.widenings(widen):
        if fit.good_enough() and (form := fit.finished()).error <= tolerance:
            return form
    return fit.finished()


class _WideFit:
    """The greedy search for one group's anti-network.

    Each method that widens is a generator, which yields whenever it has improved `parts`. The
    caller can so stop as soon as they are good enough.

    Attributes:
        parts: the best so far.
        score: their score on the `held_out` states, which decide whether wider parts are kept.
        training: the states that parameters are fitted on.
        near: for each parent set, its `neighbours`.
        stressed: whether half the states are extreme ones, as in the second round.
        fresh_length: how many states are held out, or drawn to measure the error.
        most_cost: the multiply-adds that a query of the shielded group may take.
    """

    def __init__(
        self, problem: Problem, base: Base, tolerance: float, rng: np.random.Generator
    ) -> None:
        self.problem, self.base, self.tolerance, self.rng = problem, base, tolerance, rng
        parent_sets, self.sampler = ParentSets(problem), StateSampler(problem, base, rng)
        self.near, self.wanted_cut = neighbours(parent_sets), _WANTED_CUT
        length = _training_length(problem, len(parent_sets.scopes) * any(self.near))
        self.fresh_length = min(length, _USUAL_STATES, _MOST_VALUES // len(parent_sets.scopes))
        self.fresh_length = max(self.fresh_length, _FEWEST_STATES)
        remedy = "Give its effect nodes fewer parents."
        reserve(parent_sets.starts[-1] * self.fresh_length // 8, f"fitting {problem}", remedy)
        self.features, self.probes = self._probe(parent_sets)
        slopes = self.probes.slopes[:, self.probes.from_prior]
        self._first_terms = LocalTerms.single(self.features, slopes.mean(axis=1))
        self.parts, self._chains = WideParts(self._first_terms), dict[int, CloneChain | None]()
        self._draw(length, stress=False)
        self.most_cost = max(_QUERY_COST, min(256 * self._cost(), 2**34))

    def _probe(self, parent_sets: ParentSets) -> tuple[Features, Probes]:
        """The features and probes, from how f responds at states from the prior and at extremes.

        Features from the prior's states alone show where the extremes are. They are then made
        again.
        """
        states = self.sampler.prior(self.fresh_length)
        log_f = log_masses(self.problem.graph, states)
        kept = np.flatnonzero(possible(self.problem, log_f))[: len(states) // 16]
        responses = parent_sets.responses(states[kept])
        features = Features(parent_sets, states, responses)
        self.sampler.aim(features, features.slopes(responses))
        extreme = self.sampler.draw(len(states) // 16, every=1)
        responses = np.hstack([responses, parent_sets.responses(extreme.states)])
        features = Features(parent_sets, states, responses)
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
            WeightedStates(self.sampler.draw(count, every), self.features, distance)
            for count in (length, self.fresh_length)
        )
        self.stressed, self.score = stress, self.held_out.score(self.parts)

    def good_enough(self) -> bool:
        """Whether the held-out states are within the tolerance and show the wanted cut."""
        within = self.score.span <= max(0.9 * math.log1p(self.tolerance), 1e-12)
        return within and self.score.left <= 1 / self.wanted_cut

    def widenings(self, widen: bool) -> Iterator[None]:
        """Try terms, chains and sums in a promising order, and yield after each improvement.

        Args:
            widen: if False, take only the first step.
        """
        yield
        if not len(self.features):
            return
        curvatures, slopes = (
            self.probes.principal_curvatures()[1],
            self.probes.slopes[:, self.probes.from_prior],
        )
        changes = np.linalg.svd(slopes - slopes.mean(axis=1, keepdims=True), compute_uv=False) ** 2
        # The part that has the most to explain goes first, since the others would mimic it badly.
        # A root explains positive curvature, and counters negative. Where the changes in the slopes
        # do not lie along a few directions, the effect is local, and terms go before both.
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
        for again in (False, True):  # The second round gives the extreme states other weights.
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

    def _keep(self, parts: WideParts, share: float, most_left: float = math.inf) -> bool:
        """Take the parts if they leave less than `share` of the held-out loss. Returns whether so.

        Args:
            most_left: the limit on their `FitError.left`. A stressed fit has its own, which keeps
                it from trading the usual states for the extreme ones.
        """
        score = self.held_out.score(parts)
        most_left = max(self.score.left, 1 / _LEAST_CUT) if self.stressed else most_left
        better = score.loss < share * self.score.loss and score.left <= most_left
        if better:
            self.parts, self.score = parts, score
        return better

    def _wider_chain(self, most_left: float = math.inf) -> Iterator[None]:
        """Try ever wider chains, each in place of all the parts so far."""
        nothing = LocalTerms.single(self.features, np.zeros(len(self.features)))
        for width in _CHAIN_STATES:
            if (chain := self._chain(width)) is None:
                return
            if self._keep(WideParts(nothing, chain=chain), 0.9, most_left):
                yield
                yield from self._more_terms()

    @cached_property
    def _links(self) -> list[ChainLink] | None:
        return contraction(self.features.parent_sets)

    def _chain(self, width: int) -> CloneChain | None:
        """The chain of this width, made once. None if there is none, or it would cost too much."""
        if width not in self._chains:
            chain, rows = None, sum(len(link.matrices) for link in self._links or ())
            if self._links and rows * width**2 <= _MOST_ENTRIES / 2:
                states = self.training.draw.states[:_CHAIN_FUTURES]
                chain = CloneChain.of(self.features.parent_sets, self._links, states, width)
            affordable = chain and self._affordable(WideParts(self._first_terms, chain=chain))
            self._chains[width] = chain if affordable else None
        return self._chains[width]

    def _probes(self, given: Sequence[LocalTerms | GlobalSums]) -> Probes:
        """The probes, with the ln g of the parts `given` taken off their target."""
        values, heights, slopes, from_prior = self.probes
        heights = heights - sum(part.log_g(values) for part in given)
        return Probes(values, heights, slopes - sum(p.slopes(values) for p in given), from_prior)

    def _more_terms(self, share: float = 0.9) -> Iterator[None]:
        """Add rounds of longer terms, while each round leaves less than `share` of the loss."""
        length = len(self.training.weights)
        most, near = min(length // 4, _MOST_PRODUCTS // length), self.near
        if len(self.parts.terms.terms) > most:
            return
        targets = self.training.targets_left_by(self.parts, self.parts.sums)
        if self._keep(self.parts._replace(terms=self.parts.terms.fitted(targets)), 0.98):
            yield
        while any(near):
            terms = self.parts.terms
            near = [sets.union(*[self.near[other] for other in sets]) for sets in near]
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

    def _fit_sums(self, parts: WideParts, share: float) -> bool:
        """Fit the sums of these parts, and `_keep` the result."""
        targets = self.training.targets_left_by(
            parts, [parts.terms], _USUAL_STATES * (1 + self.stressed)
        )
        enough = min(math.log1p(self.tolerance) / 300, self.held_out.draw.log_f.std() / 1e5)
        found = {part.peaked: part for part in fit_together(parts.sums, targets, enough)}
        parts = WideParts(parts.terms, found.get(True), found.get(False))
        return self._affordable(parts) and self._keep(parts, share)

    def _wider_root(self) -> Iterator[None]:
        """Try hidden roots of ever more states, while each lowers the loss by a quarter."""
        if self.parts.root and self._fit_sums(self.parts, 0.98):
            yield
        for count in _ROOT_STATES:
            probes, root = self._probes(self.parts.on_features), self.parts.root
            curvatures = probes.principal_curvatures()[1]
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
        """Try counters with ever sharper peaks, as many counters as queries can afford."""
        if self.parts.counters and not self.parts.root and self._fit_sums(self.parts, 0.98):
            yield
        given = self.parts._replace(counters=None).on_features
        targets = self.training.targets_left_by(self.parts, given, _USUAL_STATES)
        probes = self._probes(given)
        curvatures = probes.principal_curvatures()[1]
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

    def _affordable(self, parts: WideParts) -> bool:
        """Whether the parts' tables, and a query with them, are within the limits."""
        entries = sum(part.entries() for part in parts.sums)
        return entries <= _MOST_ENTRIES and self._cost(parts.gadget(self.problem)) <= self.most_cost

    def _model(self, *gadgets: Gadget) -> tuple[list[int], list[Factor], dict[int, int]]:
        """The group with its ancestors and these helpers, as from `Base.part`."""
        placed = [(self.problem, gadget) for gadget in (self.problem.constraint, *gadgets)]
        return self.base.part(self.base.above(self.problem.numbers), placed)

    def _cost(self, *gadgets: Gadget) -> float:
        """The multiply-adds of a pass over the `_model` with these helpers."""
        sizes, factors, _ = self._model(*gadgets)
        return plan_cost((tuple(sizes), tuple([factor.scope for factor in factors])))

    def _shielded_draws(self, gadget: Gadget) -> DrawnStates:
        """States drawn from the shielded network itself.

        If g is far too high somewhere, they come from there, however rare that is under the prior.
        """
        if self._cost(gadget) > self.most_cost:  # The causes' own network costs too much.
            return self.sampler.draw(_SHIELDED_DRAWS)
        problem, (sizes, factors, place) = self.problem, self._model(gadget)
        task = Task("sample", tuple([(place[node],) for node in problem.shield_nodes]))
        seeds = self.rng.integers(2**32, size=(1, 2), dtype=np.uint32)
        rows = NO_EVIDENCE._replace(seeds=seeds, draws=_SHIELDED_DRAWS)
        states = concrete(solve(FactorGraph(sizes, factors), rows, task, UNCOMPILED).values)
        states = states.reshape(problem.inputs, _SHIELDED_DRAWS).T
        return DrawnStates(states, log_masses(problem.graph, states), np.ones(_SHIELDED_DRAWS))

    def finished(self) -> ShieldForm:
        """The parts as nodes. Sums are fitted again where they draw the causes to rare states."""
        shielded_draws = self._shielded_draws(gadget := self.parts.gadget(self.problem))
        for _ in range(_REPAIRS if self.parts.sums else 0):
            values = self.features.at(shielded_draws.states)
            logs = shielded_draws.log_f + sum(part.log_g(values) for part in self.parts.on_features)
            usual = self.held_out.targets_left_by(self.parts, self.parts.on_features).log_f
            if not len(high := np.flatnonzero(logs > usual.max() + self.score.span / 4)[:64]):
                break
            for sample in self.training, self.held_out:
                sample.prepend(
                    DrawnStates(*[array[high] for array in shielded_draws]), values[:, high]
                )
            self.score = self.held_out.score(self.parts)
            self._fit_sums(self.parts, 1.0)
            shielded_draws = self._shielded_draws(gadget := self.parts.gadget(self.problem))
        return self._assessed(gadget, shielded_draws)

    def _assessed(self, gadget: Gadget, shielded_draws: DrawnStates) -> ShieldForm:
        """The form, with the error that the engine finds in the gadget's tables."""
        fresh = self.sampler.draw(self.fresh_length - _SHIELDED_DRAWS).joined(shielded_draws)
        logs = fresh.log_f + log_masses(graph_of(self.problem, gadget), fresh.states)
        everywhere = on_all_states(self.problem, gadget)
        gadget.log_scale -= np.median(logs)
        form = ShieldForm("anti-network", gadget, note=", ".join(p.note for p in self.parts if p))
        return assessed(form, fresh.log_f, logs, fresh.pushed == 0, everywhere)


def _training_length(problem: Problem, tied: int) -> int:
    """How many states to fit on. Raises `TooLarge` if f at even the fewest is too much work.

    Args:
        tied: the number of parent sets if any are neighbours, else 0. Terms need more states than
            sums do.
    """
    work = work_of(problem.graph, problem.inputs)
    if (least := 4 * _FEWEST_STATES * work) > work_limit():
        raise TooLarge(
            f"Fitting an anti-network for {problem} takes {least:.3g} multiply-adds, and the limit "
            f"is {work_limit():.3g}. Use fewer counts or labels on the same nodes, or lower "
            "bounds; or observe its causes in each query."
        )
    wanted = np.clip(256 * tied, _USUAL_STATES, _MOST_STATES)
    return int(np.clip(_WORK_ON_F / work, _FEWEST_STATES, wanted))
