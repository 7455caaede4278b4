"""An identity function whose derivative is NaN, for derivatives that would be silently wrong."""

from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp

from jaxshield.tracing import Array


@jax.custom_jvp
def with_nan_derivative(array: Array) -> Array:
    """The same values. Any derivative by them is NaN, and those by other arrays stay right."""
    return array


def _nan_unless_zero(tangent: jax.Array) -> jax.Array:
    return jnp.where(tangent == 0, tangent, jnp.nan)


@cache
def _nan_tangent() -> Callable[[jax.Array], jax.Array]:
    """`_nan_unless_zero` as a linear primitive of JAX.

    A product with NaN would also turn a tangent of 0 into NaN, and so spoil the derivatives by
    other arrays. `where` avoids that, but JAX cannot transpose it unless it is declared linear.
    """
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

    primitive = Primitive("jaxshield_nan_tangent")
    primitive.def_impl(_nan_unless_zero)
    primitive.def_abstract_eval(lambda tangent: tangent)
    ad.deflinear(primitive, lambda cotangent: [cotangent * jnp.nan])
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, mlir.lower_fun(_nan_unless_zero, multiple_results=False))
    return primitive.bind


with_nan_derivative.defjvp(lambda x, dx: (with_nan_derivative(*x), _nan_tangent()(*dx)))
