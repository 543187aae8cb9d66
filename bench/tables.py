"""Results as Markdown tables, and the page that holds them."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple


class Table(NamedTuple):
    title: str
    mean: bool = False
    """Whether it ends with the geometric mean of its ratios."""
    is_time: bool = True


class Row(NamedTuple):
    """Times are in microseconds."""

    table: Table
    case: str
    tenon: float
    peers: Mapping[str, float]
    floor: float | None = None
    variants: Mapping[str, float] = {}
    """Tenon's figures in other modes."""


def figures(values: Iterable[float]) -> str:
    return " / ".join(f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values)


def line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def render_table(table: Table, cases: Mapping[str, Mapping[str, Row]], unit: str) -> str:
    """``cases`` has the row of each case and precision."""
    by_precision = next(iter(cases.values()))
    first, scale = next(iter(by_precision.values())), 1e-3 if table.is_time and unit == "ms" else 1
    own = ["Tenon", *first.variants, *["Floor"] * (first.floor is not None)]
    columns = ["Case", *own, *(name for peer in first.peers for name in (peer, "Ratio"))]
    title = f"{table.title}{f' in {unit}' * table.is_time}, {' / '.join(by_precision)}"
    lines = [f"**{title}**", "", line(columns), "|" + "---|" * len(columns)]

    def numbers(row: Row) -> list[float]:
        alone = [row.tenon, *row.variants.values(), *([] if row.floor is None else [row.floor])]
        against = [value for peer in row.peers.values() for value in (peer * scale, peer / row.tenon)]
        return [value * scale for value in alone] + against

    # [case][column][precision]
    values = [list(zip(*map(numbers, rows.values()), strict=True)) for rows in cases.values()]
    lines += [line([case, *map(figures, cells)]) for case, cells in zip(cases, values, strict=True)]
    if table.mean:
        means = [
            figures(map(statistics.geometric_mean, zip(*cells, strict=True))) if name == "Ratio" else ""
            for name, cells in zip(columns[1:], zip(*values, strict=True), strict=True)
        ]
        lines.append(line(["Geometric mean", *means]))
    return "\n".join(lines)


def render(rows_by_precision: Mapping[str, Sequence[Row]], unit: str) -> str:
    tables: dict[Table, dict[str, dict[str, Row]]] = defaultdict(lambda: defaultdict(dict))
    for precision, rows in rows_by_precision.items():
        for row in rows:
            tables[row.table][row.case][precision] = row
    return "\n\n".join(render_table(table, cases, unit) for table, cases in tables.items())


SECTION = re.compile(r"(<!-- (gpu|ampere|cpu) (\w+) -->\n)(.*?)(<!-- end -->)", re.DOTALL)


def with_section(page: str, device: str, benchmark: str, tables: str) -> str:
    for found in SECTION.finditer(page):
        if found.group(2, 3) == (device, benchmark):
            return f"{page[: found.start(4)]}{tables}\n\n{page[found.end(4) :]}"
    raise ValueError(f"the page has no <!-- {device} {benchmark} --> with an <!-- end -->")


def ratios(page: str, device: str) -> Iterator[tuple[str, list[float]]]:
    """A label and the ratios of every case and precision, for each peer in each of a device's tables."""
    sections = "".join(found[4] for found in SECTION.finditer(page) if found[2] == device)
    for title, body in re.findall(r"\*\*(.+)\*\*\n\n((?:\|.*\n)+)", sections):
        columns, _, *rows = ([cell.strip() for cell in text.split("|")[1:-1]] for text in body.splitlines())
        for index in (index for index, name in enumerate(columns) if name == "Ratio"):
            cells = [row[index].replace(",", "") for row in rows if row[0] != "Geometric mean"]
            label = f"{re.split(r'( in (µs|ms))?, (fp|tf)', title)[0]}: {columns[index - 1]}"
            yield label, [float(figure) for cell in cells for figure in cell.split("/")]
