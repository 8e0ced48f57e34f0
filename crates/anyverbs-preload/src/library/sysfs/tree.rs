//! The entries, laid out and worded as the kernel has them for a RoCE card.
//!
//! They are those that Linux 6.1 gives Soft-RoCE, except `power` and the `cm_*` counters. A card's
//! `device/numa_node`, `device/net` and five of its `counters` are there too. Faults belong to a
//! process, so a timed one shows only where that process has the device open.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyverbs_soft::extensions::{DeviceDescription, PortCounter, PortDescription};
use anyverbs_sys::*;

use crate::library::{hides_cards, soft};

const CLASS: &str = "/sys/class/infiniband";
const VERBS_CLASS: &str = "/sys/class/infiniband_verbs";
const NODES: &str = "/dev/infiniband";
/// Where a card has its PCI bus. hwloc would pass over a device under `virtual`.
const BUS: &str = "/sys/devices/anyverbs_infiniband";

/// The folders at and under which paths are redirected.
pub(super) const ROOTS: [&str; 4] = [CLASS, VERBS_CLASS, NODES, BUS];

/// Soft-RoCE's, and then those of a card that tools read most.
const COUNTERS: [(&str, PortCounter); 20] = [
    ("hw_counters/ack_deferred", PortCounter::DeferredAcks),
    ("hw_counters/completer_retry_err", PortCounter::Retransmissions),
    ("hw_counters/duplicate_request", PortCounter::DuplicateRequests),
    ("hw_counters/link_downed", PortCounter::LinkDowns),
    ("hw_counters/out_of_seq_request", PortCounter::EarlyRequests),
    ("hw_counters/rcvd_pkts", PortCounter::ReceivedPackets),
    ("hw_counters/rcvd_rnr_err", PortCounter::RnrsReceived),
    ("hw_counters/rcvd_seq_err", PortCounter::SequenceNaks),
    ("hw_counters/rdma_recvs", PortCounter::ReceivedMessages),
    ("hw_counters/rdma_sends", PortCounter::SentMessages),
    ("hw_counters/retry_exceeded_err", PortCounter::RetriesExceeded),
    ("hw_counters/retry_rnr_exceeded_err", PortCounter::RnrRetriesExceeded),
    ("hw_counters/send_err", PortCounter::SendErrors),
    ("hw_counters/send_rnr_err", PortCounter::RnrsSent),
    ("hw_counters/sent_pkts", PortCounter::SentPackets),
    ("counters/port_rcv_data", PortCounter::ReceivedBytes),
    ("counters/port_rcv_errors", PortCounter::Drops),
    ("counters/port_rcv_packets", PortCounter::ReceivedPackets),
    ("counters/port_xmit_data", PortCounter::SentBytes),
    ("counters/port_xmit_packets", PortCounter::SentPackets),
];

pub(super) enum Node {
    Folder,
    File(Text),
    Link(PathBuf),
    /// A character device, for which `/dev/null` stands in.
    Device,
    /// The system's own entry of this name.
    Card,
}

pub(super) enum Text {
    Fixed(String),
    /// Of a host port. It is read only when its file is opened.
    Counter(u8, PortCounter),
    /// An attribute of an empty GID, which the kernel refuses to read.
    Invalid,
}

impl Text {
    pub(super) fn read(&self) -> io::Result<String> {
        match *self {
            Self::Fixed(ref text) => Ok(text.clone()),
            Self::Counter(host_port, counter) => {
                // This tells the device in which folder the counters are kept.
                soft();
                // InfiniBand counts data in words of four bytes.
                let is_data =
                    matches!(counter, PortCounter::SentBytes | PortCounter::ReceivedBytes);
                let count = anyverbs_soft::read_port_counter(host_port, counter);
                Ok(if is_data { count / 4 } else { count }.to_string())
            }
            Self::Invalid => Err(io::Error::from_raw_os_error(libc::EINVAL)),
        }
    }
}

/// The entries at one moment. A folder comes before what is in it.
pub(super) struct Tree(BTreeMap<PathBuf, Node>);

impl Tree {
    pub(super) fn read() -> Self {
        let mut tree = Self(ROOTS.map(|root| (root.into(), Node::Folder)).into());
        tree.add_text(Path::new(VERBS_CLASS).join("abi_version"), 6);
        tree.add(Path::new(NODES).join("rdma_cm"), Node::Device);
        if !hides_cards() {
            let real =
                [CLASS, VERBS_CLASS, NODES].into_iter().flat_map(fs::read_dir).flatten().flatten();
            real.for_each(|entry| tree.add(entry.path(), Node::Card));
        }
        anyverbs_soft::describe_devices().iter().for_each(|device| tree.add_device(device));
        tree
    }

    pub(super) fn get(&self, path: &Path) -> Option<&Node> {
        self.0.get(path)
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (&PathBuf, &Node)> {
        self.0.iter()
    }

    fn add(&mut self, path: PathBuf, node: Node) {
        for folder in path.ancestors().skip(1) {
            if self.0.contains_key(folder) {
                break;
            }
            self.0.insert(folder.into(), Node::Folder);
        }
        self.0.insert(path, node);
    }

    fn add_text(&mut self, path: PathBuf, text: impl Display) {
        self.add(path, Node::File(Text::Fixed(text.to_string())));
    }

    /// The link is relative and goes by way of `/sys`, so that it works in the real tree too.
    fn add_link(&mut self, path: PathBuf, target: &Path) {
        let up = path.components().skip(3).map(|_| std::path::Component::ParentDir);
        let link = up.chain(target.components().skip(2)).collect();
        self.add(path, Node::Link(link));
    }

    fn add_device(&mut self, DeviceDescription { name, attr, pkeys, ports }: &DeviceDescription) {
        let card = Path::new(BUS).join(name);
        let [device, verbs] = [CLASS, VERBS_CLASS].map(Path::new).map(|class| {
            let folder = card.join(class.file_name().unwrap_or_default()).join(name);
            self.add_link(class.join(name), &folder);
            self.add_link(folder.join("device"), &card);
            self.add_link(folder.join("subsystem"), class);
            folder
        });
        self.add(Path::new(NODES).join(name), Node::Device);
        // It is as near to one node as to any other.
        self.add_text(card.join("numa_node"), -1);

        // The number of `/dev/null`.
        self.add_text(verbs.join("dev"), "1:3");
        self.add_text(
            verbs.join("uevent"),
            format_args!("MAJOR=1\nMINOR=3\nDEVNAME=infiniband/{name}"),
        );
        self.add_text(verbs.join("abi_version"), 1);
        self.add_text(verbs.join("ibdev"), name);

        let version = attr.fw_ver.iter().take_while(|&&c| c != 0).map(|&c| char::from(c as u8));
        for (file, text) in [
            ("fw_ver", version.collect()),
            ("node_desc", format!("anyverbs {name}")),
            ("node_guid", in_groups(&attr.node_guid.to_ne_bytes())),
            ("node_type", "1: CA".into()),
            ("parent", ports[0].netdev.clone()),
            ("sys_image_guid", in_groups(&attr.sys_image_guid.to_ne_bytes())),
            ("uevent", format!("NAME={name}")),
        ] {
            self.add_text(device.join(file), text);
        }
        // `ibdev2netdev` finds a port's interface by these. Ports may share one, so the first wins.
        for (index, port) in ports.iter().enumerate().rev() {
            let netdev =
                card.join("net").join(Path::new(&port.netdev).file_name().unwrap_or_default());
            self.add_text(netdev.join("dev_id"), "0x0");
            self.add_text(netdev.join("dev_port"), index);
            self.add_port(&device.join(format!("ports/{}", index + 1)), port, pkeys);
        }
    }

    fn add_port(&mut self, folder: &Path, port: &PortDescription, pkeys: &[u16]) {
        let attr = &port.attr;
        let is_active = attr.state == IBV_PORT_ACTIVE;
        let is_ethernet = u32::from(attr.link_layer) == IBV_LINK_LAYER_ETHERNET;
        for (file, text) in [
            ("cap_mask", format!("{:#010x}", attr.port_cap_flags)),
            ("lid", format!("{:#x}", attr.lid)),
            ("lid_mask_count", attr.lmc.to_string()),
            ("link_layer", if is_ethernet { "Ethernet" } else { "InfiniBand" }.into()),
            ("phys_state", if is_active { "5: LinkUp" } else { "2: Polling" }.into()),
            ("rate", port.rate.into()),
            ("sm_lid", format!("{:#x}", attr.sm_lid)),
            ("sm_sl", attr.sm_sl.to_string()),
            ("state", if is_active { "4: ACTIVE" } else { "1: DOWN" }.into()),
            // For how long a counter's value is cached.
            ("hw_counters/lifespan", "0".into()),
        ] {
            self.add_text(folder.join(file), text);
        }
        for (file, counter) in COUNTERS {
            self.add(folder.join(file), Node::File(Text::Counter(port.host_port, counter)));
        }
        for (index, pkey) in pkeys.iter().enumerate() {
            self.add_text(folder.join(format!("pkeys/{index}")), format_args!("{pkey:#06x}"));
        }
        for (index, entry) in port.gids.iter().enumerate() {
            let gid = entry.as_ref().map_or(Ipv6Addr::UNSPECIFIED, |(gid, _)| *gid);
            self.add_text(folder.join(format!("gids/{index}")), in_groups(&gid.octets()));
            let kind = entry.as_ref().map(|_| if is_ethernet { "RoCE v2" } else { "IB/RoCE v1" });
            let netdev = entry.as_ref().filter(|_| is_ethernet).map(|(_, netdev)| &**netdev);
            for (attribute, text) in [("types", kind), ("ndevs", netdev)] {
                let text = text.map_or(Text::Invalid, |text| Text::Fixed(text.into()));
                self.add(folder.join(format!("gid_attrs/{attribute}/{index}")), Node::File(text));
            }
        }
    }
}

/// As in `fe80:0000:0000:0001`.
fn in_groups(bytes: &[u8]) -> String {
    let groups: Vec<_> = bytes.chunks(2).map(|it| format!("{:02x}{:02x}", it[0], it[1])).collect();
    groups.join(":")
}
