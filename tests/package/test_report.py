"""The performance page and the code that writes it."""

from pathlib import Path

import pytest
from chart import chart
from report import SECTIONS
from tables import Row, Table, ratios, render, with_section

PAGE = Path(__file__).parents[2] / "docs/performance.md"


def test_precisions_share_a_row_and_only_their_section_changes():
    table = Table("Layers, wall time", mean=True)
    rows = {
        "fp32": [Row(table, "a", 1000, {"peer": 2000}, 500), Row(table, "b", 1000, {"peer": 8000}, 500)],
        "fp16": [Row(table, "a", 2000, {"peer": 1000}, 250), Row(table, "b", 100, {"peer": 2e5}, 50)],
    }
    page = "<!-- gpu x -->\nkept\n<!-- end -->\n<!-- cpu x -->\nold\n<!-- end -->\n"
    page = with_section(page, "cpu", "x", render(rows, "ms"))
    assert "kept" in page and "old" not in page and "**Layers, wall time in ms, fp32 / fp16**" in page
    assert "| a | 1 / 2 | 0.5 / 0.25 | 2 / 1 | 2 / 0.5 |" in page and "| 4 / 31.6 |" in page
    assert list(ratios(page, "cpu")) == [("Layers, wall time: peer", [2, 0.5, 8, 2000])]
    with pytest.raises(ValueError, match="no <!-- cpu y -->"):
        with_section(page, "cpu", "y", "")


def test_the_page_has_every_section_and_its_chart_is_current():
    page = PAGE.read_text("utf-8")
    assert all(f"<!-- {device} {name} -->" in page for device, names in SECTIONS.items() for name in names)
    assert PAGE.with_suffix(".svg").read_text("utf-8") == chart(page)
