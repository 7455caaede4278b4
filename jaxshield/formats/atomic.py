"""Replacing a file in one step, or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new binary file, which takes the place of `path` if the block ends without an error."""
    if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device must stay one.
        with open(path, "wb") as file:
            yield file
        return
    target = Path(path).resolve()
    if target.exists() and not os.access(target, os.W_OK):  # Renaming would pass over this.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    scratch = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with open(scratch, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        os.replace(scratch, target)
    except OSError as error:
        if error.filename not in (None, os.fspath(scratch)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        scratch.unlink(missing_ok=True)
