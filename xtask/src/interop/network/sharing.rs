//! Many processes, and two users, on one host's RoCE port.

use anyhow::{Result, ensure};
use rustix::process::geteuid;

use super::rig::{LIMIT, MIB, Rig, STREAMS, await_flow, check_intact};
use crate::interop::stage::Way;
use crate::net::{Family, Lack, Route};

const BYTES: u64 = 4 * MIB;
const PAIRS: usize = 16;

/// No stream gets past the gate until all of them flow.
pub(super) fn crowd(rig: &Rig, kills_some: bool) -> Result<()> {
    let kinds = STREAMS.iter().cycle().take(PAIRS);
    let mut streams =
        kinds.map(|kind| rig.start_stream(kind, BYTES)).collect::<Result<Vec<_>>>()?;
    for stream in &mut streams {
        await_flow(&mut stream.client)?;
    }
    let mut killed = Vec::new();
    if kills_some {
        // When the first socket on a port closes, the kernel moves the last into its place.
        killed.extend([streams.remove(PAIRS - 1), streams.remove(0)]);
        killed[0].server.suspend()?;
        killed[0].client.suspend()?;
        killed[1].server.kill()?;
        killed[1].client.kill()?;
    }
    rig.release()?;
    streams.into_iter().try_for_each(|stream| check_intact(stream, BYTES))
}

pub(super) fn two_users(rig: &Rig) -> Result<()> {
    ensure!(geteuid().is_root(), Lack("root, to act as two users".into()));
    let (host, ends) = (&rig.veth.hosts[0], [0, 2]);
    host.take_address(Family::V4, ends[1])?;
    rig.release()?;
    let route = Route { machines: [host, host], address: rig.address(ends[0]) };
    STREAMS.iter().try_for_each(|kind| {
        let side = |way, end| rig.stream_side(way, rig.address(end), kind, BYTES);
        let root = Way { unprivileged: false, ..Way::ON_LINK };
        let sides = [side(root, ends[0])?, side(Way::ON_LINK, ends[1])?];
        check_intact(route.start_on_tcp(sides, LIMIT)?, BYTES)
    })
}
