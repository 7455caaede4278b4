"""The options of `fit` that steer its optimiser, checked against each other."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from jaxshield.engine.types import Rows
from jaxshield.errors import OptionError, check_choice, check_whole
from jaxshield.learn.fitting.optimisers.objective import Stopping


def check_tolerance(tolerance: Any) -> None:
    if not (isinstance(tolerance, Real) and float(tolerance) >= 0):
        raise OptionError(f"tolerance must be a number such as 1e-6, not {tolerance!r}.")


@dataclass(frozen=True)
class Settings:
    """The fields are the arguments of `fit`, with the targets as node numbers. See `checked`."""

    method: str
    loss: Any
    targets: tuple[int, ...]
    optimizer: Any
    batch_size: int | None
    restarts: int | None
    max_iterations: int
    tolerance: float | None
    seed: int

    def __post_init__(self) -> None:
        check_choice("method", self.method, ("auto", "counts", "em", "gradient"))
        if not callable(self.loss):
            check_choice("loss", self.loss, ("likelihood", "conditional", "squared"))
        if bool(self.targets) != (self.loss in ("conditional", "squared")):
            raise OptionError(
                'targets, the nodes to predict, go with loss="conditional" or loss="squared". '
                "Give both options or neither."
            )
        if self.needs_gradient and self.method in ("counts", "em"):
            raise OptionError('loss, optimizer and batch_size need method="gradient" or "auto".')
        if self.optimizer is not None and not hasattr(self.optimizer, "update"):
            raise OptionError(
                f"optimizer={self.optimizer!r} is not an optax optimiser. Give one such as "
                "optax.adam(0.1)."
            )
        if self.tolerance is not None:
            check_tolerance(self.tolerance)

    @staticmethod
    def checked(*options: Any) -> "Settings":
        """The settings from the caller's values of the fields, with counts such as 1e3 as ints."""
        given = Settings(*options)
        batch_size, restarts = given.batch_size, given.restarts
        return replace(
            given,
            batch_size=None if batch_size is None else check_whole("batch_size", batch_size, 1),
            restarts=None if restarts is None else check_whole("restarts", restarts, 1),
            max_iterations=check_whole("max_iterations", given.max_iterations),
            seed=check_whole("seed", given.seed),
        )

    @property
    def uses_optax(self) -> bool:
        return self.optimizer is not None or self.batch_size is not None

    @property
    def needs_gradient(self) -> bool:
        return self.uses_optax or self.loss != "likelihood"

    def stopping(self, unit: float) -> Stopping:
        """When to stop, if one observation has the weight `unit`."""
        default = 1e-2 if self.batch_size else 1e-6
        tolerance = default if self.tolerance is None else self.tolerance
        return Stopping(self.max_iterations, tolerance * unit)

    def check_user_loss(self, arity: int, rows: Rows) -> None:
        """Refuse what a loss of so many arguments would silently leave unused."""
        if arity == 1 and self.batch_size:
            raise OptionError("batch_size needs a loss that takes the batch: loss(net, cases).")
        if arity < 3 and rows.weights is not None:
            raise OptionError("weights need a loss that takes them: loss(net, cases, weights).")
