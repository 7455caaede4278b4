"""Shields and constraints as nodes of an ordinary network."""
