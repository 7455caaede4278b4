"""Queries over time beside dynamax and hmmlearn: `python -m benchmarks.sequences`.

Each peer runs if it is installed. Times are the best of several warm calls in float64, from codes
to results, and every answer is checked against jaxshield's.
"""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np

import jaxshield as js
from benchmarks.measuring import heading, in_new_process, peak_mb, repeated, row, timed

SIGNS = 4
FLAT = [(8, 1, 100_000), (64, 1, 100_000), (8, 1000, 100), (32, 1000, 100)]
"""States, sequences and steps."""


def flat_model(states, rng):
    """A hidden Markov model, and its start, moves and signs."""
    start = np.ones(states) / states
    moves, signs = rng.dirichlet(np.ones(states), states), rng.dirichlet(np.ones(SIGNS), states)
    net = js.DynamicNetwork(
        [
            js.Node("State", range(states), [js.previous("State")], moves),
            js.Node("Sign", range(SIGNS), ["State"], signs),
        ],
        first=[js.Node("State", range(states), table=start)],
    )
    return net, (start, moves, signs)


def chains_model(count, rng):
    """Binary chains with a common sign, and the flat model that the peers need for them."""
    names = [f"Chain{number}" for number in range(count)]
    moves, signs = rng.dirichlet([2, 2], (count, 2)), rng.dirichlet(np.ones(SIGNS), [2] * count)
    nodes = [js.Node(n, [0, 1], [js.previous(n)], x) for n, x in zip(names, moves, strict=True)]
    net = js.DynamicNetwork(
        [*nodes, js.Node("Sign", range(SIGNS), names, signs)],
        first=[js.Node(name, [0, 1], table=[0.5, 0.5]) for name in names],
    )
    start = np.full(2**count, 0.5**count)
    return net, (start, functools.reduce(np.kron, moves), signs.reshape(-1, SIGNS))


def with_dynamax(start, moves, signs, codes):
    from dynamax.hidden_markov_model import hmm_smoother

    def smooth(start, moves, signs, own):
        return hmm_smoother(start, moves, jnp.log(signs.T)[own]).smoothed_probs

    one = len(codes) == 1
    function = jax.jit(smooth if one else jax.vmap(smooth, (None, None, None, 0)))
    arguments = jax.device_put((start, moves, signs, codes[0] if one else codes))
    return lambda: np.asarray(function(*arguments))


def with_hmmlearn(start, moves, signs, codes):
    from hmmlearn.hmm import CategoricalHMM

    model = CategoricalHMM(len(start), n_features=SIGNS, implementation="scaling")
    model.startprob_, model.transmat_, model.emissionprob_ = start, moves, signs
    return lambda: model.predict_proba(codes.reshape(-1, 1), [codes.shape[1]] * len(codes))


PEERS = {"dynamax": with_dynamax, "hmmlearn": with_hmmlearn}


def first_and_best(call, most=30):
    """The seconds of a first call, of the best of up to `most` later ones, and the result."""
    first, result = timed(lambda: jax.block_until_ready(call()))
    return first, min(repeated(lambda: jax.block_until_ready(call()), 2, most, 1.0)), result


def smoothing(title, model, codes, peers):
    (net, flat), data = model, js.Sequences(["Sign"], codes[..., None])
    name = net.names[0]
    first, best, found = first_and_best(lambda: js.marginals(net, data, backend="jax")[name])
    cells = []
    for peer in peers:
        _, seconds, joint = first_and_best(PEERS[peer](*flat, codes))
        np.testing.assert_allclose(joint.reshape(*found.shape, -1).sum(axis=-1), found, atol=1e-7)
        cells.append(f"{1e3 * seconds:,.1f} ({seconds / best:.1f}x)")
    row(title, f"{first:.2f}", f"{1e3 * best:.1f}", *cells)


def gradient(count, steps, rng):
    net = flat_model(8, rng)[0]
    data = js.Sequences(["Sign"], rng.integers(SIGNS, size=(count, steps, 1)))
    jax.clear_caches()
    loss = jax.jit(
        jax.value_and_grad(lambda x, d: js.log_evidence(js.from_logits(net, x), d).sum())
    )
    first, best, _ = first_and_best(functools.partial(loss, js.to_logits(net), data), 2)
    row(f"8, {count:,}, {steps:,}", f"{first - best:.1f}", f"{1e3 * best:.1f}")


def many_states():
    """The seconds of a first call, and the peak memory of the whole process."""
    rng = np.random.default_rng(0)
    net, codes = flat_model(128, rng)[0], rng.integers(SIGNS, size=(1, 1000, 1))
    return timed(js.marginals, net, js.Sequences(["Sign"], codes))[0], peak_mb()


def main():
    rng = np.random.default_rng(0)
    jax.config.update("jax_enable_x64", True)
    peers = [peer for peer in PEERS if importlib.util.find_spec(peer)]
    heading("Smoothing: states, sequences, steps", "First call, s", "jaxshield, ms", *peers)
    for states, count, steps in FLAT:
        codes = rng.integers(SIGNS, size=(count, steps))
        smoothing(f"{states}, {count:,}, {steps:,}", flat_model(states, rng), codes, peers)
    codes = rng.integers(SIGNS, size=(1, 1000))
    smoothing("ten binary chains, 1, 1,000", chains_model(10, rng), codes, peers)
    heading("Value and gradient: states, sequences, steps", "Compiling, s", "A call, ms")
    for count, steps in (1, 100), (1, 1_000_000), (1000, 100):
        gradient(count, steps, rng)
    seconds, peak = in_new_process(many_states)
    print(f"\nA first call on 128 states and 1,000 steps takes {seconds:.1f} s and {peak:.0f} MB.")


if __name__ == "__main__":
    main()
