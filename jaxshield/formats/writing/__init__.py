"""The steps that all writers share. `preparation.prepare` runs them, by a format's `rules`."""
