//! rdma-core, the cards and their ports, and `soft0` on both of its transports.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use anyverbs::{
    Device, DeviceList, DeviceOptions, ErrorKind, LinkLayer, Port, PortState, SendRequest,
    SoftTransport,
};
use anyverbs_proto::device::is_soft;
use anyverbs_sys::{CmVerbs, Verbs};

use super::{Check, Status};
use crate::network::Network;

const SOFT: &str = "soft0";

pub(super) fn check(list: &DeviceList, network: &Network) -> Vec<Check> {
    let in_kernel = fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let in_kernel = in_kernel.map(|it| it.file_name().display().to_string());
    let in_kernel: Vec<_> = in_kernel.filter(|it| !is_soft(it) && !network.hides_cards()).collect();
    let mut checks = vec![rdma_core(!in_kernel.is_empty())];
    if let Some(why) = list.why_no_card.as_ref().filter(|_| in_kernel.is_empty()) {
        let fix = "soft0 needs none; for a card, load its driver and ib_uverbs";
        checks.push(Check::new("cards", Status::Absent, why, fix));
    }
    for name in in_kernel.iter().filter(|name| !list.names.contains(name)) {
        let fix = "install ibverbs-providers, run `modprobe ib_uverbs`, and give a container \
                   /dev/infiniband";
        checks.push(Check::new(name, Status::Problem, "rdma-core does not list this card", fix));
    }
    checks.extend(list.names.iter().filter(|name| !is_soft(name)).flat_map(|name| card(name)));
    checks.extend(soft(network));
    checks
}

fn rdma_core(has_card: bool) -> Check {
    const NAME: &str = "rdma-core";
    let needed = |status| if has_card { status } else { Status::Absent };
    if let Err(why) = Verbs::system() {
        let fix = "to use a card, install libibverbs1 and ibverbs-providers, or rdma-core";
        Check::new(NAME, needed(Status::Problem), why, fix)
    } else if let Err(why) = CmVerbs::system() {
        let fix = "to connect a card by IP address, install librdmacm1";
        Check::new(NAME, needed(Status::Warning), why, fix)
    } else {
        Check::ok(NAME, "libibverbs and librdmacm load")
    }
}

fn card(name: &str) -> Vec<Check> {
    let (ports, card) = match Device::open(name).and_then(|it| Ok((it.query_ports()?, it))) {
        Ok(opened) => opened,
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            let fix = "programs pass over it; put it in RoCE mode if it has one, or use soft0";
            return vec![Check::failed(name, Status::Warning, error, fix)];
        }
        Err(error) => return vec![Check::failed(name, Status::Problem, error, "look in `dmesg`")],
    };
    let fork = (!card.limits().copy_on_fork).then(|| {
        let finding = "a forked child lacks the registered pages, and should only call exec";
        let fix = "use Linux 5.12 and rdma-core 35; until then, huge pages need \
                   RDMAV_HUGEPAGES_SAFE=1";
        Check::new(format_args!("{name} fork"), Status::Warning, finding, fix)
    });
    ports.iter().map(|it| port(name, it)).chain(fork).collect()
}

fn port(card: &str, Port { number, state, link_layer, mtu, gids, .. }: &Port) -> Check {
    let name = format!("{card} port {number}");
    let (finding, fix) = match (state, link_layer) {
        (PortState::Active, LinkLayer::Ethernet) if gids.is_empty() => {
            ("it has no GID", "give its network interface an IP address")
        }
        (PortState::Active, LinkLayer::Ethernet)
            if gids.iter().all(|it| it.gid.is_link_local()) =>
        {
            ("it has only a link-local GID", "give its network interface an IP address")
        }
        (PortState::Active, _) => {
            return Check::ok(name, format_args!("active, {link_layer:?}, MTU {}", mtu.bytes()));
        }
        (PortState::Init | PortState::Armed, LinkLayer::InfiniBand) => {
            ("it has a link, but is not active", "start a subnet manager, such as opensm")
        }
        (_, LinkLayer::InfiniBand) => ("it is down", "check the cable and the switch"),
        _ => ("it is down", "check the cable, and bring up the interface that `rdma link` names"),
    };
    Check::new(name, Status::Warning, finding, fix)
}

/// `soft0` itself tries the UDP port, since one user's processes may share it.
fn soft(network: &Network) -> Vec<Check> {
    let options = |transport| network.options().name(SOFT).transport(transport);
    if let Err(error) = send_to_self(options(SoftTransport::Auto)) {
        let fix = "check the flags, the ANYVERBS_* variables and `ulimit -n`";
        return vec![Check::failed(SOFT, Status::Problem, crate::sentence(&error), fix)];
    }
    const VARIABLE: &str = "ANYVERBS_UDP_PORT";
    let flag = network.variables().find(|(name, _)| *name == VARIABLE).map(|(_, port)| port);
    let port =
        flag.or(std::env::var(VARIABLE).ok()).and_then(|port| port.trim().parse::<u16>().ok());
    let udp = match send_to_self(options(SoftTransport::Udp)) {
        Ok(address) => {
            let port = port.unwrap_or(4791);
            Check::ok("udp", format_args!("a message arrived on UDP port {port} of {address}"))
        }
        Err(error) => {
            let status = if network.forces_udp() { Status::Problem } else { Status::Warning };
            let fix = "check that the interface is up, and that the firewall passes the port";
            Check::failed("udp", status, crate::sentence(&error), fix)
        }
    };
    vec![Check::ok(SOFT, "a message arrived through shared memory"), udp]
}

/// Returns the address that the message went to.
fn send_to_self(options: DeviceOptions) -> Result<String> {
    const MESSAGE: &[u8] = b"doctor";
    let device = options.open()?;
    let pd = device.alloc_pd()?;
    let (our_cq, mut their_cq) = (device.create_cq(16)?, device.create_cq(16)?);
    let (ours, theirs) = (pd.create_qp(&our_cq)?, pd.create_qp(&their_cq)?);
    let endpoints = (ours.endpoint(), theirs.endpoint());
    let (mut ours, mut theirs) = (ours.connect(&endpoints.1)?, theirs.connect(&endpoints.0)?);
    theirs.post_recv(pd.alloc(MESSAGE.len())?)?;
    ours.post_send(SendRequest::send(MESSAGE))?;
    let arrival = their_cq.wait_timeout(Duration::from_secs(5))?;
    let message = arrival.context("a message to this host did not arrive")?.into_buffer()?;
    ensure!(&message[..] == MESSAGE, "a message arrived damaged");
    Ok(device.gid().gid.to_string().trim_start_matches("::ffff:").to_owned())
}
