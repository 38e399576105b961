//! What a pattern found: a summary, the slow links, and the member that they have in common.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;

use super::end::End;
use crate::bench::method::Spent;
use crate::bench::output::{Outcome, data_text, fabrics_text, rate_text};
use crate::bench::work::{Op, Pattern, Work, name};
use crate::units::size_text;

/// How many links a table lists.
const WORST: usize = 5;
/// Without a limit from the user, a link is slow below this share of the good ones of its fabric.
const SLOW_SHARE: f64 = 0.75;

/// One direction of one link.
#[derive(Serialize)]
pub struct Flow {
    pub from: usize,
    pub to: usize,
    pub time_us: f64,
    pub gbit_s: f64,
    pub operations: u64,
    pub verified: bool,
    pub slow: bool,
    pub sender: End,
    pub receiver: End,
}

/// A member at one end of most slow links, at least half of whose own are slow.
#[derive(Serialize)]
struct Suspect {
    rank: usize,
    host: String,
    slow_links: usize,
}

#[derive(Serialize)]
pub struct Report {
    op: Op,
    pattern: Pattern,
    bidirectional: bool,
    fabric: String,
    members: usize,
    bytes: usize,
    schedule: &'static str,
    /// This and `gbit_s` are those of the median link.
    time_us: f64,
    gbit_s: f64,
    slowest_gbit_s: f64,
    fastest_gbit_s: f64,
    /// All bytes, over the time of all rounds.
    total_gbit_s: f64,
    operations: u64,
    cpu_cores: f64,
    verified: bool,
    slow_links: usize,
    suspect: Option<Suspect>,
    /// The slowest first.
    flows: Vec<Flow>,
}

impl Report {
    pub fn new(
        work: &Work,
        pattern: Pattern,
        members: usize,
        bytes: usize,
        mut flows: Vec<Flow>,
        rounds: &[Spent],
    ) -> Self {
        flows.sort_by(|a, b| b.time_us.total_cmp(&a.time_us));
        mark_slow(&mut flows, work.min_gbit_s);
        let (median, operations) = (&flows[flows.len() / 2], flows.iter().map(|it| it.operations));
        let (operations, seconds): (u64, f64) =
            (operations.sum(), rounds.iter().map(|round| round.wall).sum());
        Self {
            op: work.op,
            pattern,
            bidirectional: work.bidirectional,
            fabric: fabrics_text(flows.iter().map(|flow| flow.sender.fabric.clone()).collect()),
            members,
            bytes,
            schedule: "none",
            time_us: median.time_us,
            gbit_s: median.gbit_s,
            slowest_gbit_s: flows[0].gbit_s,
            fastest_gbit_s: flows[flows.len() - 1].gbit_s,
            total_gbit_s: operations as f64 * bytes as f64 * 8e-9 / seconds,
            operations,
            cpu_cores: Spent::cores(rounds.iter().copied()),
            verified: flows.iter().all(|flow| flow.verified),
            slow_links: flows.iter().filter(|flow| flow.slow).count(),
            suspect: suspect(&flows),
            flows,
        }
    }

    fn slow_text(&self) -> String {
        let common = self.suspect.as_ref().map(|Suspect { rank, host, slow_links }| {
            format!(", and rank {rank} ({}) is at one end of {slow_links}", host.escape_debug())
        });
        let (slow, all) = (self.slow_links, self.flows.len());
        format!("slow links: {slow} of {all}{}", common.unwrap_or_default())
    }
}

/// The flows are in order. The upper quartile stands for a good link, because in a small group
/// one bad host spoils half of the links or more.
fn mark_slow(flows: &mut [Flow], limit: Option<f64>) {
    let mut rates = BTreeMap::<_, Vec<_>>::new();
    for flow in flows.iter() {
        rates.entry(flow.sender.fabric.clone()).or_default().push(flow.gbit_s);
    }
    for flow in flows {
        let peers = &rates[&flow.sender.fabric];
        flow.slow = flow.gbit_s < limit.unwrap_or(SLOW_SHARE * peers[peers.len() * 3 / 4]);
    }
}

fn suspect(flows: &[Flow]) -> Option<Suspect> {
    let slow = || flows.iter().filter(|flow| flow.slow);
    let mut members = BTreeMap::new();
    for (rank, end) in slow().flat_map(|it| [(it.from, &it.sender), (it.to, &it.receiver)]) {
        let new = || Suspect { rank, host: end.host.clone(), slow_links: 0 };
        members.entry(rank).or_insert_with(new).slow_links += 1;
    }
    let mut members: Vec<_> = members.into_values().collect();
    members.sort_by_key(|member| Reverse(member.slow_links));
    let (next, half) = (members.get(1)?.slow_links, slow().count() / 2);
    members.into_iter().next().filter(|first| {
        let own = flows.iter().filter(|flow| flow.from == first.rank || flow.to == first.rank);
        first.slow_links > next.max(half) && 2 * first.slow_links >= own.count()
    })
}

/// A line of CSV.
#[derive(Serialize)]
struct Record<'a> {
    pattern: Pattern,
    bytes: usize,
    from: usize,
    to: usize,
    fabric: &'a str,
    time_us: f64,
    gbit_s: f64,
    operations: u64,
    verified: bool,
    slow: bool,
    from_host: &'a str,
    from_device: &'a Option<String>,
    from_port: Option<u8>,
    from_gid: &'a Option<String>,
    from_mtu: Option<u32>,
    from_counters: String,
    to_host: &'a str,
    to_device: &'a Option<String>,
    to_port: Option<u8>,
    to_gid: &'a Option<String>,
    to_mtu: Option<u32>,
    to_counters: String,
}

impl Outcome for Report {
    fn table(&self, out: &mut impl Write, first: bool) -> io::Result<()> {
        let Self { members, fabric, cpu_cores, .. } = self;
        let (gap, pattern) = (if first { "" } else { "\n" }, name(self.pattern));
        let (size, data) = (size_text(self.bytes), data_text(self.verified));
        let both = if self.bidirectional { ", both directions at once" } else { "" };
        let [slowest, median, fastest, total] =
            [self.slowest_gbit_s, self.gbit_s, self.fastest_gbit_s, self.total_gbit_s]
                .map(rate_text);
        writeln!(
            out,
            "{gap}write {pattern}{both}: {members} members, {fabric}, {size}, {cpu_cores:.2} cores, {data}\n\
             each link, one way: slowest {slowest}, median {median}, fastest {fastest}\n\
             all links together, on average: {total}\n{}\nthe worst links:",
            self.slow_text()
        )?;
        for Flow { from, to, gbit_s, slow, sender, receiver, .. } in self.flows.iter().take(WORST) {
            let (rate, slow) = (rate_text(*gbit_s), if *slow { ", slow" } else { "" });
            writeln!(out, "  rank {from} to rank {to}: {rate} on {}{slow}", sender.fabric)?;
            writeln!(out, "    from {sender}\n    to   {receiver}")?;
        }
        Ok(())
    }

    fn records(&self) -> impl Iterator<Item = impl Serialize> {
        self.flows.iter().map(|flow @ Flow { sender, receiver, .. }| Record {
            pattern: self.pattern,
            bytes: self.bytes,
            from: flow.from,
            to: flow.to,
            fabric: &sender.fabric,
            time_us: flow.time_us,
            gbit_s: flow.gbit_s,
            operations: flow.operations,
            verified: flow.verified,
            slow: flow.slow,
            from_host: &sender.host,
            from_device: &sender.device,
            from_port: sender.port,
            from_gid: &sender.gid,
            from_mtu: sender.mtu,
            from_counters: sender.counters_text(),
            to_host: &receiver.host,
            to_device: &receiver.device,
            to_port: receiver.port,
            to_gid: &receiver.gid,
            to_mtu: receiver.mtu,
            to_counters: receiver.counters_text(),
        })
    }

    fn verified(&self) -> bool {
        self.verified
    }

    fn slower_than(&self, limit: f64) -> Option<String> {
        let Flow { from, to, gbit_s, sender, receiver, .. } = &self.flows[0];
        let [sender, receiver] = [sender, receiver].map(|end| end.host.escape_debug());
        let (rate, size, others) = (rate_text(*gbit_s), size_text(self.bytes), self.slow_text());
        (*gbit_s < limit).then(|| {
            format!(
                "the link from rank {from} ({sender}) to rank {to} ({receiver}) gave {rate} at {size}; {others}"
            )
        })
    }

    fn points(&self) -> Vec<(String, f64)> {
        let curves = [
            ("fastest link", self.fastest_gbit_s),
            ("median link", self.gbit_s),
            ("slowest link", self.slowest_gbit_s),
        ];
        curves.map(|(name, gbit_s)| (name.into(), gbit_s)).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many links are slow, and the suspect, when `link` gives each one's fabric and rate.
    fn judge(
        members: usize,
        limit: Option<f64>,
        link: impl Fn(usize, usize) -> (&'static str, f64),
    ) -> (usize, Option<usize>) {
        let pairs = (0..members).flat_map(|from| (0..members).map(move |to| (from, to)));
        let flow = |(from, to)| {
            let (fabric, gbit_s) = link(from, to);
            let [sender, receiver] =
                [(); 2].map(|()| End { fabric: fabric.into(), ..End::default() });
            let (time_us, operations, verified, slow) = (1.0 / gbit_s, 1, true, false);
            Flow { from, to, time_us, gbit_s, operations, verified, slow, sender, receiver }
        };
        let mut flows: Vec<_> = pairs.filter(|(from, to)| from != to).map(flow).collect();
        flows.sort_by(|a, b| a.gbit_s.total_cmp(&b.gbit_s));
        mark_slow(&mut flows, limit);
        (flows.iter().filter(|flow| flow.slow).count(), suspect(&flows).map(|it| it.rank))
    }

    #[test]
    fn one_slow_host_is_named_in_a_group_of_any_size() {
        let mut random = fastrand::Rng::with_seed(1);
        for members in 3..20 {
            let bad = random.usize(..members);
            let rate = |slow: bool| ("tcp", if slow { 5.0 } else { 10.0 });
            let both = judge(members, None, |from, to| rate(from == bad || to == bad));
            assert_eq!(both, (2 * (members - 1), Some(bad)));
            assert_eq!(judge(members, None, |_, to| rate(to == bad)), (members - 1, Some(bad)));
        }
    }

    #[test]
    fn nobody_is_blamed_for_a_few_links_for_all_links_or_for_a_slower_fabric() {
        assert_eq!(judge(8, None, |a, b| ("tcp", if a + b == 1 { 1.0 } else { 9.0 })), (2, None));
        let two = |a, b| ("tcp", if a == 0 && b < 3 { 1.0 } else { 9.0 });
        assert_eq!(judge(8, None, two), (2, None));
        assert_eq!(judge(8, Some(10.0), |_, _| ("tcp", 9.0)), (56, None));
        let mixed = |a, b| if a == 3 || b == 3 { ("tcp", 1.0) } else { ("shm", 90.0) };
        assert_eq!(judge(4, None, mixed), (0, None));
    }
}
