"""Training through the engine: exactly-one beside a softmax, a long chain, `vmap`, and memory."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxshield as js
from benchmarks.inputs import draw_rows, public_or_generated
from benchmarks.measuring import heading, row

LABELS, BATCH = 300, 128


def compiled_run(function: Callable[..., Any], *arguments: Any) -> tuple[float, float, int]:
    """The seconds to compile, the best seconds of a call, and the bytes of working memory."""
    arguments, start = jax.device_put(arguments), time.perf_counter()
    compiled = jax.jit(function).lower(*arguments).compile()
    times = [time.perf_counter()]
    while len(times) < 4 or times[-1] < times[0] + 0.5:
        jax.block_until_ready(compiled(*arguments))
        times.append(time.perf_counter())
    return times[0] - start, min(np.diff(times)), compiled.memory_analysis().temp_size_in_bytes


def exactly_one() -> None:
    """A label's logit is the log-likelihood ratio of its node, so the posterior is a softmax."""
    names = tuple(f"L{number}" for number in range(LABELS))
    nodes = [js.Node(name, [0, 1], table=[0.5, 0.5]) for name in names]
    net, rng = js.Network(nodes, [js.exactly_one(names, 1)]), np.random.default_rng(0)
    logits, labels = rng.normal(size=(BATCH, LABELS)), rng.integers(LABELS, size=BATCH)

    def chosen(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.take_along_axis(logits, labels[:, None], axis=1)[:, 0]

    def shielded(logits: jax.Array, labels: jax.Array) -> jax.Array:
        evidence = {names: js.Likelihood(log=jnp.stack([0 * logits, logits], axis=-1))}
        return (js.log_evidence(net, evidence) + np.log(LABELS) - chosen(logits, labels)).mean()

    def by_hand(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return -chosen(jax.nn.log_softmax(logits), labels).mean()

    steps = [jax.value_and_grad(loss) for loss in (shielded, by_hand)]
    (compiling, step, _), (_, softmax, _) = (compiled_run(each, logits, labels) for each in steps)
    for found, expected in zip(*(jax.jit(each)(logits, labels) for each in steps), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-7)
    row(
        f"a training step through exactly-one over {LABELS} labels, batch {BATCH}",
        f"{step * 1e3:.2f} ms, {step / softmax:.1f} times a softmax; compiles in {compiling:.1f} s",
    )


def likelihood(net: js.Network, **options: Any) -> Callable[..., jax.Array]:
    return lambda x, cases: js.log_evidence(js.from_logits(net, x), cases, **options).sum()


def chain() -> None:
    rng = np.random.default_rng(0)
    tables = [rng.dirichlet([1] * 3, (3,)[:i]) for i in range(1000)]
    nodes = [js.Node(f"X{i}", range(3), [f"X{i - 1}"][:i], x) for i, x in enumerate(tables)]
    net = js.Network(nodes)
    cases = js.Cases(net.names, draw_rows(net, 256, scattered=True))
    packed, named = (
        compiled_run(jax.value_and_grad(likelihood(net)), js.to_logits(net, packed), cases)[0]
        for packed in (True, False)
    )
    result = f"{packed:.1f} s with packed logits, {named:.1f} s with logits by name"
    row("compiling the gradient of a chain of 1,000 nodes", result)


def mapped(name: str, net: js.Network) -> None:
    cases, logits = js.Cases(net.names, draw_rows(net, 10**6, True)), js.to_logits(net, True)

    def posterior(cases: js.Cases) -> jax.Array:
        return js.marginals(net, cases).packed

    table, by_row = (
        compiled_run(each, cases[:50_000])[1] for each in (posterior, jax.vmap(posterior))
    )
    row(f"`vmap` over 50,000 rows of `{name}`", f"{by_row / table:.2f} times a traced table")
    slope = jax.value_and_grad(likelihood(net, memory_limit=1e8))
    sets = logits + np.random.default_rng(0).normal(size=(1000, len(logits)))
    for what, (_, seconds, memory) in {
        "1,000 sets of parameters on 1,000 rows": compiled_run(
            jax.vmap(slope, (0, None)), sets, cases[:1000]
        ),
        "a million rows": compiled_run(slope, logits, cases),
    }.items():
        result = f"{seconds:.1f} s, {memory / 1e6:.0f} MB of working memory"
        row(f"the gradient of {what} of `{name}`", result)


def main() -> None:
    jax.jit(jnp.sin)(0.0)  # JAX's own start is no part of compiling.
    heading("Job", "Result")
    exactly_one()
    chain()
    mapped(*public_or_generated("alarm").popitem())


if __name__ == "__main__":
    main()
