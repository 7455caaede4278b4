"""The nodes that constraints tie together, and the problem that each such group poses."""
