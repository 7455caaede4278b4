"""Networks with constraints, and checks against enumeration."""

import numpy as np

import jaxshield as js
from tests import oracle

YES_NO = ["yes", "no"]


def binary(name, parents, on):
    on = np.asarray(on, float) if isinstance(on, list | float) else on
    return js.Node(name, YES_NO, parents, np.stack([on, 1 - on], axis=-1))


def instructors():
    """Example 4 of the thesis."""
    nodes = []
    for x, p in {"A": 0.3, "B": 0.7, "C": 0.6}.items():
        nodes += [
            binary(f"I_{x}", [], p),
            binary(f"W_{x}", [f"I_{x}"], [0.75, 0.1]),
            binary(f"T_{x}", [f"W_{x}"], [0.1, 0.01]),
        ]
    return js.Network(nodes, [js.at_least_one(["T_A", "T_B", "T_C"], "yes")])


def effects(n):
    return [f"E{i}" for i in range(n)]


def star(priors, chances, rule, **options):
    """Effect nodes E0, E1, ..., each on with its two `chances` given its own parent S0, S1, ..."""
    nodes = []
    for i, (prior, chance) in enumerate(zip(priors, chances, strict=True)):
        nodes += [binary(f"S{i}", [], prior), binary(f"E{i}", [f"S{i}"], chance)]
    return js.Network(nodes, [rule(effects(len(priors)), "yes")], **options)


def rare(n, seed=0):
    """Priors, and chances near 1/n, where the shield matters."""
    rng = np.random.default_rng(seed)
    return rng.uniform(0.2, 0.8, n), rng.uniform([1.0, 0.1], [2.0, 0.6], (n, 2)) / n


def between(low, high):
    return lambda nodes, state: js.count_between(nodes, state, low, high)


def random_rule(rng, net):
    names = [str(name) for name in rng.choice(net.names, rng.integers(1, 5), replace=False)]
    states = [net[name].states for name in names]
    on = {n: list(s[: rng.integers(1, len(s))]) for n, s in zip(names, states, strict=True)}
    low = int(rng.integers(len(names) + 1))
    weights = oracle.random_table(rng, [len(s) for s in states], zeros=0.2) * 7
    return [
        js.at_least_one(on),
        js.at_most_one(on),
        js.exactly_one(on),
        js.count_between(on, low=low, high=low + int(rng.integers(2))),
        js.all_equal(names),
        js.all_different(names[:2]),
        js.Constraint(names, weights),
    ][rng.integers(7)]


def with_noise(rng, net):
    """The network with a noisy-max table for some of its nodes."""

    def noisy(node):
        size = len(node.states)
        links = [oracle.random_table(rng, (len(net[p].states), size), 0.3) for p in node.parents]
        return node.replace(table=js.noisy_max(links, oracle.random_table(rng, (size,))))

    return net.replace(nodes=[noisy(node) if rng.random() < 0.3 else node for node in net.nodes])


def random_constrained(seed):
    """One to three constraints of any kind. Odd seeds have zeros, and every third noisy tables."""
    rng = np.random.default_rng(seed)
    net = oracle.random_network(seed, nodes=9, parents=2, zeros=0.25 * (seed % 2))
    net = net if seed % 3 else with_noise(rng, net)
    while True:
        rules = [random_rule(rng, net) for _ in range(rng.integers(1, 4))]
        constrained = net.replace(constraints=rules, unsatisfiable="exclude")
        if oracle.joint(constrained).any():
            return constrained


def assert_agrees(tested, source, evidence=None, shielded=True, tolerance=1e-9):
    """`tested` gives the marginals and the probability of the evidence that `source` defines."""
    table, log_evidence = oracle.posterior(source, evidence, shielded)
    found = js.marginals(tested, evidence, nodes=source.names, impossible="nan")
    np.testing.assert_allclose(found.log_evidence, log_evidence, rtol=0, atol=tolerance)
    np.testing.assert_allclose(js.log_evidence(tested, evidence), log_evidence, 0, tolerance)
    for name in source.names:
        expected = oracle.project(source, table, [name])
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=tolerance, err_msg=name)


def count_distribution(chances):
    """The distribution of the number of independent events."""
    distribution = np.ones(1)
    for chance in chances:
        distribution = np.convolve(distribution, [1 - chance, chance])
    return distribution


def on_given_parents(chances, low, high):
    """P(each event | from `low` to `high` of them), for independent events."""
    f = count_distribution(chances)[low : high + 1].sum()
    rest = [count_distribution(np.delete(chances, i)) for i in range(len(chances))]
    return np.array([r[max(low - 1, 0) : high].sum() for r in rest]) * chances / f
