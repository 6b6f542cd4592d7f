"""Turns a run's results into Markdown tables and charts."""

import statistics
from pathlib import Path
from typing import Any

from bench.topk.cases import ENGINE_GROUPS
from bench.topk.contenders import FLOOR, OURS, V2

Entry = dict[str, Any]
"""One case: its `group`, its `name`, and `results` by contender."""
_MAIN_GROUPS = ("decode", "prefill")
CHARTS = {"traffic.png": ("traffic",), "topk.png": _MAIN_GROUPS}
"""Each chart's file name, and the groups of cases that it shows."""


def markdown(run: dict[str, Any]) -> str:
    entries = run["cases"]
    parts = [f"{run['device']}, torch {run['torch']}.", "## Summary", _summary(entries)]
    for group in dict.fromkeys(entry["group"] for entry in entries):
        chosen = [entry for entry in entries if entry["group"] == group]
        parts += [f"## Microseconds: {group}", _times(chosen)]
    parts += ["## Answers", _answers(entries)]
    parts += ["## Host cost", _table(["", OURS], [[*pair] for pair in run["host"].items()])]
    return "\n\n".join(parts) + "\n"


def draw_chart(run: dict[str, Any], groups: tuple[str, ...], path: Path) -> None:
    from matplotlib.figure import Figure

    entries = [entry for entry in run["cases"] if entry["group"] in groups]
    names, repeating = _peers(entries[0]), _repeating_peers(run["cases"], groups)
    rival = names[0] if len(names) == 1 else "the fastest peer"
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    axes = figure.subplots()
    for shift, label, peers, colour in (
        (-0.2 if repeating else 0, f"against {rival}", None, "#1f6fb2"),
        (0.2, "against the fastest peer that repeats its bytes", repeating, "#f0a23b"),
    ):
        points = [(x + shift, s) for x, e in enumerate(entries) if (s := _speed_up(e, peers))]
        if points:
            bars = axes.bar(*zip(*points, strict=True), width=0.4, label=label, color=colour)
            axes.bar_label(bars, fmt="%.1f", fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(entries)), [e["name"] for e in entries], rotation=45, ha="right")
    axes.set_ylabel("times as fast")
    axes.set_title(f"dsa-runtime top-k by rows x length, k = 2048, {run['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def _peers(entry: Entry) -> list[str]:
    return [name for name in entry["results"] if name not in (OURS, FLOOR)]


def _repeating_peers(entries: list[Entry], groups: tuple[str, ...] = _MAIN_GROUPS) -> list[str]:
    """The peers that repeated their bytes on every case of these groups."""
    main = [entry for entry in entries if entry["group"] in groups]
    return [
        name
        for name in _peers(entries[0])
        if all(entry["results"][name].get("repeats", True) for entry in main)
    ]


def _speed_up(entry: Entry, peers: list[str] | None = None) -> float | None:
    """Divide the time of the fastest of `peers` (by default, of all peers) by our time."""
    results = entry["results"]
    names = _peers(entry) if peers is None else peers
    times = [results[name]["us"] for name in names if "us" in results.get(name, ())]
    return min(times) / results[OURS]["us"] if times and "us" in results[OURS] else None


def _summary(entries: list[Entry]) -> str:
    rows = []
    for label, groups, peers in (
        ("traffic, fastest peer", ("traffic",), None),
        ("prefill chunks, fastest peer", ("prefill chunks",), None),
        ("decode and prefill, fastest peer", _MAIN_GROUPS, None),
        ("the same, fastest peer that repeats", _MAIN_GROUPS, _repeating_peers(entries)),
        ("the same, torch.topk", _MAIN_GROUPS, ["torch.topk"]),
        ("decode in a 1M buffer, fastest peer", ("decode in a 1M buffer",), None),
        ("engine batches, fastest peer", tuple(ENGINE_GROUPS), None),
        ("other means, fastest peer", ("other means",), None),
        (f"hard distributions, {V2}", ("hard",), [V2]),
    ):
        ratios = [
            (ratio, f"{entry['name']}; {entry['group']}")
            for entry in entries
            if entry["group"] in groups and (ratio := _speed_up(entry, peers))
        ]
        if ratios:
            mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
            rows.append([label, f"{mean:.2f}", "{:.2f} ({})".format(*min(ratios))])
    return _table(["times as fast as", "geometric mean", "least"], rows)


def _times(entries: list[Entry]) -> str:
    def cell(result: dict[str, Any]) -> str:
        if "us" not in result:
            return str(result["status"])
        text = f"{result['us']:,.{1 if result['us'] < 100 else 0}f}"
        return text if result.get("exact", True) else f"{text} (wrong)"

    rows = [[entry["name"], *map(cell, entry["results"].values())] for entry in entries]
    return _table(["rows x length", *entries[0]["results"]], rows)


def _answers(entries: list[Entry]) -> str:
    rows = []
    for name in (OURS, *_peers(entries[0])):
        ran = [entry["results"][name] for entry in entries if "exact" in entry["results"][name]]
        counts = [sum(result[key] for result in ran) for key in ("exact", "repeats", "contract")]
        rows.append([name, len(ran), *counts])
    return _table(["cases", "run", "exact", "repeated its bytes", "equal to the reference"], rows)


def _table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
