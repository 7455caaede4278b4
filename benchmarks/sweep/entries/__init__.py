"""What the sweep times, by topic. Each call grows along each dimension in which its users grow."""

from benchmarks.sweep.entries import commands, decisions, files, learning, models, queries, temporal

TOPICS = models, queries, temporal, decisions, learning, files, commands
ENTRIES = [entry for topic in TOPICS for entry in topic.ENTRIES]
