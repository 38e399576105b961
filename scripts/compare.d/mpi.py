"""The MPI libraries of this machine, as contenders."""

import hashlib
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from work import PROGRAMS, Failed, Timings, Work, note, output, timings

SOURCE = Path(__file__).with_name("mpi_bench.c")
# What `mpiexec --version` says.
SIGNS = {
    "openmpi": r"\((?:Open MPI|OpenRTE)\) (\S+)",
    "mpich": r"HYDRA build details:\s+Version:\s+(\S+)",
    "intel": r"Intel\(R\) MPI.*Version (\S+)",
}
# Open MPI's algorithms for large vectors: the number of each, and its segment size.
FORCED = {
    "broadcast": {"pipeline-16K": (3, 16 << 10), "pipeline-56K": (3, 56 << 10), "scatter": (9, 0)},
    "allreduce": {"ring": (4, 0), "ring-56K": (5, 56 << 10), "rabenseifner": (6, 0)},
}
UCX_ON_RXE = {
    "OMPI_MCA_pml": "ucx",
    "OMPI_MCA_pml_ucx_tls": "any",
    "OMPI_MCA_pml_ucx_devices": "any",
    "OMPI_MCA_btl": "self",
    "UCX_TLS": "rc_verbs,ud_verbs,self",
    "UCX_NET_DEVICES": "rxe0:1",
    "UCX_IB_GID_INDEX": "1",
    "UCX_UD_VERBS_ETH_DGID_CHECK": "n",
}


@dataclass(frozen=True)
class Mpi:
    kind: str
    launcher: Path
    program: Path
    variables: dict[str, str] = field(default_factory=dict)

    def forced(self, op: str) -> dict[str, "Mpi"]:
        """Open MPI with each of its algorithms that suit a slow link."""
        tuned = f"OMPI_MCA_coll_tuned_{'allreduce' if op == 'allreduce' else 'bcast'}_algorithm"
        rules = {"OMPI_MCA_coll_tuned_use_dynamic_rules": "1", "OMPI_MCA_coll": "^han"}
        return {
            name: replace(
                self, variables={**rules, tuned: str(number), f"{tuned}_segmentsize": str(segment)}
            )
            for name, (number, segment) in FORCED.get(op, {}).items()
        }

    def __call__(self, work: Work) -> Timings:
        place, variables = work.place, dict(self.variables)
        per_host = place.members // max(place.hosts, 1)
        hosts = ",".join(f"host{host}:{per_host}" for host in range(place.hosts))
        agent = str(SOURCE.parent.parent / "hosts.d/agent")
        crowded = place.members > len(place.allowed_cores())
        # The program pins itself, as verbcast's members do.
        if self.kind == "openmpi":
            options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
            variables["OMPI_MCA_mpi_yield_when_idle"] = str(int(crowded))
            if place.fabric == "verbs":
                variables |= UCX_ON_RXE
            else:
                variables["OMPI_MCA_pml"] = "ob1"
            if hosts:
                options += ["--host", hosts]
                variables |= {"PRTE_MCA_plm_ssh_agent": agent, "OMPI_MCA_plm_rsh_agent": agent}
        else:
            options = []
            if self.kind == "intel":
                variables |= intel_variables(self.launcher)
                variables |= {"I_MPI_PIN": "0", "I_MPI_FABRICS": "shm:ofi" if hosts else "shm"}
                variables |= {"I_MPI_THREAD_YIELD": "2"} if crowded else {}
            if hosts:
                options += ["-launcher", "ssh", "-launcher-exec", agent, "-hosts", hosts]
                # Or they would find that the hosts share memory.
                variables |= {"UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp"}
        sizes = ",".join(map(str, work.sizes))
        command = [*place.prefix("--once", "--ip=4"), str(self.launcher), *options]
        command += ["-n", str(place.members), str(self.program), work.op, str(place.members)]
        return timings(output([*command, str(work.seconds), sizes, *work.flags], variables), work)


def intel_variables(launcher: Path) -> dict[str, str]:
    """What Intel's own script would set, unless the caller has run it."""
    if "I_MPI_ROOT" in os.environ:
        return {}
    prefix = launcher.parent.parent
    return {
        "I_MPI_ROOT": str(prefix),
        "FI_PROVIDER_PATH": f"{prefix}/lib",
        "LD_LIBRARY_PATH": f"{prefix}/lib",
        "PATH": f"{prefix}/bin:{os.environ['PATH']}",
    }


def build(kind: str, launcher: Path) -> Path:
    recipe = hashlib.sha256(bytes(launcher) + SOURCE.read_bytes()).hexdigest()[:12]
    program = PROGRAMS / f"mpi_bench-{kind}-{recipe}"
    if not program.exists():
        compiler = launcher.with_name(launcher.name.replace("mpiexec", "mpicc"))
        flags = ["-O3", "-Wall", "-Wextra", f"-Wl,-rpath,{launcher.parent.parent}/lib"]
        variables = dict.fromkeys(["OMPI_CC", "MPICH_CC", "I_MPI_CC"], "cc")
        variables |= intel_variables(launcher) if kind == "intel" else {}
        output([str(compiler), *flags, "-o", str(program), str(SOURCE), "-lm"], variables)
    return program


def find(kinds: list[str], quiet: bool) -> dict[str, Mpi]:
    """The first of each kind in $MPI_PREFIXES or on the PATH, with the program built for it."""
    prefixes = filter(None, os.environ.get("MPI_PREFIXES", "").split(":"))
    folders = [Path(prefix, "bin") for prefix in prefixes] + list(map(Path, os.get_exec_path()))
    # Debian's have a suffix, so that both can be installed.
    names = ["mpiexec.openmpi", "mpiexec.mpich", "mpiexec"]
    found: dict[str, Mpi] = {}
    versions = dict.fromkeys(kinds, "not found on the PATH or in MPI_PREFIXES")
    for launcher in (folder.absolute() / name for folder in folders for name in names):
        if not (missing := [kind for kind in kinds if kind not in found]):
            break
        if not launcher.is_file():
            continue
        try:
            version = output([str(launcher), "--version"])
            for kind in missing:
                if sign := re.search(SIGNS[kind], version):
                    found[kind] = Mpi(kind, launcher, build(kind, launcher))
                    versions[kind] = f"version {sign[1]}"
        except Failed as failure:
            note(f"passing over {launcher}: {failure}")
    for kind in [] if quiet else kinds:
        print(f"{kind}: {versions[kind]}", flush=True)
    return {kind: found[kind] for kind in kinds if kind in found}
