"""Score a workbook of measurements with a Netica model, update the model, and save it whole.

    python examples/update_netica.py

The model is pump.dne, beside this file. Two small workbooks are written first, in place of yours.
Reading them needs the extra `excel`: `pip install ".[excel]"`.
"""

from pathlib import Path

import openpyxl

import jaxshield as js

MEASURED = [("Temperature", "Vibration"), (41.5, 1.2), (60, 4.5), (115, 7.9), (83, None)]
OPENED = [
    ("Temperature", "Vibration", "Bearing"),
    (55, 2.0, "good"),
    (72, 3.1, "good"),
    (78, 6.4, "worn"),
    (96, 5.2, "worn"),
    (101, 3.9, "worn"),
]


def write_workbook(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.worksheets[0].append(row)
    book.save(path)


def main():
    write_workbook("measured.xlsx", MEASURED)
    write_workbook("opened.xlsx", OPENED)

    net = js.load(Path(__file__).with_name("pump.dne"))
    print(net["Temperature"].bands, net["Temperature"].details, sep="\n")
    worn = js.marginals(net, "measured.xlsx")["Bearing", "worn"]
    for (temperature, vibration), chance in zip(MEASURED[1:], worn, strict=True):
        print(f"Temperature {temperature}, vibration {vibration}: P(worn) = {chance:.4f}")

    # Each row counts as the cases that the file gives it. Alarm has none, and keeps its table.
    updated = js.update(net, "opened.xlsx").network
    print(f"\n{updated.table('Temperature')}\nExperience: {updated['Temperature'].experience}")

    js.save(updated, "pump_updated.dne")
    print("\nSaved pump_updated.dne, with its comments, levels, equation, constant and node set.")


if __name__ == "__main__":
    main()
