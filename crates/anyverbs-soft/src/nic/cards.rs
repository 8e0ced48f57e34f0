//! Detecting that a card's own RoCE takes the packets that are meant for our socket.
//!
//! A card keeps what comes to UDP port 4791 from the kernel. Binding the port succeeds, and nothing
//! ever arrives.

use std::ffi::OsStr;
use std::fs;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_proto::device::is_soft;
use anyverbs_proto::packet::PORT;

use super::{Gid, GidTable, Interfaces, Settings, device_count};
use crate::error::say;
use crate::extensions::Options;

const CARDS: &str = "/sys/class/infiniband";

/// Why a device that is opened with `options` would get no packets from other hosts, if a card is
/// the cause. The ways out follow a semicolon.
pub fn find_card_on_udp_port(options: &Options) -> Option<String> {
    let addresses = Interfaces::read().ok()?.addresses;
    (0..device_count(options).ok()?).find_map(|device| {
        conflict(Path::new(CARDS), &Settings::new(device, options).ok()?, &addresses)
    })
}

/// Writes the first conflict that this process meets to stderr.
pub(crate) fn warn_of_card(settings: &Settings, gids: &GidTable) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    if !HAS_WARNED.load(Relaxed)
        && let Some(sentence) = conflict(Path::new(CARDS), settings, gids.addresses())
        && !HAS_WARNED.swap(true, Relaxed)
    {
        say(sentence);
    }
}

/// Says which of the interfaces in `settings` has a card among `cards` that takes our port.
fn conflict(cards: &Path, settings: &Settings, gids: &[Gid]) -> Option<String> {
    let is_named = |gid: &&Gid| settings.has_netdev(&gid.netdev);
    let named: Vec<_> = gids.iter().filter(is_named).collect();
    if settings.udp_port != PORT || named.is_empty() {
        return None;
    }
    // The preloaded library lists the software devices there too.
    let is_card = |card: &PathBuf| !card.file_name().and_then(OsStr::to_str).is_some_and(is_soft);
    entries(cards).filter(is_card).find_map(|card| {
        // Addresses are compared, since a card may list an interface of another network namespace.
        let Gid { netdev, .. } = entries(&card.join("ports"))
            .flat_map(|port| roce_v2_gids(&port))
            .find_map(|theirs| named.iter().find(|ours| ours.address == theirs))?;
        let card = card.file_name()?.display();
        Some(format!(
            "{card} takes the packets for UDP port {PORT} on {netdev}, so soft0 gets none from \
             other hosts; use {card} itself, or set ANYVERBS_UDP_PORT on every host, or turn its RoCE off \
             with `devlink dev param set DEV name enable_roce value false cmode driverinit` and \
             `devlink dev reload DEV`"
        ))
    })
}

/// A port without RoCE has none: its table is empty, or of another type.
fn roce_v2_gids(port: &Path) -> Vec<Ipv6Addr> {
    let gid = |kind: PathBuf| {
        fs::read_to_string(&kind).ok().filter(|kind| kind.trim() == "RoCE v2")?;
        fs::read_to_string(port.join("gids").join(kind.file_name()?)).ok()?.trim().parse().ok()
    };
    entries(&port.join("gid_attrs/types")).filter_map(gid).collect()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_roce_v2_on_an_address_of_a_named_interface_takes_the_standard_port() {
        let cards = std::env::temp_dir().join(format!("anyverbs-cards-{}", crate::os::random()));
        let mut gids = Vec::new();
        for (number, (card, kind, last)) in [
            ("soft0", "RoCE v2", "0000"),
            ("iwarp0", "IB/RoCE v1", "0000"),
            ("mlx5_0", "RoCE v2", "0001"),
            ("mlx5_1", "RoCE v2", "0099"),
        ]
        .into_iter()
        .enumerate()
        {
            let address = format!("0000:0000:0000:0000:0000:ffff:0a00:{last}");
            for (folder, text) in [("gid_attrs/types", kind), ("gids", &address)] {
                let folder = cards.join(card).join("ports/1").join(folder);
                fs::create_dir_all(&folder).unwrap();
                fs::write(folder.join("3"), format!("{text}\n")).unwrap();
            }
            let own = Gid::on_loopback(format!("::ffff:10.0.0.{number}").parse().unwrap());
            gids.push(Gid { netdev: format!("eth{number}"), ..own });
        }
        let cases =
            [("eth0,eth1", PORT), ("eth1", 4792), ("eth0", PORT), ("eth2", PORT), ("", PORT)];
        let [found, others @ ..] = cases.map(|(netdev, port)| {
            let (netdev, udp_port) = (Some(netdev.into()), Some(port));
            let settings = Settings::new(0, &Options { netdev, udp_port, ..Options::default() });
            conflict(&cards, &settings.unwrap(), &gids)
        });
        fs::remove_dir_all(&cards).unwrap();
        assert!(found.unwrap().starts_with("mlx5_0 takes the packets for UDP port 4791 on eth1,"));
        assert_eq!(others, [const { None }; 4]);
    }
}
