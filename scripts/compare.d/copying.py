"""`verbcast copy` beside rsync. As a program, it times commands on the test hosts."""

import json
import os
import random
import resource
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from statistics import median

from table import OURS, show, size_text
from work import PROGRAMS, SCRIPTS, Place, Verbcast, output

AGENT = f"{SCRIPTS}/hosts.d/agent"
PORT = 8730
FILES_A_FOLDER = 1000


def make(source: Path, files: int, size: int) -> None:
    for index in range(files):
        folder = source / str(index // FILES_A_FOLDER)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / str(index)).open("wb") as file:
            for at in range(0, size, 1 << 20):
                file.write(random.randbytes(min(size - at, 1 << 20)))


def commands(ours: Verbcast, source: Path, folders: list[Path]) -> dict[str, list[list[str]]]:
    """Those of each contender, which run side by side. Both end with the files on disk."""
    copy = [ours.binary, "copy", str(source), f"--size={len(folders)}"]
    rsync = 'rsync --recursive --links --perms --times --mkpath "$0" "$1" && sync -f "$2"'
    return {
        OURS: [
            [AGENT, f"host{rank}", "exec " + shlex.join([*copy, f"--rank={rank}", f"--to={to}"])]
            for rank, to in enumerate(folders)
        ],
        "rsync": [
            ["sh", "-c", rsync, str(source), f"rsync://host{rank}:{PORT}/to/{rank}/", str(to)]
            for rank, to in enumerate(folders[1:], 1)
        ],
    }


def timed(place: Place, side_by_side: list[list[str]], config: Path) -> list[float]:
    """The seconds until the last has ended, and the most MiB that any process had."""
    os.sync()
    program = [sys.executable, "-B", __file__, str(config), json.dumps(side_by_side)]
    return [float(word) for word in output([*place.prefix("--once"), *program]).split()]


def beside_rsync(args: Namespace, ours: Verbcast) -> None:
    subprocess.run([SCRIPTS / "install-packages", "rsync"], check=True)
    for size in args.sizes:
        with tempfile.TemporaryDirectory(dir=PROGRAMS) as scratch:
            source = Path(scratch, "data")
            make(source, args.files, size)
            for hosts in args.hosts:
                place = Place("tcp", hosts, hosts=hosts, mbit_s=args.rate)
                rounds = [one_round(ours, place, source) for _ in range(args.rounds)]
                bound_s = place.transfer_us(args.files * size) / 1e6
                rows = []
                for name in rounds[0]:
                    each = zip(*(one[name] for one in rounds), strict=True)
                    first_s, mib, again_s, _ = map(median, each)
                    row = {"": name, "seconds": f"{first_s:.2f}"}
                    row |= {"of the link": f"{bound_s / first_s:.3f}", "peak MiB": f"{mib:.0f}"}
                    rows.append(row | {"rerun, seconds": f"{again_s:.2f}"})
                show(f"{args.files} x {size_text(size)}: {place}", rows)


def one_round(ours: Verbcast, place: Place, source: Path) -> dict[str, list[float]]:
    # Nothing is removed between the contenders, since ext4 is slow to reuse an inode at once.
    copies, results = source.with_name("copies"), {}
    (copies / "rsync").mkdir(parents=True)
    config = copies / "rsyncd.conf"
    config.write_text(f"[to]\npath = {copies}/rsync\nread only = no\nuse chroot = no\n")
    for name in OURS, "rsync":
        folders = [copies / name / str(rank) for rank in range(place.hosts)]
        side_by_side = commands(ours, source, folders)[name]
        results[name] = timed(place, side_by_side, config)
        for folder in folders[1:]:
            output(["diff", "--recursive", "--brief", str(source), str(folder / source.name)])
        results[name] += timed(place, side_by_side, config)
    shutil.rmtree(copies)
    return results


def serve(host: str, config: str) -> None:
    """Starts rsync's daemon, which ends with the host. $HOSTS_AGENT's pipes would skip the link."""
    # As root, it would try to become another user.
    daemon = ["unshare", "--map-user=1", "--map-group=1", "rsync", "--daemon", f"--port={PORT}"]
    subprocess.run([AGENT, host, shlex.join([*daemon, f"--config={config}"])], check=True)
    probe = ["rsync", f"rsync://{host}:{PORT}/"]
    for _ in range(1000):
        if subprocess.run(probe, capture_output=True, check=False).returncode == 0:
            return
        time.sleep(0.01)
    sys.exit(f"rsync does not listen on {host}")


if __name__ == "__main__":
    for receiver in os.environ["HOSTS"].split(",")[1:]:
        serve(receiver, sys.argv[1])
    start = time.monotonic()
    running = [subprocess.Popen(words, stdout=sys.stderr) for words in json.loads(sys.argv[2])]
    statuses = [process.wait() for process in running]
    print(time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
    sys.exit(any(statuses))
