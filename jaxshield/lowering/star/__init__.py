"""Exact answers under a count of at least, at most or exactly one over very many nodes.

This is a second numeric path beside the engine, for one shape of graph, the *star*: given a few hub
variables, only the count joins the many small parts (`arms`). It exists for two reasons.

Marginals for a table of rows (`marginals`). The engine contracts each of thousands of arms for each
row, and the mass of so many observations underflows, so that it runs the rows again with exponents.
On a star the count has a closed form in sums over the arms, which for all rows are a few matrix
products, in logarithms. The engine could answer these queries, only more slowly, and it still takes
the rows for which the closed form would lose digits.

The best state of the counted nodes (`best`). Summing out the hubs joins all those nodes in one
clique, so the engine cannot answer at all. A branch and bound over the arms can.
"""
