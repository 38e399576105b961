"""Starts processes on the hosts, and waits for them as process 1 of the sandbox."""

import os
import signal
import sys
import time
from pathlib import Path

from sandbox import AWAITED, exit_status

ENTER = str(Path(__file__).with_name("enter"))
TIMED_OUT = 124


def start(host: str, command: list[str], variables: dict[str, str]) -> int:
    return os.posix_spawn(
        ENTER,
        [ENTER, host, *command],
        {**os.environ, **variables},
        file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
        setpgroup=0,
        setsigmask=[],
        setsigdef=[*AWAITED, signal.SIGPIPE, signal.SIGXFSZ],
    )


def wait(running: set[int], timeout_s: float, grace_s: float) -> int:
    """Gives the first failing status. What is still running then ends with the sandbox."""
    status, deadline, ending = 0, time.monotonic() + timeout_s, False
    while running:
        arrived = signal.sigtimedwait(AWAITED, max(deadline - time.monotonic(), 0))
        if arrived and arrived.si_signo == signal.SIGCHLD:
            while running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in running and ended[1] and not status:
                    # The others get a while to notice, and to say so in their own words.
                    status, deadline = exit_status(ended[1]), time.monotonic() + grace_s
                running.discard(ended[0])
            continue
        if not arrived and ending:
            return status or 128 + signal.SIGKILL
        if not arrived and not status:
            print(f"hosts: timed out after {timeout_s:g} s", file=sys.stderr)
            status = TIMED_OUT
        for process in running:
            os.killpg(process, arrived.si_signo if arrived else signal.SIGTERM)
        ending, deadline = True, time.monotonic() + grace_s
    return status
