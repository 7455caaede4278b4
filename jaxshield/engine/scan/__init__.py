"""Exact inference over time, by the interface algorithm for dynamic Bayesian networks.

A *slice* is the factor graph of one time step. Its *interface* is the set of hidden variables that
the next step depends on, and a *message* is a table over the interface. A *scan* plans the slice
once, and runs that plan forward over the steps and, for most tasks, back again. On a hidden Markov
model this is the forward-backward algorithm, or Viterbi's.

As elsewhere in the engine, a *row* is one case: here a whole sequence. `solve.scan` is the entry.
"""
