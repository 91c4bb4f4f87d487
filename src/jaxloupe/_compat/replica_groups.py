"""The three ways in which XLA prints which devices take part in a collective together."""

from __future__ import annotations

import math
import re

import numpy as np
from jaxtyping import Int

from jaxloupe.core.grouping import grouped

_IOTA = re.compile(r"\[([\d,]+)\](?:T\(([\d,]+)\))?")
_MESH_AXIS = re.compile(r"'([^']*)'=(\d+)")
_CHOSEN_AXIS = re.compile(r"'([^']*)'(?::\((\d+)\)(\d+))?")


def device_groups(text: str) -> list[list[int]]:
    """No groups means one group of all devices."""
    if text.startswith(("mesh", "maximal_mesh")):
        return _over_mesh_axes(text)
    if "<=" in text:  # [4,2]<=[2,4]T(1,0)
        shape, _, order = text.partition("<=")
        return _devices(order).reshape(_numbers(shape)).tolist()
    return [_numbers(group) for group in re.findall(r"\{([\d, ]+)\}", text)]  # {{0,1},{2,3}}


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def _devices(text: str) -> Int[np.ndarray, " devices"]:
    iota = _IOTA.search(text)
    if iota is None:
        return np.array(_numbers(text))
    shape = _numbers(iota[1])
    axes = _numbers(iota[2]) if iota[2] else list(range(len(shape)))
    return np.arange(math.prod(shape)).reshape(shape).transpose(axes).ravel()


def _over_mesh_axes(text: str) -> list[list[int]]:
    """`mesh['a'=2,'b'=4], device_ids=([2,4]T(1,0)) {'b':(1)2}`. `(1)2` is a factor of 2, after factors of 1."""
    mesh, _, chosen = text.rpartition(" {")
    sizes = {name: int(size) for name, size in _MESH_AXIS.findall(mesh)}
    count, order = math.prod(sizes.values()), mesh.partition("device_ids=")[2]
    devices = _devices(order) if order else np.arange(count)
    places = dict(zip(sizes, np.indices(tuple(sizes.values())).reshape(len(sizes), count), strict=True))
    for name, before, factor in _CHOSEN_AXIS.findall(chosen):
        size = int(factor or sizes[name])
        after = sizes[name] // (int(before or 1) * size)
        places[name] = places[name] - places[name] // after % size * after
    groups = grouped(range(len(devices)), lambda position: tuple(place[position] for place in places.values()))
    return [devices[positions].tolist() for positions in groups.values()]
