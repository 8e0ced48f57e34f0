//! The names of the `ANYVERBS_*` variables, and reporting one that is misspelt.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

const PREFIX: &str = "ANYVERBS_";

/// `anyverbs run` sets this to the id of the process that it becomes.
pub const RUN_PID: &str = "ANYVERBS_RUN_PID";

/// Those of every crate and of its tests, without the prefix.
const KNOWN: &str = "API DEVICE DEVICES DMA_BUF_PCIE DOUBLES FAULT GID_INDEX HIDE_CARDS \
    LIBAMDHIP64 LIBCUDA LIBIBVERBS LIBMLX5 LIBRDMACM LINK LOG NETDEV PCAP PKEYS PORTS QUIET \
    RELAXED_ORDERING RUN_PID SEED SEGMENTATION SERVED SERVICE_LEVEL SOCKET_BUFFER SOURCE STATS \
    STRICT TRAFFIC_CLASS TRANSPORT UDP_PORT";

/// Whether this is the process that `anyverbs run` has become.
pub fn is_started_by_run() -> bool {
    std::env::var(RUN_PID).is_ok_and(|pid| pid.parse() == Ok(std::process::id()))
}

/// Writes a line on stderr for each variable that looks like ours and is not. It does so once in
/// a process, and not where `anyverbs run` has done it already.
pub fn report_unknown_variables() {
    static HAS_REPORTED: AtomicBool = AtomicBool::new(false);
    if !HAS_REPORTED.swap(true, Relaxed) && !is_started_by_run() {
        let names = std::env::vars_os().map(|(name, _)| name);
        names.filter_map(|name| complaint(&name.to_string_lossy())).for_each(crate::error::say);
    }
}

fn complaint(name: &str) -> Option<String> {
    let upper = name.to_ascii_uppercase();
    upper.starts_with("ANY").then_some(())?;
    let known = KNOWN.split(' ').map(|known| format!("{PREFIX}{known}"));
    let near = known.map(|known| (strsim::osa_distance(&upper, &known), known)).min();
    match near.filter(|(distance, _)| *distance <= 2) {
        Some((_, known)) if known == name => None,
        Some((_, known)) => Some(format!("the variable {name} is unknown; did you mean {known}?")),
        None => upper.starts_with(PREFIX).then(|| format!("the variable {name} is unknown")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misspelt_variable_is_named_with_the_nearest() {
        for name in ["ANYVERBS_NETDV", "ANYVERB_NETDEV", "anyverbs_netdev", "ANYVERBS_NET_DEV"] {
            assert!(complaint(name).unwrap().ends_with("did you mean ANYVERBS_NETDEV?"), "{name}");
        }
        assert!(complaint("ANYVERBS_INTERFACE").unwrap().ends_with("is unknown"));
        for name in ["ANYVERBS_DEVICE", "ANYVERBS_DEVICES", "ANYVERBS", "PATH"] {
            assert_eq!(complaint(name), None);
        }
    }
}
