"""Marking a traced array's derivatives as unknown, while all other derivatives stay right."""

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxshield.tracing import Array


@jax.custom_jvp
def with_nan_derivative(array: Array) -> Array:
    """The same values. Any derivative by them is NaN."""
    return array


def _nan_unless_zero(tangent: jax.Array) -> jax.Array:
    return jnp.where(tangent == 0, tangent, jnp.nan)


# A plain product with NaN would also spoil the directions in which the array stays as it is.
_POISON = Primitive("jaxshield_poison")
_POISON.def_impl(_nan_unless_zero)
_POISON.def_abstract_eval(lambda tangent: tangent)
ad.deflinear(_POISON, lambda cotangent: [cotangent * jnp.nan])
batching.defvectorized(_POISON)
mlir.register_lowering(_POISON, mlir.lower_fun(_nan_unless_zero, multiple_results=False))
with_nan_derivative.defjvp(lambda x, dx: (with_nan_derivative(*x), _POISON.bind(*dx)))
