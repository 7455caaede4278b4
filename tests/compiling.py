"""Quicker compiling, for programs that run once or twice. Compiling is most of the tests' time."""

from functools import partial

import jax

UNSPLIT = {"xla_cpu_parallel_codegen_split_count": 1}
QUICK = UNSPLIT | {"xla_backend_optimization_level": 0}
"""XLA generates its usual code, and LLVM does not optimise that."""

OLDER_GENERATOR = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
"""XLA's older code generator, in the versions that have it, takes half the time."""

QUICKEST = QUICK | OLDER_GENERATOR

jit = partial(jax.jit, compiler_options=QUICKEST)
