"""From a plan to a list of multiply-adds, and from that to its derivatives."""
