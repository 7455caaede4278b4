"""The time and the peak memory of a call, in a process of its own."""

import gc
import io
import logging
import multiprocessing
import tempfile
import threading
from collections.abc import Callable
from contextlib import chdir, redirect_stderr, redirect_stdout
from typing import Any, NamedTuple

import psutil

from benchmarks.measuring import CLOCK, timed
from benchmarks.sweep.entries import ENTRIES

PATIENCE = 300 if CLOCK == "processor" else 100
"""Seconds of wall time after which a process is ended, and its entry has failed."""


class Reading(NamedTuple):
    seconds: float
    megabytes: float
    """The most that the process grew during the call."""


def resident() -> float:
    """The megabytes that this process holds."""
    return psutil.Process().memory_info().rss / 1e6


def measure(call: Callable[[], Any]) -> Reading:
    gc.collect()
    seen, done = [resident()], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            seen.append(resident())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    seconds, result = timed(call)
    done.set()
    watcher.join()
    peak = max(*seen, resident())
    del result
    return Reading(seconds, peak - seen[0])


def readings(number: int) -> list[Reading]:
    """A reading for each size of `ENTRIES[number]`, taken in an empty folder with no output."""
    entry = ENTRIES[number]
    gc.freeze()  # Or each collection walks all the preloaded libraries.
    logging.getLogger("jaxshield").setLevel(logging.ERROR)
    unread = io.TextIOWrapper(io.BytesIO())
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        redirect_stdout(unread),
        redirect_stderr(unread),
    ):
        return [measure(entry.prepare(size)) for size in entry.sizes]


def in_forked_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result from a copy of a process that has imported the libraries, and run nothing."""
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        result = pool.apply_async(function, arguments).get(PATIENCE)
        pool.close()
        pool.join()
    return result
