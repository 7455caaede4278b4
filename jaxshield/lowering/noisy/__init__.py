"""Noisy nodes without children (*leaves*), lowered for one case at a time.

In a diagnostic network, thousands of findings are each a noisy-or or noisy-max of some of hundreds
of diseases. One graph with all of them has a hopeless treewidth, but a case needs little of it: a
finding that is off factorises over its causes, and one that is blank drops out.

`leaves` decides when to work this way, `links` holds the noisy tables, `case` builds the graph of
one row, `sweep` orders it, `blanks` gives the posteriors of blank findings, and `solving` runs the
engine's tasks with these.
"""
