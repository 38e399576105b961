"""What is timed and where, and how verbcast runs it."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", SCRIPTS.parent / "target")).resolve()
PROGRAMS = TARGET / "compare"
LIMIT_S = 900


@dataclass(frozen=True)
class Place:
    fabric: str
    members: int
    cores: int = 0
    """How many of this machine's cores the members may use, or 0 for all."""
    hosts: int = 0
    """How many test hosts they are spread over, or 0 for none."""
    mbit_s: float = 0

    def __str__(self) -> str:
        hosts = f" on {self.hosts} hosts at {self.mbit_s:g} Mbit/s" if self.hosts else ""
        cores = f" on {self.cores} cores" if self.cores else ""
        return f"{self.members} members{hosts}{cores}, {self.fabric}"

    def allowed_cores(self) -> list[int]:
        return sorted(os.sched_getaffinity(0))[: self.cores or None]

    def prefix(self, *hosts_options: str) -> list[str]:
        """The words that put a command there."""
        words = ["taskset", "--cpu-list", ",".join(map(str, self.allowed_cores()))]
        if self.hosts:
            words += [f"{SCRIPTS}/hosts", f"--hosts={self.hosts}", f"--rate={self.mbit_s:f}mbit"]
            words += [f"--members-per-host={self.members // self.hosts}", *hosts_options, "--"]
        return words

    def transfer_us(self, size: float) -> float:
        return size * 8 / self.mbit_s


@dataclass(frozen=True)
class Work:
    op: str
    place: Place
    sizes: tuple[int, ...]
    seconds: float = field(compare=False)
    flags: tuple[str, ...] = ()
    """--touch and --one-at-a-time, which every contender takes."""

    def __str__(self) -> str:
        return f"{' '.join([self.op, *self.flags])}: {self.place}"


@dataclass(frozen=True)
class Timing:
    time_us: float
    schedule: str = ""
    block_bytes: int = 0
    cpu_cores: float = 0


Timings = dict[int, Timing]
"""By size."""


class Failed(Exception):
    """A contender gave no time, or a wrong result."""


def output(command: list[str], variables: dict[str, str] | None = None) -> str:
    # `timeout` ends it with SIGTERM, which launchers pass on.
    done = subprocess.run(
        ["timeout", "--foreground", "--kill-after=10", str(LIMIT_S), *command],
        env={**os.environ, **(variables or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        said = (done.stdout + done.stderr).strip()[-2000:]
        raise Failed(f"{shlex.join(command)} ended with {done.returncode}:\n{said}")
    return done.stdout


def timings(printed: str, work: Work) -> Timings:
    """Reads the lines of JSON that `verbcast bench` and the MPI program print."""
    rows = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    if len(rows) != len(work.sizes) or not all(row["verified"] for row in rows):
        raise Failed(f"{work} did not verify every size:\n{printed}")
    return {
        size: Timing(
            row["time_us"],
            row.get("schedule", ""),
            row.get("block_bytes") or 0,
            row.get("cpu_cores") or 0,
        )
        for size, row in zip(work.sizes, rows, strict=True)
    }


@dataclass(frozen=True)
class Verbcast:
    binary: str
    options: tuple[str, ...] = ()

    def given(self, *options: str) -> "Verbcast":
        return Verbcast(self.binary, self.options + options)

    def command(self, work: Work) -> list[str]:
        """Of one member."""
        sizes = ",".join(map(str, work.sizes))
        words = [self.binary, "bench", work.op, f"--sizes={sizes}", f"--seconds={work.seconds:f}"]
        # Members of one host are left to use shared memory.
        shared_hosts = 0 < work.place.hosts < work.place.members
        fabric = "auto" if shared_hosts else work.place.fabric
        return [*words, f"--fabric={fabric}", "--format=json", *work.flags, *self.options]

    def __call__(self, work: Work) -> Timings:
        local = [] if work.place.hosts else [f"--members={work.place.members}"]
        return timings(output([*work.place.prefix(), *self.command(work), *local]), work)


def note(text: str) -> None:
    print(f"compare: {text}", file=sys.stderr, flush=True)
