import pytest

from jaxloupe.core.units import first_few


@pytest.mark.parametrize(("names", "text"), [("", ""), ("ab", "a, b"), ("a" * 1003, "a, a and 1,001 more")])
def test_a_long_list_says_how_much_is_left_out(names, text):
    assert first_few(iter(names), 2) == text
