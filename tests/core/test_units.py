import pytest

from jaxloupe.core.units import first_few, runs_text


@pytest.mark.parametrize(("names", "text"), [("", ""), ("ab", "a, b"), ("a" * 1003, "a, a and 1,001 more")])
def test_a_long_list_says_how_much_is_left_out(names, text):
    assert first_few(iter(names), 2) == text


@pytest.mark.parametrize(("numbers", "text"), [([4], "4"), ([0, 1, 2, 3, 5], "0..3,5"), ([1, 3, 4], "1,3..4")])
def test_numbers_in_a_row_become_a_range(numbers, text):
    assert runs_text(numbers) == text
