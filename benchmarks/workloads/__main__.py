"""Time all marginals beside pyAgrum and compiled-knowledge, and check that the answers agree."""

import argparse
import json
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks.inputs import find_networks, generate
from benchmarks.workloads import report
from benchmarks.workloads.running import measure, write_model


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workloads", description=__doc__)
    add = parser.add_argument
    add("networks", nargs="*", help="names in $JAXSHIELD_DATA/networks, or model files")
    add("--workloads", default="ABCDEFG", type=str.upper, help="letters from ABCDEFG")
    installed = [peer for peer in report.PEERS if find_spec(peer)]
    add("--peers", nargs="*", choices=list(report.PEERS), default=installed)
    add("--cap", type=float, default=45, help="seconds that a peer gets for one network")
    add("--span", type=float, default=1.0, help="seconds to spend on each steady rate")
    add("--longest", type=float, default=60, help="seconds that a table of E may take")
    add("--options", default="{}", help='for jaxshield, as JSON: {"dtype": "float32"}')
    add("--json", type=Path, help="save the raw measurements here")
    add("--chart", type=Path, help="save a chart here")
    settings = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(generate(2), "tiny", folder)
        for network, net in find_networks(settings.networks).items():
            print(f"measuring {network}", file=sys.stderr)
            results[network] = measure(network, net, folder, settings)
            if settings.json:
                settings.json.write_text(json.dumps(results))
    print(report.tables(results, settings.workloads))
    if settings.chart:
        report.chart(results, settings.chart)


if __name__ == "__main__":
    main()
