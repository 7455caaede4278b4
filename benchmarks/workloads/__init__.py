"""Workloads A to G: all marginals, beside pyAgrum and compiled-knowledge, and under `jit`."""
