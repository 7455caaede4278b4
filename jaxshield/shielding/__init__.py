"""Constraints and their shields: as factors for queries, and as nodes for exported networks.

A constraint c on the *effect nodes* (or *members*) E of a *group* holds with probability

    f(s) = sum over e of c(e) * product of P(e_i | parents)

given a state s of the *shield nodes*, the members' parents outside E. Conditioning on c multiplies
the distribution of s by f(s), which is the side effect. A *shield* multiplies it by a stand-in g(s)
for 1/f(s), which undoes that (Crowley 2005, "the thesis").

    groups/    finds the groups, enforces their rules, and computes f and its zeros
    exact/     exact shields, and those that a query needs
    fitted/    shields that are fitted to f
    stacked/   many problems of one shape, as arrays
    export/    shields as the nodes of an ordinary network
    methods    the public calls, which hand over to `separate` or `stacked.batches`
"""
