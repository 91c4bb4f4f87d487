import inspect
import math
import sys

from jaxloupe.core.functions import closure_of, defaults_of, frames_from, names_in


def test_a_variable_with_no_value_yet_is_left_out_of_a_closure():
    def fun():
        return early, late

    early = 1
    assert closure_of(fun) == {"early": 1}
    late = 2
    assert closure_of(fun) == inspect.getclosurevars(fun).nonlocals == {"early": 1, "late": 2}


def test_defaults_of_every_kind_of_parameter():
    def fun(a, b=1, /, c=2, *rest, d, e=3):
        local = a
        return local

    assert defaults_of(fun) == {"b": 1, "c": 2, "e": 3}


def test_names_in_nested_functions_count():
    assert names_in((lambda: lambda: (math.pi, math.e)).__code__) == ["math", "pi", "e"]


def test_frames_go_outwards():
    assert list(frames_from(sys._getframe())) == [entry.frame for entry in inspect.stack(0)]
