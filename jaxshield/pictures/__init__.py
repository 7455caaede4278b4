"""Pictures of networks and results. Matplotlib and Graphviz are imported on first use."""

from jaxshield.pictures.dispatch import plot

__all__ = ["plot"]
