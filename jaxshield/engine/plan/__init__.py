"""From the shapes of a job to a tree of contractions: orders, pruning and memory."""
