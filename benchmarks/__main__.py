"""Run every benchmark whose results stand in the manual, one after another.

A page marks each place with `<!-- python -m benchmarks.NAME ARGUMENTS -->` and `<!-- end -->`.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.measuring import timed

ROOT = Path(__file__).parents[1]
PLACE = re.compile(r"^<!-- python (-m benchmarks\..+?) -->\n.*?^<!-- end -->$", re.M | re.S)


def pages() -> list[Path]:
    return sorted((ROOT / "docs").glob("*.md"))


def results(arguments: str) -> str | None:
    """What a benchmark prints, or None if it fails."""
    command = [sys.executable, *arguments.split()]
    seconds, done = timed(subprocess.run, command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    outcome = "failed" if done.returncode else "done"
    print(f"{done.stdout}\n`python {arguments}`: {outcome} in {seconds:.0f} s\n", flush=True)
    return None if done.returncode else done.stdout.strip()


def write(page: Path, arguments: str, text: str) -> None:
    block = f"<!-- python {arguments} -->\n\n{text}\n\n<!-- end -->"
    before = page.read_text("utf-8")
    page.write_text(PLACE.sub(lambda m: block if m[1] == arguments else m[0], before), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the commands that hold one of these")
    parser.add_argument("--write", action="store_true", help="put the results into the pages")
    settings, failed = parser.parse_args(), []
    for page in pages():
        for arguments in PLACE.findall(page.read_text("utf-8")):
            if settings.words and not any(word in arguments for word in settings.words):
                continue
            if (text := results(arguments)) is None:
                failed.append(arguments)
            elif settings.write:
                write(page, arguments, text)
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
