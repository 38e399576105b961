"""The command line."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

COLLECTIVES = ["broadcast", "reduce", "allreduce", "reduce-scatter", "allgather", "barrier"]
SCHEDULES = ["sequential", "chain", "tree", "binomial"]
MPIS = ["openmpi", "mpich", "intel"]

EPILOG = """Times are in microseconds, each with its ratio to the fastest of its row. The lead is the
fastest peer's time over verbcast's. MPI libraries are looked for in the folders of MPI_PREFIXES,
which colons separate, and then on the PATH."""


def positive(kind: Callable[[str], T]) -> Callable[[str], T]:
    def number(text: str) -> T:
        if not 0 < float(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return kind(text)

    return number


def size(text: str) -> int:
    if not (spelt := re.fullmatch(r"(\d+) ?(?:([kmg])i?)?b?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 64KiB")
    return int(spelt[1]) << 10 * " kmg".index(spelt[2] or " ")


def mbit_s(text: str) -> float:
    if not (spelt := re.fullmatch(r"(\d+(?:\.\d+)?) ?([mg])bit(?:/s)?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a rate such as 200mbit")
    return positive(float)(spelt[1]) * (1000 if spelt[2] == "g" else 1)


def several(parse: Callable[[str], T]) -> Callable[[str], tuple[T, ...]]:
    def listed(text: str) -> tuple[T, ...]:
        return tuple(dict.fromkeys(parse(word.strip()) for word in text.rstrip(", ").split(",")))

    return listed


def among(names: list[str]) -> Callable[[str], tuple[str, ...]]:
    def name(text: str) -> str:
        if text.lower() not in names:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")
        return text.lower()

    return several(name)


OPTIONS: dict[str, tuple[Callable[[str], object], str]] = {
    "sizes": (several(size), "of the whole vector"),
    "members": (several(positive(int)), "group sizes"),
    "cores": (positive(int), "how many the members share"),
    "hosts": (several(positive(int)), "numbers of hosts"),
    "members-per-host": (positive(int), "on each host"),
    "files": (positive(int), "how many of each size"),
    "rate": (mbit_s, "of each host's link"),
    "schedules": (among(SCHEDULES), "to force"),
    "block-sizes": (several(size), "to force"),
    "timing": (
        among(["back-to-back", "one-at-a-time"]),
        "back-to-back, one-at-a-time, or the two with a comma",
    ),
    "peers": (among([*MPIS, "forced", "none"]), "forced is Open MPI's algorithms, each in turn"),
    "seconds": (positive(float), "for each size in each run"),
    "rounds": (positive(int), "how often each contender runs"),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/compare", description="Times verbcast and its peers in turn.", epilog=EPILOG
    )
    modes = parser.add_subparsers(dest="mode", required=True, metavar="MODE")

    def mode(name: str, about: str, known: list[str], **defaults: str) -> argparse.ArgumentParser:
        sub = modes.add_parser(name, help=about, description=about, epilog=EPILOG)
        for option, default in defaults.items():
            option = option.replace("_", "-")
            kind, meaning = OPTIONS.get(option) or (among(known), f"of {', '.join(known)}")
            shown = f"{meaning} (default {default})" if default else meaning
            sub.add_argument(f"--{option}", type=kind, default=default or None, help=shown)
        sub.add_argument("--verbcast", metavar="FILE", help="use this binary, and build none")
        sub.add_argument("--awake", action="store_true", help="let no core idle; takes root")
        sub.add_argument("--in-guest", action="store_true", help=argparse.SUPPRESS)
        sub.set_defaults(touch=False, buffers="registered", plot=None)
        return sub

    # fmt: off
    every = {"ops": ",".join(COLLECTIVES), "timing": "back-to-back", "rounds": "3"}
    beside_mpi = [
        mode("shm", "shared memory with a core for each member, beside MPI", COLLECTIVES,
             sizes="8,64,512,4KiB,32KiB,256KiB,2MiB,16MiB,128MiB,256MiB", members="2",
             peers=",".join(MPIS), seconds="0.2", **every),
        mode("crowded", "shared memory with fewer cores than members, beside MPI", COLLECTIVES,
             sizes="8,4KiB,256KiB,16MiB", members="8", cores="2", peers="openmpi", seconds="0.3",
             **every),
        mode("rxe", "SoftRoCE loopback, beside Open MPI with UCX", COLLECTIVES,
             sizes="8,1KiB,64KiB,1MiB,8MiB", members="2", seconds="1",
             **every | {"ops": "broadcast,allreduce"}),
    ]
    for sub in beside_mpi:
        sub.add_argument("--touch", action="store_true", help="use the data in the timed part")
        sub.add_argument("--buffers", choices=["registered", "plain"], help="verbcast's memory")
    for sub in beside_mpi[:2]:
        sub.add_argument("--plot", type=Path, metavar="FILE.svg", help="also draw the ratios")
    shaped = ["broadcast", "multicast", "allreduce", "schedules"]
    mode("shaped", "TCP between shaped hosts, beside the link's bound and MPI",
         [*shaped, "reduce", "reduce-scatter", "allgather"],
         ops=",".join(shaped), sizes="8MiB", hosts="6,8,16", members_per_host="1", rate="200mbit",
         timing="back-to-back,one-at-a-time", schedules=",".join(SCHEDULES),
         peers=",".join([*MPIS, "forced"]), rounds="1")
    mode("rxe-hosts", "multicast between SoftRoCE hosts, beside ib_write_bw to one of them", [],
         sizes="8MiB", hosts="4", rate="20mbit", rounds="1")
    mode("copy", "verbcast copy between shaped hosts, beside one rsync for each", [],
         sizes="192MiB", files="1", hosts="8", rate="200mbit", rounds="1")
    mode("perftest", "SoftRoCE loopback, beside ib_write_bw and ib_write_lat",
         ["write", "latency", "multicast"],
         ops="write,latency,multicast", sizes="", seconds="3", rounds="5")
    mode("bare", "allreduce on shared memory, beside a bare C loop", [],
         sizes="8,1MiB,16MiB", seconds="1", rounds="5")
    auto = mode("auto", "--schedule auto, beside the best forced schedule and block size",
                ["broadcast", "multicast"],
                ops="broadcast", sizes="16KiB,128KiB,1MiB,8MiB", members="3,8",
                members_per_host="1", rate="200mbit", timing="one-at-a-time",
                schedules=",".join(SCHEDULES), block_sizes="16KiB,64KiB,256KiB,1MiB",
                seconds="0.1", rounds="3")
    auto.add_argument("--fabric", choices=["shm", "tcp", "shaped", "rxe"], default="shm")
    # fmt: on
    args = parser.parse_args()
    if args.mode == "auto" and any(count % args.members_per_host for count in args.members):
        parser.error("--members must be multiples of --members-per-host")
    if args.mode in ("shaped", "rxe-hosts", "copy") and min(args.hosts) < 2:
        parser.error("a link needs --hosts 2 or more")
    return args
