"""Runs COMMAND on test hosts, and passes on its output, signals and first failing exit status.

The hosts are network namespaces named host0, host1 and so on, which vanish afterwards. Each
process gets VERBCAST_RANK, VERBCAST_SIZE, VERBCAST_RENDEZVOUS and a fresh VERBCAST_KEY.
"""

import argparse
import json
import os
import re
import secrets
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import job
import sandbox
from network import Network, name

PORT = 18515


def between(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not between {least} and {most}")
        return int(text)

    return number


def rate(text: str) -> str:
    spelt = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmg]bit)(?:/s)?", text.strip().lower(), re.ASCII)
    if not spelt or not float(spelt[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a rate such as 200mbit")
    return spelt[1] + spelt[2]


def slow_host(text: str) -> tuple[int, str]:
    if not (spelt := re.fullmatch(r"(?:host)?(\d+)=(.*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a host and rate such as host3=20mbit")
    return int(spelt[1]), rate(spelt[2])


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/hosts", usage="%(prog)s [OPTION...] -- COMMAND...", description=__doc__
    )
    add = parser.add_argument
    add("--hosts", type=between(1, 254), default=2, metavar="N", help="default 2")
    add("--members-per-host", type=between(1, 1024), default=1, metavar="M", help="default 1")
    add("--round-robin", action="store_true", help="deal ranks in turn, not host by host")
    add("--rate", type=rate, help="of each link in each direction, such as 200mbit")
    add("--slow", type=slow_host, action="append", default=[], metavar="HOST=RATE",
        help="another rate for one host")  # fmt: skip
    add("--mtu", type=between(1280, 65535), default=9000, metavar="BYTES", help="default 9000")
    add("--interfaces", type=between(1, 8), default=1, metavar="N",
        help="of each host, each on a network of its own (default 1)")  # fmt: skip
    add("--ip", type=int, choices=[4, 6], help="give the hosts no address of the other version")
    add("--by-name", action="store_true", help="give the rendezvous as host0, not as an address")
    add("--once", action="store_true",
        help="run a launcher, on host0 and with no rank or size; it finds the hosts in $HOSTS, "
        "and a stand-in for ssh in $HOSTS_AGENT")  # fmt: skip
    add("--traffic", type=Path, metavar="FILE",
        help="afterwards, write the bytes into and out of each interface as JSON")  # fmt: skip
    add("--timeout", type=between(1, 10**6), default=600, metavar="SECONDS",
        help="stop after this long and exit with 124 (default 600)")  # fmt: skip
    add("--grace", type=between(0, 10**6), default=3, metavar="SECONDS",
        help="how long the others may go on after a failure or a signal (default 3)")  # fmt: skip

    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    args = parser.parse_args(words[:split])
    args.command = words[split + 1 :]
    if not args.command:
        parser.error("no command after --")
    for host, _ in args.slow:
        if host >= args.hosts:
            parser.error(f"--slow names {name(host)}, but the last is {name(args.hosts - 1)}")
    return args


def start(args: argparse.Namespace, network: Network) -> set[int]:
    first = name(0) if args.by_name else network.addresses(0)[0]
    variables = {
        "VERBCAST_RENDEZVOUS": f"[{first}]:{PORT}" if ":" in first else f"{first}:{PORT}",
        "VERBCAST_KEY": secrets.token_hex(32),
        "HOSTS": ",".join(map(name, range(args.hosts))),
        "HOSTS_AGENT": str(Path(__file__).with_name("agent")),
    }
    if args.once:
        return {job.start(name(0), args.command, variables)}
    size = args.hosts * args.members_per_host
    return {
        job.start(
            name(rank % args.hosts if args.round_robin else rank // args.members_per_host),
            args.command,
            {**variables, "VERBCAST_RANK": str(rank), "VERBCAST_SIZE": str(size)},
        )
        for rank in range(size)
    }


def main() -> int:
    args = parse()
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    rates = [dict(args.slow).get(host, args.rate) for host in range(args.hosts)]
    network = Network(
        args.hosts, args.interfaces, [args.ip] if args.ip else [4, 6], args.mtu, rates
    )
    if args.traffic:
        # Better to refuse a bad path now than after the job.
        args.traffic.write_text("")
    sandbox.enter()
    network.make()
    status = job.wait(start(args, network), args.timeout, args.grace)
    if args.traffic:
        args.traffic.write_text(json.dumps(network.traffic(), indent=1) + "\n")
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, subprocess.CalledProcessError) as error:
        missing = isinstance(error, FileNotFoundError) and error.filename in ("ip", "tc")
        sys.exit("hosts: install iproute2" if missing else f"hosts: {error}")
