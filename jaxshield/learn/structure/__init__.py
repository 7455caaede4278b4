"""Learning a network's arcs and hidden nodes from a table."""
