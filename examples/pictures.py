"""Draw the pictures of the manual. Needs the extra `plot`: `pip install ".[plot]"`.

Run it with `python examples/pictures.py [FOLDER]`.
"""

import sys
from pathlib import Path

from exclusive_causes import pump
from instructors import instructors

import jaxshield as js


def main():
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "pictures")
    folder.mkdir(parents=True, exist_ok=True)
    course, machine, seen = instructors(), pump(), {"Vibration": "yes"}

    js.plot(course, conditioned=True, path=folder / "instructors.png")
    js.plot(js.side_effects(course), path=folder / "side-effects.png")
    js.plot(js.shield(course), {"T_A": "no"}, path=folder / "shielded.png")
    slopes = js.sensitivity(machine, "Bearing", "yes", seen)
    js.plot(slopes, top=8, path=folder / "sensitivity.png")
    case = {"W_A": "yes", "T_B": "no", "I_C": "no"}
    js.plot(js.impact(course, "T_A", case), path=folder / "impact.png")
    js.plot(js.uncertainty(machine, seen, experience=200), path=folder / "intervals.png")
    scores = js.evaluate(course, js.sample(course, 2000), "W_A")
    js.plot(scores, path=folder / "calibration.png")
    print("Wrote", *sorted(folder.glob("*.png")), sep="\n  ")


if __name__ == "__main__":
    main()
