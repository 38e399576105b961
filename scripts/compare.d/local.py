"""Comparisons among the processes of one host."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import perftest
import plot
from mpi import Mpi
from race import Race
from table import OURS, Contender, report
from work import PROGRAMS, Place, Timing, Timings, Verbcast, Work, output


def works(args: Namespace, place: Place) -> Iterator[Work]:
    """Each operation and timing that was asked for."""
    for op in args.ops:
        for timing in args.timing:
            flags = ["--touch"] * args.touch + ["--one-at-a-time"] * (timing == "one-at-a-time")
            sizes = (0,) if op == "barrier" else args.sizes
            yield Work(op, place, sizes, args.seconds, tuple(flags))


def beside_mpi(args: Namespace, race: Race, ours: Verbcast, mpis: dict[str, Mpi]) -> None:
    contenders: dict[str, Contender] = {OURS: ours.given(f"--buffers={args.buffers}"), **mpis}
    races = []
    for members in args.members:
        cores = args.cores if args.mode == "crowded" else 0
        for work in works(args, Place("verbs" if args.mode == "rxe" else "shm", members, cores)):
            races.append((work, race.run(work, contenders)))
            report(f"{work}, {args.buffers} buffers", work.sizes, races[-1][1])
    if args.plot:
        plot.draw(args.plot, races)


def beside_perftest(args: Namespace, race: Race, ours: Verbcast) -> None:
    usual = {"write": (64 << 10, 1 << 20, 8 << 20), "latency": (8,), "multicast": (64,)}
    for op in args.ops:
        work = Work(op, Place("verbs", 2), args.sizes or usual[op], args.seconds)
        contenders: dict[str, Contender] = {
            "perftest": perftest.loopback,
            OURS: ours.given("--device=rxe0"),
        }
        if op == "latency":
            contenders["perftest-mean"] = partial(perftest.loopback, mean=True)
        report(str(work), work.sizes, race.run(work, contenders))


def beside_bare(args: Namespace, race: Race, ours: Verbcast) -> None:
    def loop(program: Path, work: Work) -> Timings:
        return {
            size: Timing(float(output([str(program), str(size), str(work.seconds)]).split()[1]))
            for size in work.sizes
        }

    source = Path(__file__).with_name("bare_allreduce.c")
    contenders: dict[str, Contender] = {OURS: ours}
    for name, flags in ("bare", []), ("bare-tuned", ["-DCLAIM_AHEAD"]):
        output(["cc", "-O3", "-march=native", *flags, "-o", str(PROGRAMS / name), str(source)])
        contenders[name] = partial(loop, PROGRAMS / name)
    work = Work("allreduce", Place("shm", 2), args.sizes, args.seconds)
    report(str(work), work.sizes, race.run(work, contenders))
