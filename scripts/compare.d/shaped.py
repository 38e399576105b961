"""Comparisons between hosts with slow links, where the link sets a bound."""

import math
import os
from argparse import Namespace
from dataclasses import replace
from functools import partial

import perftest
from mpi import Mpi
from race import Race
from table import OURS, Contender, Rounds, report
from work import Place, Timing, Timings, Verbcast, Work, output, timings

ALONE = ("--one-at-a-time",)
# So short that each batch is a single operation.
BRIEF_S = 0.001


def link_us(work: Work, size: int, _: Timing | None = None) -> float:
    others = 1 - 1 / work.place.hosts
    transfers = {"allreduce": 2 * others, "reduce-scatter": others, "allgather": others}
    return work.place.transfer_us(size * transfers.get(work.op, 1))


def steps_us(schedule: str, place: Place, size: int, timing: Timing) -> float:
    blocks = max(math.ceil(size / timing.block_bytes), 1) if timing.block_bytes else 1
    others, doublings = place.members - 1, (place.members - 1).bit_length()
    steps = {
        "sequential": blocks * others,
        "chain": blocks + others - 1,
        "tree": blocks * doublings,
        "binomial": blocks + doublings - 1,
    }
    return steps[schedule] * place.transfer_us(size / blocks)


def on_tcp(args: Namespace, race: Race, ours: Verbcast, mpis: dict[str, Mpi]) -> None:
    for hosts in args.hosts:
        place = Place("tcp", hosts * args.members_per_host, hosts=hosts, mbit_s=args.rate)
        # MPI has no multicast, so its broadcast stands beside both, and is timed once.
        known: dict[Work, Rounds] = {}
        for op in [op for op in args.ops if op != "schedules"]:
            for timing in args.timing:
                work = Work(op, place, args.sizes, BRIEF_S, ALONE)
                if timing == "back-to-back":
                    # The method runs three to a batch for whoever does three in this time.
                    seconds = 5e-6 * link_us(work, max(args.sizes))
                    work = replace(work, seconds=max(seconds, BRIEF_S), flags=())
                theirs = replace(work, op="broadcast") if op == "multicast" else work
                peers = {kind: mpi for kind, mpi in mpis.items() if kind in args.peers}
                if "forced" in args.peers and "openmpi" in mpis:
                    forced = mpis["openmpi"].forced(theirs.op)
                    peers |= {f"openmpi {name}": mpi for name, mpi in forced.items()}
                contenders: dict[str, Contender] = {OURS: ours}
                if theirs not in known:
                    contenders |= {
                        name: partial(instead, mpi, theirs) for name, mpi in peers.items()
                    }
                results = known.get(theirs, {}) | race.run(work, contenders)
                known[theirs] = results
                report(str(work), work.sizes, results, partial(link_us, work))
        for schedule in args.schedules if "schedules" in args.ops else ():
            work = Work("broadcast", place, args.sizes, BRIEF_S, ALONE)
            results = race.run(work, {OURS: ours.given(f"--schedule={schedule}")})
            title = f"{work}; the bound is the steps of {schedule} times a block's time"
            report(title, work.sizes, results, partial(steps_us, schedule, place))


def instead(mpi: Mpi, work: Work, _: Work) -> Timings:
    return mpi(work)


def on_rxe(args: Namespace, ours: Verbcast) -> None:
    """Runs in every guest. Rank 0 prints."""
    rank, hosts = int(os.environ["VERBCAST_RANK"]), int(os.environ["VERBCAST_SIZE"])
    work = Work("multicast", Place("verbs", hosts, 0, hosts, args.rate), args.sizes, BRIEF_S)
    # At its best on so slow a link: little in flight, and a second before it sends again.
    message = 64 << 10
    command = ["ib_write_bw", "-s", str(message), "-t", "4", "-u", "18"]
    command += ["-n", str(max(max(args.sizes) // message, 5))]
    results: Rounds = {OURS: [], "ib_write_bw": []}
    for turn in range(args.rounds):
        if rank == 0:
            byte_us = perftest.message_us(perftest.serve(command), message) / message
            results["ib_write_bw"].append({size: Timing(size * byte_us) for size in work.sizes})
        elif rank == 1:
            perftest.connect(command, "host0")
        # A port for each round, since rank 0 may be the last to leave the one before.
        meeting = {"VERBCAST_RENDEZVOUS": f"host0:{20000 + turn}", "VERBCAST_JOIN_TIMEOUT": "600"}
        printed = output(ours.command(work), meeting)
        if rank == 0:
            results[OURS].append(timings(printed, work))
    if rank == 0:
        report(f"{work}; ib_write_bw has one receiver", work.sizes, results, partial(link_us, work))
