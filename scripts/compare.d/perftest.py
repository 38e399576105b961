"""perftest on rxe0, as a contender."""

import time
from concurrent.futures import ThreadPoolExecutor

from work import Failed, Timing, Timings, Work, output

CONNECT_S = 120


def serve(command: list[str]) -> str:
    return output([*command, "-d", "rxe0", "-F"])


def connect(command: list[str], host: str) -> str:
    deadline = time.monotonic() + CONNECT_S
    while True:
        try:
            return serve([*command, host])
        except Failed as failure:
            # A client gives up at once if its server is not listening yet.
            if "Couldn't connect" not in str(failure) or time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def message_us(printed: str, size: int, mean: bool = False) -> float:
    for words in map(str.split, printed.splitlines()):
        if words[:1] == [str(size)]:
            if "t_typical" in printed:
                return float(words[5 if mean else 4])
            # The mean bandwidth, which is in MiB/s whatever the heading says.
            return size / (float(words[3]) * 1.048576)
    raise Failed(f"perftest gave no result:\n{printed}")


def loopback(work: Work, mean: bool = False) -> Timings:
    """A latency is the typical one, which is the median, or else the mean, as verbcast's is."""
    program = "ib_write_lat" if work.op == "latency" else "ib_write_bw"
    found = {}
    for size in work.sizes:
        # Under emulation, that many take about as long as verbcast is given.
        iterations = max(int(work.seconds / (60e-6 + size / 70e6)), 5)
        command = [program, "-s", str(size), "-n", str(iterations)]
        with ThreadPoolExecutor() as threads:
            server = threads.submit(serve, command)
            found[size] = Timing(message_us(connect(command, "127.0.0.1"), size, mean))
            server.result()
    return found
