"""Joining many traced arrays into one vector, under each of JAX's transformations."""

import re

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.packing import join
from tests.compiling import jit

ARRAYS = [np.random.default_rng(n).random((2, 3) if n % 3 else (2,)) for n in range(10)]


def cubes(arrays):
    return (join(arrays) ** 3).sum() / 3


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def test_derivatives_go_back_to_each_array():
    slopes, values = jax.grad(cubes), flat(ARRAYS)
    np.testing.assert_allclose(flat(slopes(ARRAYS)), values**2, rtol=1e-5)

    def further(arrays):
        forward = jax.jvp(slopes, (arrays,), (arrays,))[1]
        reverse = jax.grad(lambda arrays: sum(x.sum() for x in slopes(arrays)))(arrays)
        batch = jax.vmap(slopes)([jnp.stack([x, 2 * x]) for x in arrays])
        return forward, reverse, [x[1] for x in batch]

    expected = [2 * values**2, 2 * values, 4 * values**2]
    np.testing.assert_allclose([*map(flat, jit(further)(ARRAYS))], expected, rtol=1e-5)


def test_the_starts_of_slices_stay_unknown_to_the_compiler():
    """Otherwise it compiles a kernel for each array, which takes seconds for a large network."""
    text = jit(jax.grad(cubes)).lower(ARRAYS).compile().as_text()
    starts = re.findall(r"u32\[\] get-tuple-element\(", text[text.index("ENTRY") :])
    assert len(starts) == len(ARRAYS)
