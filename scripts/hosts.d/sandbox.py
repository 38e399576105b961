"""Private namespaces, which vanish with everything in them when this process ends."""

import ctypes
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
# These stay blocked and are taken with sigwait, so none is lost while the hosts are being made.
AWAITED = PASSED_ON | {signal.SIGCHLD}

MOUNT, UTS, USER, PID, NET = 0x20000, 0x4000000, 0x10000000, 0x20000000, 0x40000000
PR_SET_PDEATHSIG = 1


def exit_status(wait_status: int) -> int:
    """The status as a shell gives it."""
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def enter() -> None:
    """Returns in process 1 of new namespaces. The caller stays outside to pass signals on."""
    libc = ctypes.CDLL(None, use_errno=True)
    user, group = os.geteuid(), os.getegid()
    if libc.unshare(MOUNT | UTS | USER | PID | NET) != 0:
        sys.exit(
            f"hosts: cannot make namespaces ({os.strerror(ctypes.get_errno())}); "
            "allow user namespaces, or start the container with --privileged"
        )
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    Path("/proc/self/gid_map").write_text(f"0 {group} 1")

    signal.pthread_sigmask(signal.SIG_BLOCK, AWAITED)
    outside = os.pidfd_open(os.getpid())
    if child := os.fork():
        while True:
            if (number := signal.sigwait(AWAITED)) != signal.SIGCHLD:
                os.kill(child, number)
            elif (ended := os.waitpid(child, os.WNOHANG))[0]:
                os._exit(exit_status(ended[1]))

    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if select.select([outside], [], [], 0)[0]:
        os._exit(1)
    # Out of the terminal's reach, or a Ctrl-C would arrive twice.
    os.setsid()
    for kind, folder in ("proc", "/proc"), ("tmpfs", "/run"):
        subprocess.run(["mount", "--no-mtab", "--types", kind, kind, folder], check=True)
