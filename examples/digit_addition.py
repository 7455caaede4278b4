"""Teach a neural network to read digits, though it is only ever told the sums of pairs.

The network turns each image into ten log-probabilities. They enter a Bayesian network as the
likelihoods of two digits, beside the observed sum. `log_evidence` then adds up all the pairs of
digits that give that sum, and its gradient trains the network. The images are noisy seven-segment
digits, drawn here.

Run it with `python examples/digit_addition.py`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxshield as js

DIGITS, SUMS = np.arange(10), np.arange(19)
ADDITION = js.Network(
    [
        js.Node("Left", DIGITS, table=np.full(10, 0.1)),
        js.Node("Right", DIGITS, table=np.full(10, 0.1)),
        js.Node("Sum", SUMS, ["Left", "Right"], np.eye(19)[np.add.outer(DIGITS, DIGITS)]),
    ]
)

HEIGHT, WIDTH = 11, 8
SEGMENTS = {
    "a": np.s_[1, 1:6],
    "b": np.s_[1:6, 5],
    "c": np.s_[5:10, 5],
    "d": np.s_[9, 1:6],
    "e": np.s_[5:10, 1],
    "f": np.s_[1:6, 1],
    "g": np.s_[5, 1:6],
}
LIT = ["abcdef", "bc", "abdeg", "abcdg", "bcfg", "acdfg", "acdefg", "abc", "abcdefg", "abcdfg"]


def draw(rng, digits):
    """A flat image of each digit, shifted by up to a pixel each way, with noise on top."""
    clean = np.zeros((10, HEIGHT, WIDTH))
    for digit, segments in enumerate(LIT):
        for segment in segments:
            clean[digit][SEGMENTS[segment]] = 1
    shifted = np.array([np.roll(clean, (y, x), (1, 2)) for y in (0, 1) for x in (0, 1)])
    images = shifted[rng.integers(4, size=digits.shape), digits].reshape(*digits.shape, -1)
    return images + rng.normal(0, 0.2, images.shape)


def new_reader(rng, width=64):
    sizes = [(HEIGHT * WIDTH, width), (width, 10)]
    return [(rng.normal(0, inputs**-0.5, (inputs, n)), np.zeros(n)) for inputs, n in sizes]


def read(params, images):
    """ln P(digit | image), along a last axis of ten."""
    (first, first_bias), (second, second_bias) = params
    return jax.nn.log_softmax(jax.nn.relu(images @ first + first_bias) @ second + second_bias)


def loss(params, pairs, sums):
    """`pairs` is (rows, 2, pixels), and `sums` has one label a row."""
    evidence = {("Left", "Right"): js.Likelihood(log=read(params, pairs)), "Sum": sums}
    return -js.log_evidence(ADDITION, evidence).mean()


def main(steps=1500, batch=128):
    rng, optimizer = np.random.default_rng(0), optax.adam(0.005)
    hidden, fresh = rng.integers(10, size=(10_000, 2)), rng.integers(10, size=2000)
    pairs, sums, fresh_images = draw(rng, hidden), hidden.sum(axis=1), draw(rng, fresh)
    params = new_reader(rng)
    state = optimizer.init(params)

    @jax.jit
    def step(params, state, pairs, sums):
        updates, state = optimizer.update(jax.grad(loss)(params, pairs, sums), state)
        return optax.apply_updates(params, updates), state

    def accuracy(params):
        return jnp.mean(read(params, fresh_images).argmax(axis=-1) == fresh)

    print(f"Accuracy on fresh digits before training: {accuracy(params):.3f}")
    for rows in rng.integers(len(sums), size=(steps, batch)):
        params, state = step(params, state, pairs[rows], sums[rows])
    print(f"Accuracy on fresh digits after training: {accuracy(params):.3f}")


if __name__ == "__main__":
    main()
