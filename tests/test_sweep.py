"""The sweep of benchmarks keeps up with the public names. Nothing is timed here."""

from benchmarks.sweep.coverage import uncovered
from benchmarks.sweep.entries import ENTRIES


def test_every_public_function_method_and_command_has_an_entry():
    assert uncovered(ENTRIES) == []


def test_a_missing_entry_is_found_whatever_its_kind():
    dropped = ["Cases", "Network.with_arc", "Update.changes", "jaxshield fit", "learn.search"]
    assert uncovered([entry for entry in ENTRIES if entry.name not in dropped]) == dropped
