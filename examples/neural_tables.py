"""Train two small neural networks through a Bayesian network, end to end.

Three people may take a shift, and at least one must. How keen each is depends on the hour, so one
neural network turns the hour into the *table* of each person. Who came is never recorded: there is
only a noisy reading of each person's badge, which a second neural network turns into a
*likelihood*. The only label is whether the shift ran late. Both are trained from that alone, by
the gradient of the exact posterior, which flows through the constraint and its shield.

Run it with `python examples/neural_tables.py`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxshield as js

PEOPLE, YES_NO = ["Ann", "Bo", "Cy"], ["yes", "no"]
NETWORK = js.Network(
    [
        *(js.Node(name, YES_NO) for name in PEOPLE),
        js.Node("Late", YES_NO, PEOPLE, js.noisy_or([0.9, 0.3, 0.05], leak=0.02)),
    ],
    [js.at_least_one(PEOPLE, "yes")],
)


def chance_of_late(keenness, evidence):
    """For one shift. Each argument holds one log-odds for each person."""
    logits = {name: jnp.array([keenness[i], 0]) for i, name in enumerate(PEOPLE)}
    badges = {tuple(PEOPLE): js.Likelihood(log=jnp.outer(evidence, jnp.array([1.0, 0.0])))}
    return js.marginals(js.from_logits(NETWORK, logits), badges, nodes="Late")["Late", "yes"]


def simulate(rng, shifts):
    """Hours, badge readings, whether each shift ran late, and the true chance of that."""
    hours = rng.uniform(-1, 1, (shifts, 1))
    keenness = 2 * np.sin(3 * hours + np.array([0, 2, 4])) - 1
    came = np.zeros((shifts, 3), bool)
    while (nobody := ~came.any(axis=1)).any():
        came[nobody] = rng.logistic(size=(nobody.sum(), 3)) < keenness[nobody]
    readings = rng.normal(np.where(came, 1.0, -1.0))
    late = rng.random(shifts) > 0.98 * np.prod(1 - came * [0.9, 0.3, 0.05], axis=1)
    return hours, readings, late, jax.jit(jax.vmap(chance_of_late))(keenness, 2 * readings)


def new_perceptron(rng, outputs, width=16):
    return rng.normal(size=(1, width)), rng.normal(size=width), np.zeros((width, outputs))


def perceptron(layers, inputs):
    first, bias, second = layers
    return jnp.tanh(inputs @ first + bias) @ second


def log_loss(chances, late):
    return -jnp.log(jnp.where(late, chances, 1 - chances)).mean()


def loss(params, hours, readings, late):
    keenness = perceptron(params["hour"], hours)
    evidence = perceptron(params["badge"], readings[..., None])[..., 0]
    return log_loss(jax.vmap(chance_of_late)(keenness, evidence), late)


def main(steps=300):
    """Returns the log loss on fresh shifts: before training, after it, and of the true model."""
    rng, optimizer = np.random.default_rng(0), optax.adam(0.03)
    (*train, _), (*test, true_chances) = simulate(rng, 2000), simulate(rng, 2000)
    params = {"hour": new_perceptron(rng, 3), "badge": new_perceptron(rng, 1)}
    state, evaluate = optimizer.init(params), jax.jit(loss)

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params, *train), state)
        return optax.apply_updates(params, updates), state

    before = float(evaluate(params, *test))
    for _ in range(steps):
        params, state = step(params, state)
    after, best = float(evaluate(params, *test)), float(log_loss(true_chances, test[2]))
    print(f"Log loss on fresh shifts: {before:.3f} untrained, {after:.3f} trained, {best:.3f} true")
    return before, after, best


if __name__ == "__main__":
    main()
