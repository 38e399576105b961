"""Draws how much longer than verbcast each peer takes, with gnuplot."""

import subprocess
from pathlib import Path
from statistics import median

from table import OURS, Rounds, ratios, size_text
from work import SCRIPTS, Work

STYLE = """set logscale xy 2
set grid ytics
set ytics format '%g'
set offsets graph 0.03, graph 0.03, graph 0.05, graph 0.05
set ylabel 'time over that of verbcast'
set key top left horizontal
set style data linespoints
set linetype 1 linecolor '#0072b2' linewidth 2 pointtype 7 pointsize 0.6
set linetype 2 linecolor '#d55e00' linewidth 2 pointtype 5 pointsize 0.6
set linetype 3 linecolor '#009e73' linewidth 2 pointtype 9 pointsize 0.7"""


def panel(work: Work, results: Rounds) -> list[str]:
    peers = {name: rounds for name, rounds in results.items() if rounds and name != OURS}
    sizes = sorted(size for size in work.sizes if size)
    if not (peers and sizes and results[OURS]):
        return []
    tics = ", ".join(f"'{size_text(size)}' {size}" for size in sizes)
    curves = ", ".join(f"'-' title '{name}'" for name in peers)
    lines = [f"set title '{work}'", f"set xtics rotate by -40 ({tics})"]
    lines.append(f"set xrange [{sizes[0] / 2}:{sizes[-1] * 2}]")
    lines.append(f"plot {curves}, 1 notitle linecolor 'black'")
    for rounds in peers.values():
        lines += [f"{size} {median(ratios(rounds, results[OURS], size))}" for size in sizes]
        lines.append("e")
    return lines


def draw(file: Path, races: list[tuple[Work, Rounds]]) -> None:
    panels = [lines for race in races if (lines := panel(*race))]
    columns, rows = 1 + (len(panels) > 1), max(1, (len(panels) + 1) // 2)
    script = [
        f"set terminal svg size {520 * columns},{340 * rows} noenhanced background 'white'",
        STYLE,
        f"set multiplot layout {rows},{columns}",
        *(line for lines in panels for line in lines),
        "unset multiplot",
    ]
    subprocess.run([SCRIPTS / "install-packages", "gnuplot-nox"], check=True)
    with file.open("w") as svg:
        subprocess.run(["gnuplot"], input="\n".join(script), stdout=svg, text=True, check=True)
