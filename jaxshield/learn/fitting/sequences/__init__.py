"""Fitting a dynamic network: what differs from the fit of a `Network`."""
