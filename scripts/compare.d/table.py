"""Prints the times of contenders."""

from collections.abc import Callable, Iterable
from statistics import geometric_mean, median

from work import Timing, Timings, Work

Contender = Callable[[Work], Timings]
Rounds = dict[str, list[Timings]]
"""What each contender gave in each round. One that failed has no rounds."""
Bound = Callable[[int, Timing], float]
"""The least microseconds for a size, given how verbcast sent it."""

OURS = "verbcast"


def size_text(size: int) -> str:
    for shift, unit in (30, "GiB"), (20, "MiB"), (10, "KiB"):
        if size and size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def time_text(time_us: float) -> str:
    return f"{time_us:,.{3 if time_us < 10 else 1 if time_us < 1000 else 0}f}"


def choice_text(timing: Timing) -> str:
    return timing.schedule + (f", {size_text(timing.block_bytes)}" if timing.block_bytes else "")


def middle(rounds: list[Timings], size: int) -> Timing:
    """That of the median round."""
    ordered = sorted((one[size] for one in rounds), key=lambda timing: timing.time_us)
    return ordered[(len(ordered) - 1) // 2]


def ratios(above: Iterable[Timings], below: Iterable[Timings], size: int) -> list[float]:
    """Round by round, because a machine's speed drifts."""
    return [a[size].time_us / b[size].time_us for a, b in zip(above, below, strict=True)]


def show(title: str, rows: list[dict[str, str]]) -> None:
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, *([row.get(heading, "") for heading in headings] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"\n{title}")
    for line in lines:
        print("  ".join(map(str.rjust, line, widths)).rstrip(), flush=True)


def report(title: str, sizes: Iterable[int], results: Rounds, bound: Bound | None = None) -> None:
    """Each cell is microseconds, and in brackets the ratio to the fastest of its row."""
    ours, ran = results[OURS], {name: rounds for name, rounds in results.items() if rounds}
    behind: dict[str, list[float]] = {name: [] for name in ran}
    rows, leads = [], []
    for size in sizes:
        times = {name: middle(rounds, size).time_us for name, rounds in ran.items()}
        row = {"size": size_text(size), **dict.fromkeys(results, "FAILED")}
        for name, time_us in times.items():
            behind[name].append(time_us / min(times.values()))
            row[name] = f"{time_text(time_us)} ({behind[name][-1]:.2f})"
        if ours and (peers := times.keys() - {OURS}):
            each = ratios(ran[min(peers, key=times.__getitem__)], ours, size)
            leads.append(median(each))
            row["lead"] = f"{leads[-1]:.2f}"
            row |= {"its range": f"{min(each):.2f} to {max(each):.2f}"} if len(each) > 1 else {}
        if ours and bound:
            timing = middle(ours, size)
            least = bound(size, timing)
            row |= {"bound": time_text(least), "of bound": f"{least / timing.time_us:.3f}"}
            row |= {"cores": f"{timing.cpu_cores:.2f}", "sent as": choice_text(timing)}
        rows.append(row)
    if len(rows) > 1:
        means = {name: f"({geometric_mean(each):.2f})" for name, each in behind.items()}
        means |= {"lead": f"{geometric_mean(leads):.2f}"} if leads else {}
        rows.append({"size": "geometric mean", **means})
    show(title, rows)
