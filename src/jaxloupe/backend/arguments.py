"""Calling a function on converted arguments, in a way that also works inside `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jaxloupe.backend.adapters.for_torch import outside_torch_compile
from jaxloupe.call.converted import Conversion, ConvertedArguments


@outside_torch_compile
def converted_arguments(arguments: Sequence[Any], convert: Callable[[Any], Any]) -> ConvertedArguments:
    return ConvertedArguments(arguments, convert)


@outside_torch_compile
def commit(arguments: ConvertedArguments, convert_back: Callable[[Any, Any], Any]) -> None:
    arguments.commit(convert_back)


@outside_torch_compile
def converted_result(result: Any, convert: Callable[[Any], Any]) -> Any:
    return Conversion(convert)(result)
