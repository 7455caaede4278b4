"""Running a command: notices and errors as single lines, and the exit code."""

import logging
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from jaxshield.cli.advice import for_command, with_flags
from jaxshield.cli.output import printable
from jaxshield.cli.overwriting import check_outputs
from jaxshield.errors import JaxShieldError, in_command

_BROKEN_PIPE = 141


def run(args: Namespace) -> int:
    """Run the command that `args` names, and return the exit code."""
    outside = in_command.set(True)
    try:
        with _notices(args), _exit_when_terminated():
            check_outputs(args)
            import_module(f"jaxshield.cli.commands.{args.command}").run(args)
            sys.stdout.flush()
        return 0
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except JaxShieldError as error:
        message = str(for_command(error, args))
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
    except MemoryError:
        message = "The machine is out of memory. Ask for fewer nodes, or free some."
    finally:
        in_command.reset(outside)
    _complain(f"error: {message}", args)
    return 1


def _complain(message: str, args: Namespace) -> None:
    line = " ".join(with_flags(message, args).splitlines())
    print(f"jaxshield: {printable(line)}", file=sys.stderr)


class _Notices(logging.Handler):
    """Prints each notice once, however many chunks of a table give rise to it."""

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.args, self.printed = args, set[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self.printed:
            self.printed.add(message)
            _complain(f"note: {message}", self.args)


@contextmanager
def _notices(args: Namespace) -> Iterator[None]:
    logger, handler = logging.getLogger("jaxshield"), _Notices(args)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def _exit_when_terminated() -> Iterator[None]:
    """Unwind on SIGTERM as on Ctrl-C, so that a half-written scratch file is removed."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
