"""Comments in JAX's listing of a Jaxpr."""

import jax
import jax.numpy as jnp

from jaxloupe._compat import jaxprs, printing, stacks


def test_a_comment_comes_back_with_its_line():
    comment = printing.Comment(3, "a remark")
    copy = jaxprs.with_source_info(jax.make_jaxpr(jnp.sin)(jnp.ones(3)), lambda eqn: stacks.source_info(comment))
    assert [sources for line, sources in printing.printed_with_sources(copy) if "sin" in line] == [[comment]]
