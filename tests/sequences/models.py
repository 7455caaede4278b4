"""Random dynamic networks and evidence, and the same questions put to their unrolled form."""

import numpy as np

import jaxshield as js


def hmm(moves, signs, start):
    states, symbols = range(len(start)), range(np.shape(signs)[1])
    return js.DynamicNetwork(
        [
            js.Node("State", states, [js.previous("State")], table=moves),
            js.Node("Sign", symbols, ["State"], table=signs),
        ],
        first=[js.Node("State", states, table=start)],
    )


def random_network(seed):
    """Up to six nodes with random arcs and zeros, and perhaps a noisy node and constraints."""
    rng = np.random.default_rng(seed)
    names = list("ABCDEF"[: rng.integers(2, 7)])
    sizes = {name: int(rng.choice([1, 2, 3], p=[0.06, 0.64, 0.3])) for name in names}
    sizes |= {js.previous(name): size for name, size in sizes.items()}
    zeros, density = rng.choice([0, 0.2]), rng.choice([0.15, 0.35])

    def node(name, looks_back):
        parents = [other for other in names[: names.index(name)] if rng.random() < density]
        if looks_back:
            chances = [0.6 if other == name else density / 2 for other in names]
            parents += [
                js.previous(n) for n, p in zip(names, chances, strict=True) if rng.random() < p
            ]
        if parents and all(sizes[own] == 2 for own in (name, *parents)) and rng.random() < 0.2:
            return js.Node(name, range(2), parents, js.noisy_or(rng.random(len(parents)), 0.1))
        table = rng.random([sizes[own] for own in (*parents, name)]) + 0.05
        table *= (rng.random(table.shape) >= zeros) | (table == table.max(axis=-1, keepdims=True))
        return js.Node(name, range(sizes[name]), parents, table / table.sum(axis=-1, keepdims=True))

    nodes = [node(name, True) for name in names]
    first = [
        node(n.name, False) for n in nodes if set(n.parents) - set(names) or rng.random() < 0.2
    ]
    pair = [str(name) for name in rng.choice(names, 2, replace=False)]
    weights = js.Constraint(pair[::-1], rng.random([sizes[name] for name in pair[::-1]]))
    rules = [[], [js.at_least_one(pair, 0)], [weights]][rng.integers(3)]
    return js.DynamicNetwork(nodes, first, rules)


def random_data(net, seed, count=3, steps=4):
    """Possible sequences of different lengths, with complete columns, blanks and likelihoods."""
    rng = np.random.default_rng(seed)
    drawn = js.sample(net.unroll(steps), count, seed=seed)
    roles = dict(zip(net.names, rng.integers(5, size=len(net)), strict=True))
    names = [name for name, role in roles.items() if role in (1, 2, 3)]
    columns = [[drawn.names.index(f"{name}[{t}]") for name in names] for t in range(steps)]
    codes = np.asarray(drawn.codes)[:, np.array(columns, int)]
    blank = (rng.random(codes.shape) < 0.4) & np.array([roles[name] > 1 for name in names], bool)
    likelihoods = {}
    for name in [name for name, role in roles.items() if role == 4]:
        weights = 3 * rng.random((count, steps, len(net[name].states))) + 0.01
        log = rng.random() < 0.5
        likelihoods[name] = js.Likelihood(log=np.log(weights)) if log else js.Likelihood(weights)
    lengths = np.append(steps, rng.integers(steps + 1, size=count - 1))
    return js.Sequences(names, np.where(blank, -1, codes), lengths, likelihoods=likelihoods)


def case_of(data, row, steps):
    """The evidence of one sequence's first steps, for the unrolled network."""
    case = {}
    for t in range(steps):
        seen = zip(data.names, data.codes[row, t].tolist(), strict=True)
        case |= {f"{name}[{t}]": code for name, code in seen if code >= 0}
        for name, own in data.likelihoods.items():
            case[f"{name}[{t}]"] = own.with_values(own.values[row, t])
    return case
