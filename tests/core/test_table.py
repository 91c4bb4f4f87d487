"""Tables for people: units, shares, order, and text that stays text."""

import dataclasses
import html
import pickle
import re

import jax.numpy as jnp
import pytest
from markdown_it import MarkdownIt

import jaxloupe as jl
from jaxloupe.analysis.collectives import Collective
from jaxloupe.analysis.cost.report import CostRow
from jaxloupe.analysis.residuals import Residual
from jaxloupe.core.units import bytes_text, count_text, seconds_text, share_text


@dataclasses.dataclass(frozen=True)
class Named:
    name: str


def test_units():
    assert [bytes_text(n) for n in (12, 999_999, 1_930_000_000)] == ["12 bytes", "1 MB", "1.93 GB"]
    assert [count_text(n) for n in (0, 999, 12_599_040)] == ["0", "999", "12.6 M"]
    assert [seconds_text(s) for s in (0.0041, 3e-8, 0.99999, 4000)] == ["4.1 ms", "30 ns", "1 s", "4000 s"]
    assert [share_text(share) for share in (0, 1e-5, 0.5)] == ["0.0%", "<0.1%", "50.0%"]


def test_a_slice_keeps_its_shares_and_ties_are_in_natural_order():
    sizes = {"head": 6000, "layers[10]": 2000, "layers[2]": 2000}
    table = jl.Table(Residual, [Residual(name, size, "") for name, size in sizes.items()])
    assert [line.split() for line in str(table[1:]).splitlines()[1:]] == [
        ["layers[2]", "2", "kB", "20.0%"],
        ["layers[10]", "2", "kB", "20.0%"],
        ["subtotal", "4", "kB", "40.0%"],
    ]
    assert str(table[:]).splitlines()[-1].split() == ["total", "10", "kB", "100.0%"]
    assert "#e8873a66 60.0%" in table._repr_html_()
    assert pickle.loads(pickle.dumps(table)) == table


def test_plain_text_has_units_and_html_the_whole_number():
    table = jl.trace(lambda a: jnp.tanh(a @ a), jnp.eye(100)).cost("primitive")
    assert str(table).splitlines()[1].split() == ["dot_general", "1", "2", "M", "99.5%", "120", "kB", "True"]
    assert 'title="2,000,000">2 M<' in table._repr_html_()
    assert jl.Table(CostRow, []).to_markdown().endswith("\n\n(no rows)")


@pytest.mark.parametrize("form", [str, repr, jl.Table.to_markdown, jl.Table._repr_html_])
@pytest.mark.parametrize("part", [slice(None), slice(2), slice(0)])
def test_every_form_of_a_table_and_of_its_slices_has_every_note(form, part):
    table = jl.Table(Residual, [Residual(f"row{i}", 1000, "") for i in range(60)], note="First.\nSecond.")
    text = form(table._with_notes(["Third."])[part])
    assert re.findall(r"First|Second|Third", text) == ["First", "Second", "Third"]


def test_a_column_of_unknown_amounts_has_no_total():
    rows = [Collective("all-reduce", ("x",), 8, "a.py:1", None, "", False, "f32[2]")] * 2
    assert str(jl.Table(Collective, rows)).splitlines()[-1] == "total"


def test_the_total_of_a_long_table_includes_the_rows_that_are_not_shown():
    lines = repr(jl.Table(Residual, [Residual(f"row{i}", 1000, "") for i in range(60)])).splitlines()
    assert [line.split() for line in lines[-2:]] == [["total", "60", "kB", "100.0%"], "... and 10 more rows".split()]


@pytest.mark.parametrize(
    "name",
    ["a|b", "<lambda>", "__call__", "snake_case[0]['k']", "*x* `y` ~~z~~", "[a](b) ![c](d)", "a\\|b", "$1 &amp; $2"],
)
def test_names_stay_text_in_markdown_and_html(name):
    table = jl.Table(Named, [Named(name)])
    for page in (MarkdownIt("gfm-like", {"linkify": False}).render(table.to_markdown()), table._repr_html_()):
        (cell,) = re.findall(r"<td[^>]*>(.*?)</td>", page)
        assert "<" not in cell
        assert html.unescape(cell) == name
