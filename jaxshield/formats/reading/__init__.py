"""The steps that all readers share: collecting drafts of nodes, and checking them into a model."""
