//! One end of a link, as its member sees it.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use verbcast::Group;

#[derive(Default, Serialize, Deserialize)]
pub struct End {
    pub host: String,
    pub fabric: String,
    /// The RDMA device, or for TCP the network interface.
    pub device: Option<String>,
    pub port: Option<u8>,
    pub gid: Option<String>,
    pub mtu: Option<u32>,
    /// Those of retries and errors, by the device's own names.
    pub counters: BTreeMap<String, u64>,
}

impl End {
    pub fn of(group: &Group, peer: usize) -> Result<Self> {
        let route = group.route(peer as u32);
        let route = route.with_context(|| format!("the link to rank {peer} is down"))?;
        Ok(Self {
            counters: route.retries().into_iter().collect(),
            host: route.host,
            fabric: route.fabric.to_string(),
            device: route.device,
            port: route.port,
            gid: route.gid.map(|gid| gid.to_string()),
            mtu: route.mtu_bytes,
        })
    }

    /// With each counter's growth in place of its value.
    pub fn since(mut self, before: &Self) -> Self {
        for (name, count) in &mut self.counters {
            *count = count.saturating_sub(before.counters.get(name).copied().unwrap_or(*count));
        }
        self
    }

    /// Those that have grown.
    pub fn counters_text(&self) -> String {
        let grown = self.counters.iter().filter(|(_, count)| **count > 0);
        grown.map(|(name, count)| format!("{name} +{count}")).collect::<Vec<_>>().join(", ")
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let grown = Some(self.counters_text()).filter(|text| !text.is_empty());
        let parts = [
            Some(self.host.escape_debug().to_string()),
            self.device.as_ref().map(|device| device.escape_debug().to_string()),
            self.port.map(|port| format!("port {port}")),
            self.gid.as_ref().map(|gid| format!("GID {gid}")),
            self.mtu.map(|mtu| format!("MTU {mtu}")),
            grown.or((!self.counters.is_empty()).then(|| "no retries".into())),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_end_shows_the_counters_that_grew_and_no_control_characters() {
        let end = |lost, refused| End {
            host: "a\n\x1b".into(),
            mtu: Some(1024),
            counters: [("lost".into(), lost), ("refused".into(), refused)].into(),
            ..End::default()
        };
        assert_eq!(end(9, 4).since(&end(2, 4)).to_string(), r"a\n\u{1b}, MTU 1024, lost +7");
        assert!(end(0, 4).since(&end(2, 4)).to_string().ends_with("no retries"));
    }
}
