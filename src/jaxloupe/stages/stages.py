"""The stages of one traced call for one platform, each computed when first asked for."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import jax

from jaxloupe._compat import hlo, jaxprs, lowering
from jaxloupe._compat.cache_context import cache_context
from jaxloupe.capture.capture import Capture
from jaxloupe.capture.packages import checked_packages
from jaxloupe.core import traits
from jaxloupe.core.collector import without_full_collections
from jaxloupe.core.graph import Region, source_lines
from jaxloupe.core.nesting import room_to_nest
from jaxloupe.core.status import status
from jaxloupe.core.text import check_choice
from jaxloupe.errors import JaxloupeError
from jaxloupe.stages.annotations import annotate_hlo
from jaxloupe.stages.comments import lines_by_key, lines_text
from jaxloupe.stages.hlo import stablehlo_text
from jaxloupe.stages.hlo.assignment import Assignment, read_assignment
from jaxloupe.stages.hlo.carrier import OriginCarrier
from jaxloupe.stages.hlo.gathers import charge_gathers_to_reshards
from jaxloupe.stages.hlo.graph import hlo_graph
from jaxloupe.stages.hlo.optimized import Optimized, mesh_shapes
from jaxloupe.stages.hlo.stable_listing import stable_listing
from jaxloupe.stages.hlo.text import HloListing
from jaxloupe.stages.jaxpr.compact_text import compact_text
from jaxloupe.stages.jaxpr.constants import values_or_digest
from jaxloupe.stages.jaxpr.graph import jaxpr_graph
from jaxloupe.stages.jaxpr.text import jaxpr_text

Stage = Literal["jaxpr", "stablehlo", "hlo", "optimized"]
Platform = Literal["cpu", "cuda", "rocm", "tpu"]
T = TypeVar("T")


class TextOptions(NamedTuple):
    source: bool = False
    compact: bool = False
    constants: bool = False
    shardings: bool = False


def _checked(stage: Stage | None) -> Stage:
    check_choice("stage", "jaxpr" if stage is None else stage, get_args(Stage))
    return stage or "jaxpr"


class Stages:
    def __init__(self, capture: Capture, platform: Platform | None = None) -> None:
        self.capture, self.platform = capture, platform
        self.name, self.held = capture.name, capture.held
        self._carrier = OriginCarrier(capture.origins)
        self._results: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def _once(self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._lock, room_to_nest(), without_full_collections():
            if key not in self._results:
                self._results[key] = compute()
            return self._results[key]

    def for_platform(self, name: Platform) -> Stages:
        hint = " NVIDIA's GPUs are 'cuda' and AMD's are 'rocm'." if str(name) == "gpu" else ""
        check_choice("platform", name, get_args(Platform), hint)
        return self if name == self.platform else self._once(("platform", name), lambda: Stages(self.capture, name))

    def including(self, packages: tuple[str, ...]) -> Stages:
        return Stages(self.capture.including(checked_packages(packages)), self.platform)

    def text(self, stage: Stage | None, options: TextOptions) -> str:
        checked = _checked(stage)
        if options.compact and checked != "jaxpr":
            raise ValueError(f"compact=True is a listing of the 'jaxpr' stage, not of {stage!r}.")
        return self._once(("text", checked, options), lambda: self._text(checked, *options))

    def _text(self, stage: Stage, source: bool, compact: bool, constants: bool, shardings: bool) -> str:
        if stage == "stablehlo":
            plain = stable_listing(self.lowered().as_text())
            if not source:
                return plain
            located = lowering.stablehlo_with_locations(self.lowered())
            return stablehlo_text.with_source_lines(plain, located, self._carrier)
        lines = lines_by_key(self.graph(stage)) if source else {}
        if stage != "jaxpr":
            return self._listing(stage).commented(lines) if source else self._listing(stage).text
        if not compact:
            return jaxpr_text(self.capture.traced.jaxpr, lines)
        return compact_text(self.graph(stage), lines, self._constant_text if constants else None, shardings)

    def _constant_text(self, value: Any) -> str:
        with jax.core.eval_context():
            return values_or_digest(value, self.capture.constant_digests.get(id(value)))

    def graph(self, stage: Stage | None) -> Region:
        if (checked := _checked(stage)) == "stablehlo":
            raise ValueError("The 'stablehlo' stage is text only. 'hlo' is the same program, and has a graph.")
        return self._once(("graph", checked), lambda: self._graph(checked))

    def kept(self, compute: Callable[[Capture], T]) -> T:
        """`compute(self.capture)`, once."""
        return self._once(compute, lambda: compute(self.capture))

    def _graph(self, stage: Stage) -> Region:
        capture = self.capture
        if stage == "jaxpr":
            return jaxpr_graph(capture)
        module, names = self._module(stage), capture.inputs
        inputs = [names[position] for position in lowering.kept_inputs(self.lowered()) if position < len(names)]
        captured, written = lowering.refs(self.lowered())
        inputs += [f"ref{number}" for number in range(captured)]
        outputs = [*capture.outputs, *(inputs[position] for position in written)]
        graph = hlo_graph(module, self._listing(stage), self._carrier, capture.name, inputs, outputs)
        annotate_hlo(graph, capture)
        if stage == "optimized":
            charge_gathers_to_reshards(graph, lambda: self.graph("jaxpr"))
        return graph

    def _listing(self, stage: Stage) -> HloListing:
        return self._once(("listing", stage), lambda: HloListing(self._module(stage)))

    def _module(self, stage: Stage) -> Any:
        if stage == "hlo":
            return self._once("hlo", lambda: lowering.lowered_hlo(self.lowered()))
        return self._once("optimized", lambda: lowering.optimized_hlo(self.compiled()))

    def optimized(self) -> Optimized:
        compiled, graph = self.compiled(), self.graph("optimized")
        module = self._module("optimized")

        def assignment() -> Assignment | None:
            return read_assignment(graph, lowering.buffer_assignment(compiled), hlo.module_proto(module))

        meshes = mesh_shapes(self.capture.traced, self.graph("jaxpr"), compiled)
        return Optimized(graph, hlo.donations(module), assignment, meshes, lowering.allocated_bytes(compiled))

    @property
    def module_name(self) -> str:
        """What XLA calls the compiled program."""
        return self._module("optimized").name

    def compiled(self) -> Any:
        return self._once("compiled", self._compile)

    def lowered(self) -> Any:
        return self._once("lowered", self._lower)

    def _lower(self) -> Any:
        capture = self.capture

        def prepared(jaxpr: jaxprs.AnyJaxpr) -> jaxprs.AnyJaxpr:
            return jaxprs.with_names(self._carrier.marked(jaxpr), capture.inputs, capture.outputs)

        try:
            with self._settings(), cache_context("lowering"):
                return lowering.lower(capture.traced, prepared, self.platform)
        except (NotImplementedError, ValueError, RuntimeError) as error:
            if self.platform is None and "lowering_platforms" in str(error):
                raise JaxloupeError(
                    "The arguments are on an abstract mesh, which does not say what to lower for."
                    ' Name a platform, as in `trace(...).for_platform("tpu")`.'
                ) from error
            if self.platform is None or _first_device(self.platform) is not None:
                raise
            raise JaxloupeError(self._cannot_lower(error)) from error

    def _cannot_lower(self, error: Exception) -> str:
        message = f"Cannot lower {self.capture.name} for {self.platform} on a machine that has none"
        for node, lines in source_lines(self.graph("jaxpr")):
            if node.op.endswith("_callback") or node.op in traits.CALLBACKS:
                return (
                    f"{message}: the {node.op} at {lines_text(lines) or 'an unknown line'} calls back into Python,"
                    " which needs the device's runtime. Leave it out, or use the 'jaxpr' stage."
                )
        return f"{message}: {error}"

    def _compile(self) -> Any:
        platform = self.platform
        if platform is not None and _first_device(platform) is None:
            raise JaxloupeError(
                f"The 'optimized' stage needs the {platform} compiler, and JAX finds no {platform} device here."
                " The 'stablehlo' and 'hlo' stages need none."
            )
        if platform is not None and not lowering.compiles_for(self.lowered(), platform):
            raise JaxloupeError(
                f"Cannot optimize for {platform}: the arguments are committed to another platform's devices."
                " Move them, or pass ShapeDtypeStructs."
            )
        with self._settings(), status(f"XLA is compiling {self.capture.name}"):
            return lowering.compile_lowered(self.lowered())

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.capture.config.applied())
            if self.platform not in (None, jax.default_backend()) and (device := _first_device(self.platform)):
                stack.enter_context(jax.default_device(device))
            if self.capture.quiet_donation:
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            yield


def _first_device(platform: str | None) -> Any:
    try:
        return jax.local_devices(backend=platform)[0]
    except RuntimeError:
        return None
