//! The test of the connection manager, in which a device connects to its own IP address.

use std::net::{IpAddr, Ipv6Addr};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use anyverbs::{Error, LinkLayer};

use super::memory::expect_bytes;
use super::operations::carries;
use super::rig::{Rig, Side, Skip, TIMEOUT, options};

const QUESTION: &[u8] = b"request";
const ANSWER: &[u8] = b"acceptance";

pub(super) fn connect(rig: &Rig) -> Result<String> {
    let ip = own_address(rig)?;
    let ((client, client_cq), (server, server_cq)) =
        (rig.unconnected(|it| it)?, rig.unconnected(|it| it)?);
    let listener = rig.device().listen((ip, 0)).map_err(Skip::if_unsupported)?;
    let address = listener.local_addr();
    let acceptor = thread::spawn(move || -> Result<_> {
        let request = listener.next_request(TIMEOUT)?.context("no request came")?;
        expect_private_data(request.private_data(), QUESTION)?;
        Ok(request.accept_with(server, &options().private_data(ANSWER)).map_err(Error::from)?)
    });
    let client = client.connect_to_with(address, &options().private_data(QUESTION));
    let server = acceptor.join().map_err(|_| anyhow!("the accepting thread panicked"))?;
    let (client, server) = match (client.map_err(Error::from), server) {
        (Err(client), Err(server)) => {
            return Err(anyhow!("{client}; at the listener, {}", crate::sentence(&server)));
        }
        (client, server) => (client?, server?),
    };
    expect_private_data(client.private_data(), ANSWER)?;

    let mut sides = [Side { qp: client, cq: client_cq }, Side { qp: server, cq: server_cq }];
    carries(rig, &mut sides)?;
    sides.reverse();
    carries(rig, &mut sides)?;
    sides[0].qp.disconnect()?;
    ensure!(sides[1].qp.wait_disconnected(TIMEOUT)?, "the peer does not learn of a disconnection");
    Ok(format!("a connection to {ip} opens, carries data both ways and closes"))
}

/// On Ethernet, the GID is that address.
fn own_address(rig: &Rig) -> Result<IpAddr> {
    let device = rig.device();
    if device.port().link_layer != LinkLayer::Ethernet {
        return Err(Skip::because("an InfiniBand port's GID does not tell its IP address"));
    }
    let gid = Ipv6Addr::from(device.gid().gid);
    let is_usable = !gid.is_unspecified() && !gid.is_unicast_link_local();
    rig.require(is_usable, "IP address but a link-local one").map(|()| gid.to_canonical())
}

/// The connection manager pads private data with zeros.
fn expect_private_data(found: &[u8], wanted: &[u8]) -> Result<()> {
    expect_bytes(&found[..found.len().min(wanted.len())], wanted).context("in the private data")
}
