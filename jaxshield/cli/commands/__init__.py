"""A module for each command. Its `run` takes the arguments that `cli.parser` has read."""
