"""Reading a table that no model describes: the states, bands and ids of its columns."""
