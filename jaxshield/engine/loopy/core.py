"""The 2-core of a factor graph: what is left without the trees that hang off its loops."""

from collections import defaultdict


def loop_core(scopes: list[set[int]]) -> tuple[dict[int, set[int]], int]:
    """Strip from `scopes`, in place, all that hangs off the loops of their factor graph.

    Returns the factors of each variable that is left, and the number of rounds that it took.
    """
    factors_of: dict[int, set[int]] = defaultdict(set)
    for factor, scope in enumerate(scopes):
        if len(scope) > 1:
            for variable in scope:
                factors_of[variable].add(factor)
    return factors_of, strip(scopes, factors_of, [v for v in factors_of if len(factors_of[v]) == 1])


def strip(scopes: list[set[int]], factors_of: dict[int, set[int]], leaving: list[int]) -> int:
    """Remove variables, then those left in one factor, and so on. Returns the number of rounds."""
    rounds = 0
    while leaving:
        rounds, following = rounds + 1, []
        for variable in leaving:
            for factor in factors_of.pop(variable, ()):
                scopes[factor].remove(variable)
                if len(scopes[factor]) == 1:
                    last = scopes[factor].pop()
                    factors_of[last].remove(factor)
                    if len(factors_of[last]) <= 1:
                        following.append(last)
        leaving = following
    return rounds
