"""Making a network singly connected, with hidden nodes in place of the links that close loops."""

from typing import Any, Unpack

from jaxshield.errors import check_whole
from jaxshield.evidence.cases import Cases
from jaxshield.learn.structure.columns import column_numbers, states_of
from jaxshield.learn.structure.measures import one_against
from jaxshield.learn.structure.reading.states import LearnerOptions
from jaxshield.learn.structure.revising.holdout import Holdout
from jaxshield.learn.structure.revising.placement import rewired, with_cluster_column
from jaxshield.learn.structure.revising.revision import Revision, Step
from jaxshield.model.expansion import fresh_name
from jaxshield.model.network import Network

Parents = dict[str, list[str]]
Link = tuple[str, str]
"""A parent and its child."""


def remove_loops(
    net: Network,
    data: Any,
    *,
    target: str | None = None,
    name: str = "Hidden",
    max_states: int = 32,
    training: str = "likelihood",
    pseudocount: float = 1,
    seed: int = 0,
    ignore: Any = (),
    **reading: Unpack[LearnerOptions],
) -> Revision:
    """Make a network singly connected (a polytree), on which loopy propagation is exact.

    Every undirected loop has a node that it enters by two arcs. Of all such arcs, the one whose
    ends have the least mutual information is removed. A new hidden node becomes the only parent of
    those two ends, and takes over their parents and their other arcs in loops. That shortens each
    loop through the arc, and is repeated until no loop is left.

    `.before` and `.after` of the result tell what this loses on held-out rows.

    Args:
        max_states: a hidden node gets a state for each pair of states of the two ends that occurs,
            up to this many, or as many as either end has.

    The other arguments are those of `add_hidden`.

    Example:
        >>> cells = ["000", "111"] * 30 + ["011", "100", "001", "110"] * 5
        >>> rows = [dict(zip("ABC", row)) for row in cells]
        >>> looped = js.learn.tree_augmented(rows, "A")  # A -> B -> C, and A -> C.
        >>> net = js.learn.remove_loops(looped, rows).network
        >>> {node.name: node.parents for node in net.nodes}
        {'A': (), 'B': ('Hidden',), 'C': ('Hidden',), 'Hidden': ('A',)}
    """
    max_states = check_whole("max_states", max_states, 2)
    holdout = Holdout(
        "remove_loops", net, data, target, training, pseudocount, seed, ignore, **reading
    )
    net, completed = holdout.start, holdout.completed()
    parents = {node.name: list(node.parents) for node in net.nodes}
    strength: dict[Link, float] = {}
    steps = []
    while looped := links_in_loops(parents):
        candidates = [link for link in looped if _closes(link, parents, looped)]
        strength |= {
            link: _information(completed, link) for link in candidates if link not in strength
        }
        link = min(candidates, key=strength.__getitem__)
        new = fresh_name(name, parents)
        most = max(max_states, *(len(states_of(completed)[end]) for end in link))
        completed = with_cluster_column(completed, new, link, most)
        _replace(link, new, parents, looped)
        note = f"{strength[link]:.4f} nats, {len(states_of(completed)[new])} states"
        steps.append(Step("unlink", (new, *link), None, True, note))
    made = [step.nodes[0] for step in steps]
    before = float(holdout.scores(net).mean())
    if not made:
        return Revision(holdout.finish(net, made), (), before, before)
    changed = {n: p for n, p in parents.items() if n in made or tuple(p) != net[n].parents}
    net = holdout.fit(rewired(net, completed, changed), completed, iterations=0)
    iterations = holdout.affordable(net)
    net = holdout.fit(net, iterations=iterations)
    after = float(holdout.scores(net).mean())
    steps.append(Step("refit", (), after - before, True, "all these changes together"))
    net = holdout.finish(net, made, iterations)
    return Revision(net, tuple(steps), before, after, hidden=tuple(made))


def links_in_loops(parents: Parents) -> dict[Link, None]:
    """The links that lie in some undirected loop, as a set in the order of their children.

    Given a spanning forest, they are the links outside it, and the forest's paths between the two
    ends of each of those.
    """
    links = [(parent, child) for child, above in parents.items() for parent in above]
    touching: dict[str, list[tuple[str, Link]]] = {name: [] for name in parents}
    for link in links:
        touching[link[0]].append((link[1], link))
        touching[link[1]].append((link[0], link))
    depth: dict[str, int] = {}
    way_up: dict[str, tuple[str, Link]] = {}
    for root in parents:
        reached = [] if root in depth else [root]
        depth.setdefault(root, 0)
        for node in reached:
            for other, link in touching[node]:
                if other not in depth:
                    depth[other], way_up[other] = depth[node] + 1, (node, link)
                    reached.append(other)
    looped = set(links) - {link for _, link in way_up.values()}
    for deep, shallow in list(looped):
        while deep != shallow:
            if depth[deep] < depth[shallow]:
                deep, shallow = shallow, deep
            deep, link = way_up[deep]
            looped.add(link)
    return dict.fromkeys(link for link in links if link in looped)


def _closes(link: Link, parents: Parents, looped: dict[Link, None]) -> bool:
    """Whether a link can be replaced: loops enter its child by it and by another link.

    No other directed path may lead from its parent to that other link, or the hidden node would
    become its own ancestor.
    """
    parent, child = link
    rivals = [other for other in parents[child] if other != parent and (other, child) in looped]
    above = set(rivals)
    for node in (pending := list(rivals)):
        pending += [other for other in parents[node] if other not in above]
        above.update(parents[node])
    return bool(rivals) and parent not in above


def _information(cases: Cases, link: Link) -> float:
    """The mutual information of the two ends of a link, in nats."""
    first, second = column_numbers(cases, link)
    return float(one_against(cases, first, [second], ()).information[0])


def _replace(link: Link, new: str, parents: Parents, looped: dict[Link, None]) -> None:
    """Put the hidden node `new` in place of a link, by changing `parents` in place."""
    inherited = [parent for end in link for parent in parents[end] if parent not in link]
    for parent, child in looped:
        if parent in link:
            moved = [new if other == parent else other for other in parents[child]]
            parents[child] = list(dict.fromkeys(moved))
    parents |= {link[0]: [new], link[1]: [new], new: list(dict.fromkeys(inherited))}
