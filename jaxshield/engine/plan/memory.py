"""The memory of a dense pass, and checkpointing: recomputing large tensors in place of storing
them.
"""

from itertools import accumulate, takewhile

from jaxshield.engine.plan.plan import Plan

TERMS_A_CALL = 6000
"""The multiply-adds that take as long as one contraction takes to start."""

_STORED_SHARE = 0.3
"""The share of the memory for the small tensors that stay stored."""
_DEEPEST = 32
"""The longest chain of recomputed tensors, which bounds how often each is recomputed."""


def stack_bytes(plan: Plan, wide: bool) -> int:
    """The part of `peak_bytes` that a plan's stacks hold, which recomputing does not lower."""
    if not plan.stacks:
        return 0
    results = 3 * plan.entries * (plan.task.kind == "marginals") + 2 * len(plan.sizes)
    return (12 if wide else 8) * plan.stacks.entries + 8 * results


def peak_bytes(plan: Plan, wide: bool) -> int:
    """The working memory of a pass for one row. A `wide` number has an exponent of 4 bytes."""
    if plan.stacks:
        return stack_bytes(plan, wide) + peak_bytes(plan.rest, wide)
    tree = plan.tree
    volumes = tree.volumes
    if plan.recomputed:
        held = sum(volumes) - sum(volumes[tensor] for tensor in plan.recomputed)
        held += _passing_entries(plan, wide)
    else:
        largest, unreduced = max(volumes, default=1), max(tree.step_costs, default=1)
        kept = plan.outputs or plan.handed_back or plan.task.kind != "marginals"
        held = sum(volumes) if kept else 2 * largest
        # A step holds rearranged copies of its operands, and adjoints as large as they are.
        held += 4 * unreduced if wide else 4 * largest + (plan.task.kind == "max") * unreduced
    outputs = 3 * sum(tree.volume(output.scope) for output in plan.outputs)
    return (12 if wide else 8) * (held + outputs)


def choose_recomputed(plan: Plan, memory: float) -> None:
    """Set `plan.recomputed` to all but the smallest tensors, which fit in a share of `memory`."""
    volumes, room = plan.tree.volumes, _STORED_SHARE * memory / 8
    ordered = sorted(volumes)
    fitting = len(list(takewhile(lambda total: total <= room, accumulate(ordered))))
    depths: dict[int, int] = {}
    for step in plan.tree.steps if fitting < len(ordered) else ():
        depth = 1 + max(depths.get(step.left, 0), depths.get(step.right, 0))
        if volumes[step.result] >= max(ordered[fitting], 2) and depth <= _DEEPEST:
            depths[step.result] = depth
    plan.recomputed = frozenset(depths)


def repeated_work(plan: Plan) -> int:
    """The multiply-adds that recomputing adds to a pass. Each call counts as `TERMS_A_CALL`."""
    plan, making = plan.rest, dict[int, int]()
    for step, cost in zip(plan.tree.steps, plan.tree.step_costs, strict=True):
        if step.result in plan.recomputed:
            making[step.result] = (
                cost + TERMS_A_CALL + making.get(step.left, 0) + making.get(step.right, 0)
            )
    return sum(making.values())


def _passing_entries(plan: Plan, wide: bool) -> int:
    """The most entries that recomputed tensors, adjoints and a step's copies hold at one time.

    The first loop follows the forward pass: `making` is the peak while a tensor is recomputed. The
    second follows the backward pass: `waiting` counts the adjoints that are made but not yet used.
    """
    tree = plan.tree
    size = [*tree.volumes, 0]
    unstored = [volume * (tensor in plan.recomputed) for tensor, volume in enumerate(size)]
    making, copies, peak = [0] * len(size), {}, 0
    for (left, right, result, _, maximise), cost in zip(tree.steps, tree.step_costs, strict=True):
        copies[result] = size[left] + size[right] + size[result] + cost * (4 if wide else maximise)
        step = unstored[left] + unstored[right] + copies[result]
        need = max(making[left], unstored[left] + making[right], step)
        making[result], peak = need * (result in plan.recomputed), max(peak, need)
    waiting = 0
    for left, right, result, _, _ in reversed(tree.steps):
        if result in plan.adjoints:
            for tensor, other in (left, right), (right, left):
                if tensor in plan.adjoints:
                    peak = max(peak, waiting + max(making[other], unstored[other] + copies[result]))
                    if tensor in plan.readers:
                        peak = max(peak, waiting + making[tensor] + 3 * size[tensor])
                    waiting += size[tensor] * (tensor >= len(plan.leaves))
            waiting -= size[result]
    return peak
