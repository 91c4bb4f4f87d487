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
    """Returns the ids of the devices in each group. An empty list means one group of all devices."""
    if text.startswith(("mesh", "maximal_mesh")):
        return _over_mesh_axes(text)
    if "<=" in text:  # [4,2]<=[2,4]T(1,0)
        shape, _, order = text.partition("<=")
        return _devices(order).reshape(_numbers(shape)).tolist()
    return [_numbers(group) for group in re.findall(r"\{([\d, ]+)\}", text)]  # {{0,1},{2,3}}


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def _devices(text: str) -> Int[np.ndarray, " devices"]:
    """Parses a list of ids, or an iota such as `[2,4]T(1,0)`: a range that is reshaped, transposed and flattened."""
    iota = _IOTA.search(text)
    if iota is None:
        return np.array(_numbers(text))
    shape = _numbers(iota[1])
    axes = _numbers(iota[2]) if iota[2] else list(range(len(shape)))
    return np.arange(math.prod(shape)).reshape(shape).transpose(axes).ravel()


def _over_mesh_axes(text: str) -> list[list[int]]:
    """Parses a mesh and the axes that a collective runs along: `mesh['a'=2,'b'=4], device_ids=([2,4]T(1,0)) {'b'}`.

    `'b':(1)2` is a part of an axis: a factor of size 2, which follows factors whose product is 1.
    """
    mesh, _, chosen_axes = text.rpartition(" {")
    sizes = {name: int(size) for name, size in _MESH_AXIS.findall(mesh)}
    device_count = math.prod(sizes.values())
    order = mesh.partition("device_ids=")[2]
    devices = _devices(order) if order else np.arange(device_count)

    grid = np.indices(tuple(sizes.values())).reshape(len(sizes), device_count)
    coordinates = dict(zip(sizes, grid, strict=True))
    # With their coordinates along the chosen axes set to zero, the devices of a group have the same ones.
    for name, size_before, factor in _CHOSEN_AXIS.findall(chosen_axes):
        size = int(factor or sizes[name])
        stride = sizes[name] // (int(size_before or 1) * size)
        along_factor = coordinates[name] // stride % size
        coordinates[name] = coordinates[name] - along_factor * stride
    groups = grouped(range(len(devices)), lambda position: tuple(axis[position] for axis in coordinates.values()))
    return [devices[positions].tolist() for positions in groups.values()]
