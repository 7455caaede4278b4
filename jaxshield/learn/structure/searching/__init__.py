"""Score-based search for a graph, and measures of the graphs that it finds."""
