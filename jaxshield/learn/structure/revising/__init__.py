"""Changing a network by its likelihood on held-out rows: node selection and hidden nodes."""
