"""From an order of elimination to pairwise contractions, bucket by bucket."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from itertools import combinations
from typing import Any

from opt_einsum.paths import PathOptimizer, ssa_to_linear

Path = list[tuple[int, ...]]
"""Contractions in order, each given by its operands."""
Scoped = tuple[frozenset[int], int]  # A tensor's variables, and its number.


class Elimination(PathOptimizer):
    """Eliminates variables in a given order. Any that the order lacks go first."""

    def __init__(self, given: Sequence[int] = ()) -> None:
        self.given = given

    def order(self, scopes: Iterable[Collection[int]], sizes: Mapping[int, int]) -> list[int]:
        """The variables of the scopes, in the order of elimination. Subclasses search for it."""
        present = set[int]().union(*scopes)
        return [*present.difference(self.given), *filter(present.__contains__, self.given)]

    def steps(self, scopes: Sequence[Collection[int]], sizes: Mapping[int, int]) -> Path:
        """The contractions to a scalar for each component. Each takes the next free number."""
        return _bucket_steps(scopes, self.order(scopes, sizes), sizes)

    def __call__(self, inputs: Any, output: Any, size_dict: Any, memory_limit: Any = None) -> Path:
        """The path to a scalar. Each step lists positions among the tensors that are left."""
        steps = self.steps(inputs, size_dict)
        left = sorted(set(range(len(inputs) + len(steps))).difference(*steps))
        return list(ssa_to_linear([*steps, tuple(left)] if len(left) > 1 else steps))


def _bucket_steps(
    scopes: Sequence[Collection[int]], order: Sequence[int], sizes: Mapping[int, int]
) -> Path:
    """Pairwise contractions that eliminate the variables in `order`, one scalar a component.

    Tensors are numbered: each result takes the next free number.
    """
    rank = {variable: place for place, variable in enumerate(order)}.__getitem__
    volume = cache(lambda scope: math.prod(map(sizes.__getitem__, scope)))
    buckets: list[list[Scoped]] = [[] for _ in order]
    for tensor, scope in enumerate(scopes):
        if scope:
            buckets[min(map(rank, scope))].append((frozenset(scope), tensor))
    path: Path = []
    for variable, bucket in zip(order, buckets, strict=True):
        if len(bucket) > 2:
            bucket = _merge_down(bucket, path, len(scopes), volume)
        path.append((bucket[0][1], bucket[1][1]) if len(bucket) == 2 else (bucket[0][1],))
        if scope := (bucket[0][0] | bucket[-1][0]) - {variable}:
            buckets[min(map(rank, scope))].append((scope, len(scopes) + len(path) - 1))
    return path


def _merge_down(
    bucket: list[Scoped], path: Path, leaves: int, volume: Callable[[frozenset[int]], int]
) -> list[Scoped]:
    """Multiply a bucket's tensors, smallest product first, until two are left."""

    def multiply(a: Scoped, b: Scoped) -> Scoped:
        path.append((a[1], b[1]))
        return a[0] | b[0], leaves + len(path) - 1

    if len(bucket) > 6:
        # A hub: pair neighbours in rounds, which keeps the tree shallow, equal scopes first.
        alike: dict[frozenset[int], list[Scoped]] = {}
        for tensor in bucket:
            alike.setdefault(tensor[0], []).append(tensor)
        for group in alike.values() if len(alike) > 1 else [bucket]:
            while len(group) > (1 if len(alike) > 1 else 2):
                products = map(multiply, group[::2], group[1::2])
                group[:] = [*products, *group[len(group) // 2 * 2 :]]
        bucket = [group[0] for group in alike.values()] if len(alike) > 1 else bucket
        bucket.sort(key=lambda tensor: -volume(tensor[0]))
    while len(bucket) > 2:
        pairs = combinations(range(len(bucket))[-12:], 2)
        _, i, j = min([(volume(bucket[i][0] | bucket[j][0]), i, j) for i, j in pairs])
        bucket.append(multiply(bucket.pop(j), bucket.pop(i)))
    return bucket
