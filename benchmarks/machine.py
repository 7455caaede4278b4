"""The machine, and the versions of the libraries, on which the benchmarks run."""

import platform
import re
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import jax
import psutil

from benchmarks.measuring import heading, row

PEERS = ("pyAgrum", "compiled-knowledge", "pgmpy", "PyBNesian", "dynamax", "hmmlearn")


def processor() -> str:
    listing = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else []
    return names[0] if names else platform.processor()


def installed(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"


def main() -> None:
    memory = psutil.virtual_memory().total / 2**30
    software = [f"Python {platform.python_version()}", *map(installed, ["JAX", "NumPy", "pandas"])]
    heading("Set-up", "")
    row("Machine", f"{psutil.cpu_count()} cores, {processor()}, {memory:.0f} GiB")
    row("JAX's device", jax.devices()[0].device_kind)
    row("Software", ", ".join(software))
    row("Peers", ", ".join(map(installed, PEERS)))


if __name__ == "__main__":
    main()
