"""Programs that nest up to the limit work at Python's default recursion limit, and deeper ones are refused."""

import sys

import jax
import jax.numpy as jnp
import pytest

import jaxloupe as jl
from jaxloupe.cli import main
from jaxloupe.core.nesting import MAX_DEPTH


def saved(folder, depth):
    """Calls and loops in turn, under many scopes."""
    scopes = "/".join(f"scope{i}x" for i in range(40))
    parts = ["HloModule deep, is_scheduled=true\nlevel0 {\n x = f32[2] parameter(0)\n ROOT y = f32[2] tanh(x)\n}"]
    for i in range(1, depth + 1):
        inner = f"call(y), to_apply=level{i - 1}"
        if i % 2:
            parts.append(f"test{i} {{\n x = f32[2] parameter(0)\n ROOT y = pred[] constant(true)\n}}")
            inner = f"while(y), condition=test{i}, body=level{i - 1}"
        inner += f', metadata={{op_name="jit(deep)/{scopes}/call"}}' * (i > depth - 4)
        body = f" x = f32[2] parameter(0)\n y = f32[2] negate(x)\n ROOT z = f32[2] {inner}"
        parts.append(f"{'ENTRY ' * (i == depth)}level{i} {{\n{body}\n}}")
    (folder / "deep.hlo").write_text("\n".join(parts))
    return folder / "deep.hlo"


def test_a_module_at_the_limit(tmp_path):
    program, limit = jl.load_hlo(saved(tmp_path, MAX_DEPTH)), sys.getrecursionlimit()
    assert "tanh" in program.draw(color="flops").save(tmp_path / "deep.html").read_text()
    assert program.draw(focus="level1").source
    assert program.graph().to_dot().count("negate") == MAX_DEPTH
    assert {row.name: row.flops for row in program.cost(by="primitive")}["negate"] == 2 * MAX_DEPTH
    assert program.memory()
    assert program.kernels()
    assert not program.collectives()
    assert sys.getrecursionlimit() == limit


def test_a_module_past_the_limit(tmp_path, capsys):
    path = saved(tmp_path, MAX_DEPTH + 1)
    program = jl.load_hlo(path)
    assert "tanh" in program.text(source=True)
    for method in (program.draw, program.graph().to_dot, program.cost, program.memory, program.kernels):
        with pytest.raises(jl.JaxloupeError, match="201 deep, and the limit is 200"):
            method()
    assert main(["draw", str(path), "-o", str(tmp_path / "deep.svg")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "limit is 200" in line


def nested(wrap, depth):
    fun = jax.lax.tanh
    for _ in range(depth):
        fun = wrap(lambda x, inner=fun: inner(-x))
    return fun


def scanned(fun):
    return lambda x: jax.lax.scan(lambda x, _: (fun(x), None), x, length=2)[0]


@pytest.mark.parametrize("wrap", [jax.jit, scanned])
def test_a_deep_trace(wrap):
    depth = 100
    program = jl.trace(nested(wrap, depth), jnp.ones(2))
    assert program.text().count(" neg ") == program.text(compact=True).count(" neg ") == depth
    assert program.graph("hlo").to_dot().count("negate") == depth
    assert sum(row.equations for row in program.cost()) >= depth + 1
    assert program.draw().source
    assert not program.lint()
    assert not program.diff(program)


def test_a_trace_that_is_too_deep_for_python():
    with pytest.raises(jl.JaxloupeError, match="too deep for Python's recursion limit") as raised:
        jl.trace(nested(jax.jit, 400), jnp.ones(2))
    assert isinstance(raised.value, RecursionError)
    assert "tanh" in jl.trace(jnp.tanh, 1.0).text()
