"""Random JAX programs as data, so that a test can also reorder or mutate them."""

import dataclasses

import jax
import jax.numpy as jnp
from hypothesis import strategies as st

UNARY = {"sin": jnp.sin, "tanh": jnp.tanh, "neg": jnp.negative, "relu": jax.nn.relu, "sort": jnp.sort}
BINARY = {"add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply, "where": lambda a, b: jnp.where(a > 0, a, b)}
BLOCKS = ("call", "jit", "scope", "remat", "repeat", "scan", "cond")


@dataclasses.dataclass(frozen=True)
class Statement:
    """Operands count back from the newest value, wrapping around."""

    kind: str
    left: int
    right: int
    body: tuple = ()


def statements(depth=2, longest=7):
    operand = st.integers(0, 4)
    plain = st.builds(Statement, st.sampled_from([*UNARY, *BINARY, "scale"]), operand, operand)
    if depth:
        plain |= st.builds(Statement, st.sampled_from(BLOCKS), operand, operand, statements(depth - 1, 4))
    return st.lists(plain, min_size=1, max_size=longest).map(tuple)


def run(body, x, y):
    values = [y, x]
    for statement in body:
        a, b = (values[-1 - back % len(values)] for back in (statement.left, statement.right))
        values.append(apply(statement, a, b))
    return values[-1]


def apply(statement, a, b, run=run):
    kind = statement.kind

    def block(a, b):
        return run(statement.body, a, b)

    if kind in UNARY:
        return UNARY[kind](a)
    if kind in BINARY:
        return BINARY[kind](a, b)
    if kind == "scale":
        return a * (statement.right + 2.0)
    if kind == "scope":
        with jax.named_scope(f"scope{statement.right}"):
            return block(a, b)
    if kind == "repeat":
        for _ in range(statement.right + 2):
            a = block(a, b)
        return a
    if kind == "scan":
        return jax.lax.scan(lambda carry, _: (block(carry, b), None), a, length=3)[0]
    if kind == "cond":
        return jax.lax.cond(b[0] > 0, block, jnp.minimum, a, b)
    return {"call": block, "jit": jax.jit(block), "remat": jax.checkpoint(block)}[kind](a, b)


def function_of(body, grad=False):
    def program(x, y):
        return run(body, x, y).sum()

    return jax.value_and_grad(program) if grad else program


ARGUMENTS = jnp.arange(3.0), jnp.ones(3)
