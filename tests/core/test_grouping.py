from jaxloupe.core.grouping import Numbered, grouped, side_by_side


def test_groups_keep_the_order_that_things_came_in():
    assert list(grouped(["bb", "a", "cc"], len).items()) == [(2, ["bb", "cc"]), (1, ["a"])]


def test_only_keys_of_both_sides_are_put_side_by_side():
    assert side_by_side(["bb", "a", "cc"], ["xyz", "xy"], len) == [(["bb", "cc"], ["xy"])]


def test_equal_rows_share_a_number():
    number = Numbered()
    assert list(map(number, "abac")) == [0, 1, 0, 2]
    assert list(number.rows) == ["a", "b", "c"]
