"""The keyword arguments that queries share, declared so that a type checker knows them."""

from typing import Any

from jaxshield.engine.options import RunOptions
from jaxshield.evidence.reading import Reading, SequenceReading


class QueryOptions(RunOptions, Reading, total=False):
    """Those of every call that takes evidence and runs a model."""

    ignore: Any
    """The columns to skip."""


class SequenceOptions(QueryOptions, SequenceReading, total=False):
    """Those of a call that takes evidence over time."""


class ResumingOptions(SequenceOptions, total=False):
    """Those of a call that can go on from an earlier one's last step."""

    after: Any
    """The state of an earlier call, to go on from."""


class FilterOptions(ResumingOptions, total=False):
    """Those of `marginals` on a `DynamicNetwork`."""

    filtered: bool


class LoopyOptions(QueryOptions, total=False):
    """Those of `marginals(method="loopy")`."""

    damping: float | None
    max_iterations: int | None
    tolerance: float


class SamplingOptions(QueryOptions, total=False):
    """Those of `marginals(method="sampling")`."""

    samples: int
    seed: int


class MethodOptions(LoopyOptions, SamplingOptions):
    """Those of any method of `marginals`."""


class AnyModelOptions(MethodOptions, FilterOptions):
    """Those of `marginals` on any kind of model."""


class PathOptions(SequenceOptions, total=False):
    """Those of `sample` on any kind of model."""

    steps: int | None


class MarginalsOptions(MethodOptions, total=False):
    """Those of a call that passes them on to `marginals`."""

    method: str
    impossible: str


class EffectOptions(MarginalsOptions, total=False):
    """Those of `side_effects` on a network or an influence diagram."""

    memory: str
