"""An identity function whose derivative is NaN, for derivatives that would be silently wrong."""

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxshield.tracing import Array


@jax.custom_jvp
def with_nan_derivative(array: Array) -> Array:
    """The same values. Any derivative by them is NaN, and those by other arrays stay right."""
    return array


def _nan_unless_zero(tangent: jax.Array) -> jax.Array:
    return jnp.where(tangent == 0, tangent, jnp.nan)


# A product with NaN would also turn a tangent of 0 into NaN, and so spoil the derivatives by other
# arrays. `where` avoids that, but JAX cannot transpose it, so it is declared as a linear primitive.
_NAN_TANGENT = Primitive("jaxshield_nan_tangent")
_NAN_TANGENT.def_impl(_nan_unless_zero)
_NAN_TANGENT.def_abstract_eval(lambda tangent: tangent)
ad.deflinear(_NAN_TANGENT, lambda cotangent: [cotangent * jnp.nan])
batching.defvectorized(_NAN_TANGENT)
mlir.register_lowering(_NAN_TANGENT, mlir.lower_fun(_nan_unless_zero, multiple_results=False))
with_nan_derivative.defjvp(lambda x, dx: (with_nan_derivative(*x), _NAN_TANGENT.bind(*dx)))
