"""Hosts on a switch: network namespaces, each with a veth to a bridge."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path


def name(host: int) -> str:
    return f"host{host}"


def batch(program: str, lines: list[str], host: int | None = None) -> None:
    """Gives lines to `ip` or `tc`, on a host or else on the switch."""
    where = [] if host is None else ["-netns", name(host)]
    subprocess.run([program, *where, "-batch", "-"], input="\n".join(lines), text=True, check=True)


@dataclass
class Network:
    hosts: int
    interfaces: int
    versions: list[int]
    mtu: int
    rates: list[str | None]
    """Of each host's links, as tc spells them."""

    def addresses(self, host: int, interface: int = 0) -> list[str]:
        # Both ranges are set aside for benchmarks.
        both = {4: f"198.18.{interface}.{host + 1}", 6: f"2001:2:0:{interface}::{host + 1}"}
        return [both[version] for version in self.versions]

    def make(self) -> None:
        # The switch itself sends nothing.
        Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")
        batch("ip", [f"netns add {name(host)}" for host in range(self.hosts)])
        for interface in range(self.interfaces):
            batch("ip", [f"link add switch{interface} up type bridge mcast_snooping 0"])
            for host in range(self.hosts):
                self._plug_in(host, interface)
        names = "".join(
            f"{address} {name(host)}\n"
            for host in range(self.hosts)
            for address in self.addresses(host)
        )
        Path("/run/hosts").write_text(f"127.0.0.1 localhost\n::1 localhost\n{names}")
        subprocess.run(["mount", "--no-mtab", "--bind", "/run/hosts", "/etc/hosts"], check=True)

    def _plug_in(self, host: int, interface: int) -> None:
        def mac(of: int) -> str:
            return f"02:00:00:00:{interface:02x}:{of + 1:02x}"

        port, device = f"{name(host)}-{interface}", f"eth{interface}"
        ends = f"{port} mtu {self.mtu} master switch{interface} up type veth peer {device}"
        batch("ip", [f"link add {ends} mtu {self.mtu} address {mac(host)} netns {name(host)}"])
        lines = ["link set lo up", f"link set {device} addrgenmode none", f"link set {device} up"]
        for address in self.addresses(host, interface):
            suffix = "/64 nodad" if ":" in address else "/24"
            lines.append(f"address add dev {device} {address}{suffix}")
        if 6 in self.versions:
            # Real hosts have one too. The kernel's own would be unusable for its first second.
            lines.append(f"address add dev {device} fe80::{host + 1}/64 nodad")
        # The kernel keeps about a thousand learnt neighbours for all namespaces together.
        lines += [
            f"neighbour add {address} lladdr {mac(other)} dev {device}"
            for other in range(self.hosts)
            for address in self.addresses(other, interface)
            if other != host
        ]
        batch("ip", lines, host)
        if rate := self.rates[host]:
            shape = f"root tbf rate {rate} burst 72k limit 8m"
            batch("tc", [f"qdisc add dev {port} {shape}"])
            batch("tc", [f"qdisc add dev {device} {shape}"], host)

    def traffic(self) -> list[dict[str, str | int]]:
        """The bytes that each interface has received and sent, with their packets' headers."""
        links = json.loads(subprocess.check_output(["ip", "-json", "-stats", "link"]))
        ports = {link["ifname"]: link["stats64"] for link in links}
        return [
            {
                "host": name(host),
                "interface": f"eth{interface}",
                "bytes_in": ports[f"{name(host)}-{interface}"]["tx"]["bytes"],
                "bytes_out": ports[f"{name(host)}-{interface}"]["rx"]["bytes"],
            }
            for host in range(self.hosts)
            for interface in range(self.interfaces)
        ]
