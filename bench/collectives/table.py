"""Markdown tables, ready for the docs."""

Row = dict[str, str | int | float]


def print_table(title: str, rows: list[Row]) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns)]
    for row in rows:
        cells = (row.get(column, "") for column in columns)
        lines.append([f"{cell:,.1f}" if isinstance(cell, float) else str(cell) for cell in cells])
    print(f"\n{title}", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)
