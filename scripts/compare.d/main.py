"""Builds the contenders, enters the guests that a mode needs, and runs it."""

import os
import subprocess
import sys
from argparse import Namespace
from functools import partial

import auto
import copying
import local
import mpi
import options
import shaped
from race import Race, distance_us
from work import PROGRAMS, SCRIPTS, TARGET, Failed, Verbcast


def build_verbcast() -> str:
    subprocess.run([SCRIPTS / "install-build-packages"], check=True)
    cargo = ["cargo", "build", "--locked", "--release", "--quiet", "--bin", "verbcast"]
    subprocess.run([*cargo, f"--target-dir={TARGET}"], cwd=SCRIPTS.parent, check=True)
    return str(TARGET / "release/verbcast")


def wanted_mpis(args: Namespace) -> list[str]:
    peers = ["openmpi"] if args.mode == "rxe" else vars(args).get("peers", [])
    return [
        kind for kind in options.MPIS if kind in peers or kind == "openmpi" and "forced" in peers
    ]


def guests(args: Namespace) -> list[list[str]]:
    """The options of scripts/rxe for each boot."""
    if args.mode == "rxe-hosts":
        return [["--hosts", str(hosts), "--rate", f"{args.rate:f}mbit"] for hosts in args.hosts]
    return [[]] if args.mode in ("rxe", "perftest") or vars(args).get("fabric") == "rxe" else []


def keep_cores_awake() -> None:
    """Until this process ends. A host seldom moves a virtual core that never halts."""
    os.write(os.open("/dev/cpu_dma_latency", os.O_WRONLY), bytes(4))


def main() -> int:
    args = options.parse()
    ours = Verbcast(os.path.abspath(args.verbcast or build_verbcast()))
    PROGRAMS.mkdir(parents=True, exist_ok=True)
    mpis = mpi.find(wanted_mpis(args), quiet=args.in_guest)
    if not args.in_guest and (boots := guests(args)):
        again = [sys.executable, "-B", *sys.argv, "--in-guest", f"--verbcast={ours.binary}"]
        rxe = [f"{SCRIPTS}/rxe", "--timeout", "7200"]
        return max(subprocess.call([*rxe, *boot, "--", *again]) != 0 for boot in boots)

    if args.awake:
        keep_cores_awake()
    race = Race(args.rounds)
    if args.mode in ("shm", "crowded", "bare"):
        race.distance = partial(distance_us, ours)
    match args.mode:
        case "shm" | "crowded" | "rxe":
            local.beside_mpi(args, race, ours, mpis)
        case "perftest":
            local.beside_perftest(args, race, ours)
        case "bare":
            local.beside_bare(args, race, ours)
        case "shaped":
            shaped.on_tcp(args, race, ours, mpis)
        case "rxe-hosts":
            shaped.on_rxe(args, ours)
        case "copy":
            copying.beside_rsync(args, ours)
        case "auto":
            auto.grid(args, race, ours)
    return min(race.failures, 1)


if __name__ == "__main__":
    try:
        sys.exit(int(main()))
    except (Failed, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"compare: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
