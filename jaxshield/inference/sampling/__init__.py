"""Drawing samples, and estimating marginals from them."""
