"""Tools that the tests share."""

import inspect
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

from jaxloupe.core.cells import cells_of
from jaxloupe.core.graph import regions
from jaxloupe.draw.layout import lay_out
from jaxloupe.draw.whole import main_region

SVG = "{http://www.w3.org/2000/svg}"


def shown(source):
    """Returns the lines of text that Graphviz draws."""
    root = ElementTree.fromstring(lay_out(source, "svg"))
    return ["".join(text.itertext()).replace("\xa0", " ") for text in root.iter(f"{SVG}text")]


def parsed(source):
    """Returns Graphviz's own reading of DOT text: its nodes, edges and clusters."""
    graph = json.loads(lay_out(source, "dot_json"))
    objects = graph.get("objects", [])
    clusters = objects[: graph["_subgraph_cnt"]]
    return objects[len(clusters) :], graph.get("edges", []), clusters


def size_of(source):
    """Returns Graphviz's count of nodes, and the width and height in points."""
    rows = [line.split() for line in lay_out(source, "plain").decode().splitlines()]
    return sum(row[:1] == ["node"] for row in rows), 72 * float(rows[0][2]), 72 * float(rows[0][3])


def nodes(program, stage="jaxpr"):
    """Returns each node once, however often its body is called."""
    return [node for region in regions(main_region(program.graph(stage))) for node in region.nodes]


def executed(program, stage="jaxpr"):
    """Returns each node with its full origin, once for each call that reaches it."""
    return [(cell.node, cell.origin) for cell in cells_of(main_region(program.graph(stage))).all]


def names(program, kind, stage="jaxpr"):
    return [node.name for node in main_region(program.graph(stage)).nodes if node.kind == kind]


def line_with(fun, text):
    """Returns `file.py:12` for the one line of `fun` that holds `text`."""
    lines, start = inspect.getsourcelines(fun)
    (number,) = [start + i for i, line in enumerate(lines) if text in line]
    return f"{Path(inspect.getsourcefile(fun)).name}:{number}"


def python(code, cwd=None, **env):
    """Runs `code` in a new process, and returns what it prints."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **env}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=env, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout
