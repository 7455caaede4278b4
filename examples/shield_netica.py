"""Shield the constraint node of a Netica model, and save a model that Netica can open.

    python examples/shield_netica.py [MODEL.dne NODE STATE] [--output shielded.dne]

NODE is the childless node that the model always observes in STATE. Without arguments the model is
ferry.dne, beside this file, where someone must be the skipper.
"""

import argparse
import sys
from pathlib import Path

import jaxshield as js


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=Path(__file__).with_name("ferry.dne"))
    parser.add_argument("node", nargs="?", default="Crewed")
    parser.add_argument("state", nargs="?", default="yes")
    parser.add_argument("--output", default="shielded.dne")
    arguments = parser.parse_args()

    # Any other findings in the file stay entered. findings="drop" would clear them.
    model = js.load(arguments.model, findings="keep")
    net = js.as_constraint(model, arguments.node, arguments.state)
    print("What the observed node does to the model:", js.side_effects(net), sep="\n")

    shielded = js.shield(net)
    js.save(shielded.network, arguments.output)
    print(f"\n{shielded}\n\nSaved {arguments.output}, with its findings entered.")

    saved, wanted = js.marginals(js.load(arguments.output)), js.marginals(net)
    gap = max(abs(saved[name] - wanted[name]).max() for name in net)
    print(f"Largest difference between the saved model and the shielded one: {gap:.1e}")


if __name__ == "__main__":
    try:
        main()
    except (js.JaxShieldError, OSError) as error:
        sys.exit(str(error))
