"""Solving influence diagrams by backward induction.

The decisions are solved one at a time. The engine finds the expected utility of each option, and
the maximum over the options becomes a utility for the decisions that are left.
"""
