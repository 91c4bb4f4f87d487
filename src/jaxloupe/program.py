"""`trace`, `show` and `Program`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxloupe.graph.model import Graph
from jaxloupe.render.picture import Picture
from jaxloupe.tracing.capture import capture
from jaxloupe.tracing.stages import Platform, Stage, Stages


class Program:
    """A traced call, which `trace` makes. Each stage is computed when first asked for, and once.

    | Stage | What it is |
    | --- | --- |
    | `"jaxpr"` | JAX's own program |
    | `"stablehlo"` | what JAX hands to the compiler; text only |
    | `"hlo"` | the same in XLA's language, before any optimization |
    | `"optimized"` | what XLA would run; this one compiles |
    """

    def __init__(self, stages: Stages) -> None:
        self._stages = stages

    @property
    def held(self) -> tuple[str, ...]:
        """The paths of the arguments that were held fixed instead of traced."""
        return self._stages.capture.held

    def text(self, stage: Stage = "jaxpr", *, source: bool = False, compact: bool = False) -> str:
        """A listing for doctests: no colour, addresses or absolute paths, and the same in every process.

        Args:
            stage: Which stage to list.
            source: Put your `file.py:line` beside each operation.
            compact: List the Jaxpr in a short form, with argument names and without the parameters that
                differ between JAX versions.

        Examples:
            >>> print(jl.trace(lambda p, x: p["scale"] * x + 1, {"scale": 2.0}, jnp.ones(3)).text(compact=True))
            <lambda>(p['scale']: f32[], x: f32[3]):
              a: f32[] = convert_element_type p['scale']
              b: f32[3] = mul a x
              c: f32[3] = add b 1.0
              return c
        """
        return self._stages.text(stage, source, compact)

    def graph(self, stage: Stage = "jaxpr") -> Graph:
        """Every operation of a stage, with all nested bodies."""
        return self._stages.graph(stage)

    def draw(self, stage: Stage = "jaxpr") -> Picture:
        """A picture of a stage."""
        return Picture(self.graph(stage).to_dot(), self._stages.capture.name)

    def for_platform(self, name: Platform) -> Program:
        """The same call, lowered for `"cpu"`, `"cuda"`, `"rocm"` or `"tpu"`.

        Only the `"optimized"` stage, and programs that call back into Python, need the hardware.

        Examples:
            >>> "cusolver" in jl.trace(jnp.linalg.qr, jnp.eye(4)).for_platform("cuda").text("hlo")
            True
        """
        return Program(self._stages.for_platform(name))

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, str]:
        return {**self.draw()._repr_mimebundle_(), "text/plain": repr(self)}

    def __repr__(self) -> str:
        platform = f" for {self._stages.platform}" if self._stages.platform else ""
        return f"<Program {self._stages.capture.name}{platform}>"


def trace(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Program:
    """Traces `fun(*args, **kwargs)` without running it, and leaves the arguments untouched.

    `fun` is any function or callable model, jitted or not. Arrays, `ShapeDtypeStruct`s and Python ints and
    floats are traced. Bools, numbers inside Equinox modules and everything else are held fixed. If the trace
    fails it is tried again with the ints held, then the floats too, so `fun` may be entered up to three
    times; the last attempt's exception is raised as it is. `static` holds an argument outright.

    Examples:
        >>> program = jl.trace(lambda x, axis: x.sum(axis), jnp.ones((2, 3)), axis=0)
        >>> program.held
        ('axis',)
    """
    return Program(Stages(capture(fun, args, kwargs)))


def show(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Picture:
    """A picture of `fun(*args, **kwargs)`. The same as `trace(...).draw()`."""
    return trace(fun, *args, **kwargs).draw()
