"""Small models of every kind, on which each query is compared with enumeration."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxshield as js
from tests import oracle


def with_finding(net):
    return net.replace(findings={"N5": f"s{oracle.marginals(net)['N5'].argmax()}"})


def with_noisy_tables(net, seed):
    rng = np.random.default_rng(seed)

    def noisy(node):
        size = len(node.states)
        links = [oracle.random_table(rng, (len(net[p].states), size)) for p in node.parents]
        order = rng.permutation(node.states).tolist()
        return js.noisy_max(links, oracle.random_table(rng, size), order=order)

    chosen = ("N0", "N3", "N4", "N6")
    return net.replace(
        nodes=[n.replace(table=noisy(n)) if n.name in chosen else n for n in net.nodes]
    )


def with_constraints(net, seed):
    shape = [len(net[name].states) for name in ("N1", "N2")]
    weights = js.Constraint(["N1", "N2"], np.random.default_rng(seed).gamma(1.0, size=shape))
    rules = [
        [js.at_least_one(["N3", "N4", "N5"], "s0")],
        [js.exactly_one(["N4", "N6"], "s1"), weights],
        [js.all_different(["N2", "N4"]), js.all_equal(["N5", "N6"])],
    ]
    return net.replace(constraints=rules[seed % 3])


def excluding(seed):
    """Under one state of N2, neither of two new children can meet their constraint."""
    net = oracle.random_network(seed, nodes=5)
    rng, children = np.random.default_rng(seed), []
    for name, other in ("N5", "N3"), ("N6", "N4"):
        table = oracle.random_table(rng, (len(net["N2"].states), len(net[other].states), 2))
        table[0] = 0, 1
        children.append(js.Node(name, ["s0", "s1"], ["N2", other], table))
    rule = js.at_least_one(["N5", "N6"], "s0")
    return js.Network([*net.nodes, *children], [rule], unsatisfiable="exclude")


def markov(seed):
    rng = np.random.default_rng(seed)
    variables = dict(oracle.random_network(seed).variables)
    scopes = [rng.permutation(list(variables))[:size].tolist() for size in (1, 2, 2, 2, 3, 3)]
    shapes = [[len(variables[name]) for name in scope] for scope in scopes]
    tables = [40 * oracle.random_table(rng, shape, zeros=0.1) for shape in shapes]
    return js.MarkovNetwork(variables, zip(scopes, tables, strict=True))


NETWORKS = {
    "plain": oracle.random_network,
    "zeros": lambda seed: with_finding(oracle.random_network(seed, zeros=0.4)),
    "noisy": lambda seed: with_noisy_tables(oracle.random_network(seed), seed),
    "constrained": lambda seed: with_constraints(oracle.random_network(seed), seed),
    "everything": lambda seed: with_finding(with_constraints(NETWORKS["noisy"](seed), seed)),
    "excluding": excluding,
}
MODELS = {**NETWORKS, "markov": markov}


@cache
def model(kind, seed):
    return MODELS[kind](seed)


def each(kinds, seeds=3):
    """Run a test on several models of each kind."""
    return pytest.mark.parametrize(("kind", "seed"), [(k, s) for k in kinds for s in range(seeds)])


def possible_case(net, seed, soft=True):
    """Evidence on two nodes that has some probability, and a likelihood on a third."""
    rng, table = np.random.default_rng(seed), oracle.posterior(net)[0]
    codes = np.unravel_index(rng.choice(table.size, p=table.ravel()), table.shape)
    first, second, third = rng.permutation(len(codes))[:3]
    case = {net.names[n]: net.variables[net.names[n]][codes[n]] for n in (first, second)}
    if soft:
        case[net.names[third]] = js.Likelihood(5 * rng.random(table.shape[third]))
    return case


def check_best(net, case, names, states, log_probability):
    """Compare a most probable state of the nodes `names` with enumeration."""
    table, log_evidence = oracle.posterior(net, case)
    scores = oracle.project(net, table, names)
    chosen = tuple(net.variables[name].index(states[name]) for name in names)
    assert_allclose(scores[chosen], scores.max())
    assert_allclose(log_probability, np.log(scores.max()) + log_evidence, atol=1e-12)


def check_best_of_rows(net, rows, nodes):
    """The same for each row of a table, where an impossible row must be blank."""
    found = js.most_probable(net, rows, nodes=nodes, impossible="nan")
    for number, row in enumerate(rows):
        states = {name: labels[number] for name, labels in found.states.items()}
        if oracle.posterior(net, row)[1] == -np.inf:
            assert set(states.values()) == {None}
        else:
            check_best(net, row, found.names, states, found.log_probability[number])


def binary(name, parents, chance):
    """A node with the states 0 and 1, from the chance of 1 in each row."""
    chance = np.asarray(chance, float)
    return js.Node(name, [0, 1], parents, np.stack([1 - chance, chance], axis=-1))


def grid(side):
    """Each node is a child of its left and upper neighbours."""
    rng, nodes = np.random.default_rng(0), []
    for i, j in np.ndindex(side, side):
        parents = [f"{a},{b}" for a, b in ((i - 1, j), (i, j - 1)) if min(a, b) >= 0]
        nodes.append(binary(f"{i},{j}", parents, rng.uniform(0.1, 0.9, [2] * len(parents))))
    return js.Network(nodes)


def wide_group(width, rule):
    """Effects E0, E1, ... with a cause each, on so rarely that the rule over them matters."""
    nodes = []
    for i in range(width):
        nodes += [binary(f"C{i}", [], 0.3), binary(f"E{i}", [f"C{i}"], [0.2 / width, 2 / width])]
    return js.Network(nodes, [rule([f"E{i}" for i in range(width)], 1)])
