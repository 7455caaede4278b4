"""The optimisers of a fit. Each takes a start and a `Stopping` rule, and returns a `Run`."""
