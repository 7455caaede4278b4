"""The most probable causes in a network with many noisy leaves.

`lowering.noisy` answers other queries by chains of helper variables, one cause after another. That
order is not open to a maximum, as all helpers must be summed before any cause is maximised.

A leaf is *off* in its lowest state, and *on* in any other. The *push* of a cause's state is -ln of
the probability that it leaves the leaf below its observed rank, given that it does not pass that
rank. Pushes add up over the causes, and a leaf that is on has the probability

    P(no cause passes the rank) * (1 - exp(-total push)).
"""
