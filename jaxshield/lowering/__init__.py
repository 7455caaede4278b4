"""A model as a factor graph, and gradients from that graph back to its tables."""
