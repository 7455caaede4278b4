"""Results that print as a table."""

from abc import abstractmethod

from jaxshield.display import Sheet


class Shown:
    """A base for results that print as one table, in a terminal and in a notebook."""

    @abstractmethod
    def sheet(self) -> Sheet:
        """The table that printing the result shows."""

    def __repr__(self) -> str:
        return self.sheet().text()

    def _repr_html_(self) -> str:
        return self.sheet().html()
