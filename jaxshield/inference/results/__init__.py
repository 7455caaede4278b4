"""What the queries return."""
