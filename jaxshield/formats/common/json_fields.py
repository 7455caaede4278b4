"""The JSON form of a shield's record, fitted zeros and experience, for JSON files and notes."""

import base64
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxshield.formats.common.limits import MAX_ENTRIES
from jaxshield.formats.common.version1_shields import check_and_bind
from jaxshield.model.binding import bind, cover_of
from jaxshield.model.network import Network
from jaxshield.model.records import Binding, Mask, Obstacle, Seal, ShieldRecord


def shield_fields(net: Network) -> dict[str, Any] | None:
    """The record of the network's shield, or None. The network must have been checked.

    The checksums are taken anew, as the tables that are written may have been expanded to plain
    ones.
    """
    if (record := net.structure.shielded) is None:
        return None
    seals, obstacles, _ = bind(net, cover_of(net))
    return {
        "error": float(record.error),
        "certified": bool(record.certified),
        "log_findings": float(record.log_findings),
        "seals": seals,
        "obstacles": [
            (group, [(scope, _mask_fields(mask)) for scope, mask in factors])
            for group, factors in obstacles
        ],
    }


def with_shield_record(net: Network, fields: dict[str, Any] | None) -> Network:
    """The reverse of `shield_fields`. The network's `checked` then finds out if it is stale."""
    if fields is None:
        return net
    log_findings = float(fields.get("log_findings", 0.0))
    record = ShieldRecord(float(fields["error"]), fields["certified"] is True, log_findings)
    if "seals" not in fields:
        return net.replace(shielded=check_and_bind(net, record))
    seals = tuple(_seal(len(fields["seals"]), *seal) for seal in fields["seals"])
    obstacles = tuple(_obstacle(seals, *obstacle) for obstacle in fields["obstacles"])
    return net.replace(shielded=record.bound(Binding(seals, obstacles)))


def _seal(count: int, *fields: Any) -> Seal:
    """One node of a shield's record, which has `count` of them."""
    name, position, states, group, parents, helper, finding, checksums = fields
    _require(position >= 0 and all(parent in range(count) for parent in parents))
    _require(finding is None or finding in range(len(states)))
    return Seal(
        str(name),
        int(position),
        tuple(states),
        None if group is None else int(group),
        tuple(map(int, parents)),
        bool(helper),
        None if finding is None else int(finding),
        tuple(map(float, checksums)),
    )


def _obstacle(seals: tuple[Seal, ...], group: Any, factors: Any) -> Obstacle:
    """The states that a shield takes to be impossible, checked against the sizes of their nodes."""
    read = tuple((tuple(map(int, scope)), read_mask(mask)) for scope, mask in factors)
    sizes = {number: len(seal.states) for number, seal in enumerate(seals)}
    _require(bool(read))
    for scope, mask in read:
        for variable, size in zip(scope, mask.shape, strict=True):
            _require(variable < len(seals) and sizes.setdefault(variable, size) == size)
    return Obstacle(int(group), read)


def experience_field(counts: np.ndarray) -> Any:
    """Experience as nested lists, or as one number if all rows have the same."""
    return (counts if counts.min() < counts.max() else counts.max()).tolist()


def fitted_zero_fields(net: Network, names: Sequence[str]) -> dict[str, Any]:
    """The entries that a fit left at 0, as a mask for each node, under its name in `names`."""
    return {names[node]: _mask_fields(mask) for node, mask in net.structure.fitted_zeros}


def _mask_fields(mask: Mask) -> tuple[tuple[int, ...], str]:
    """A mask's shape, and its compressed bits in base 32, which no format needs to escape."""
    return mask.shape, base64.b32encode(mask.data).decode().rstrip("=")


def read_mask(fields: Any) -> Mask:
    """The reverse of `_mask_fields`. Raises ValueError if the bits do not fit the shape."""
    shape, text = fields
    mask = Mask(tuple(map(int, shape)), base64.b32decode(text + "=" * (-len(text) % 8)))
    _require(min(mask.shape, default=1) > 0 and math.prod(mask.shape) <= MAX_ENTRIES)
    try:
        mask.array()
    except zlib.error as error:
        raise ValueError(error) from None
    return mask


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("a number in its record is out of range")
