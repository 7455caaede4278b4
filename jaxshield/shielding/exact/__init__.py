"""Shields that are exact, a module for each method, and the choice among them."""
