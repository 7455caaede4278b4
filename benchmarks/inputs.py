"""The networks and rows that every library is given."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import jaxshield as js

OBSERVED = 0.2
TOO_SMALL = {"asia", "cancer", "child"}


def data_folder(name: str) -> Path | None:
    """A folder of the public data, if JAXSHIELD_DATA says where that is."""
    return Path(data, name) if (data := os.environ.get("JAXSHIELD_DATA")) else None


def find_networks(wanted: Sequence[str]) -> dict[str, js.Network]:
    """The named networks or files. Without names, the public networks, or generated ones.

    A number in place of a name gives a generated network of so many nodes.
    """
    files = folder.glob("*.bif*") if (folder := data_folder("networks")) else []
    known = {path.name.split(".")[0]: path for path in files}
    found = {}
    for name in wanted or sorted(known.keys() - TOO_SMALL) or ["40", "150", "600"]:
        if name.isdigit():
            found[f"generated{name}"] = generate(int(name))
        else:
            path = known.get(name, Path(name))
            found[path.name.split(".")[0]] = js.load(path)
    return found


def public_or_generated(*names: str) -> dict[str, js.Network]:
    """These public networks, or without the public data at most two generated ones."""
    return find_networks(names if data_folder("networks") else ["40", "150"][: len(names)])


def generate(size: int, seed: int = 0) -> js.Network:
    """A network whose nodes have up to three parents among the eight before them."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 5, size)
    nodes = []
    for i, states in enumerate(sizes):
        parents = rng.permutation(np.arange(max(0, i - 8), i))[: rng.integers(1, 4)]
        table = rng.dirichlet(np.full(states, 0.7), tuple(sizes[parents])) + 1e-3
        table /= table.sum(axis=-1, keepdims=True)
        labels = [f"s{k}" for k in range(states)]
        nodes.append(js.Node(f"N{i}", labels, [f"N{p}" for p in parents], table))
    return js.Network(nodes)


def with_blanks(cases: js.Cases, share: float, seed: int = 0) -> js.Cases:
    """The cases with that share of their cells made blank, at random."""
    blank = np.random.default_rng(seed).random(cases.codes.shape, np.float32) < share
    return js.Cases(cases.names, np.where(blank, -1, cases.codes), cases.states)


def draw_rows(net: js.Network, rows: int, scattered: bool, seed: int = 0) -> np.ndarray:
    """Codes for all nodes, sampled from the network, with a fifth of each row observed.

    The rows are distinct as far as the observed nodes allow.
    """
    rng, nodes = np.random.default_rng(seed), len(net.names)
    order = np.arange(nodes) < max(1, round(OBSERVED * nodes))
    codes = np.array(js.sample(net, rows + rows // 4, seed=seed).codes, np.int8, order="C")
    if scattered:
        codes[~rng.permuted(np.broadcast_to(order, codes.shape), axis=1)] = -1
    else:
        codes[:, ~rng.permutation(order)] = -1
    _, first = np.unique(codes.view(f"V{nodes}"), return_index=True)
    return codes[np.concatenate([np.sort(first), np.arange(rows)])[:rows]]
