//! soft0 between two network namespaces, on good links and bad ones.
//!
//! A stream is of WRITEs, READs or SENDs, and both sides check every byte.
//!
//! | Check | What must hold |
//! |---|---|
//! | IPv4 and IPv6 | Streams arrive, `anyverbs bench` runs with `--listen` and `--connect`, and a multicast datagram reaches each member once |
//! | Loss | 256 MiB arrives with 1% of packets dropped each way, and 16 MiB with 10%. The firewall's counters must show that share, and single packets |
//! | Junk | Streams arrive while random datagrams are sent to their queue pairs |
//! | Damage (needs root) | Streams arrive while nftables overwrites and truncates packets in flight |
//! | A cut link | `RETRY_EXC_ERR` comes no sooner than `timeout` and `retry_cnt` say, and within twice that |
//! | A blocked path | The connection migrates to its alternate path |
//! | 16 processes a side | All stream at once. With one pair killed and one stopped, the others finish |
//! | Two users (needs root) | Streams arrive between two addresses of one host |
//! | Errors | A taken port, an unknown interface and too large an MTU are named, with the way out |

mod changes;
mod faults;
mod refusals;
mod rig;
mod sharing;

use anyhow::Result;
use rig::{MIB, Rig, STREAMS};

use super::stage::Stage;
use super::tally::Tally;
use crate::net::Family;

pub(super) fn check(stage: &Stage, quick: bool, tally: &mut Tally) {
    let rig = |family| Rig::new(stage, family);
    let v4 = || rig(Family::V4);
    for (family, version) in [(Family::V4, "IPv4"), (Family::V6, "IPv6")] {
        for kind in STREAMS {
            tally.check(&format!("{kind} between hosts over {version}"), || {
                rig(family)?.stream(kind, 16 * MIB)
            });
        }
        tally.check(&format!("anyverbs bench between hosts over {version}"), || {
            rig(family)?.ends().bench(&stage.anyverbs())
        });
        tally
            .check(&format!("multicast between hosts over {version}"), || multicast(&rig(family)?));
    }
    for (percent, mebibytes) in if quick { [(1, 8), (10, 4)] } else { [(1, 256), (10, 16)] } {
        for kind in STREAMS {
            let name = format!("{mebibytes} MiB of {kind} with {percent}% of packets lost");
            tally.check(&name, || faults::lose(&v4()?, kind, mebibytes * MIB, percent));
        }
    }
    let mebibytes = if quick { 8 } else { 1024 };
    tally.check(&format!("{mebibytes} MiB of an aio stream with 1% of packets lost"), || {
        faults::lose_in_stream(&v4()?, mebibytes * MIB, 1, quick)
    });
    for kind in if quick { &STREAMS[..1] } else { &STREAMS } {
        tally.check(&format!("{kind} among junk"), || faults::send_junk(&v4()?, kind));
        let name = format!("{kind} with packets truncated and corrupted");
        tally.check(&name, || faults::garble(&v4()?, kind));
    }
    tally.check("a link that is cut at the far end", || faults::cut(&v4()?, 0));
    tally.check("a path that is blocked, and migrates", || faults::block_primary_path(&v4()?));
    if !quick {
        tally.check("a link that is cut at the near end", || faults::cut(&v4()?, 1));
        tally.check("16 processes a side", || sharing::crowd(&v4()?, false));
    }
    tally.check("16 processes a side, some killed and stopped", || sharing::crowd(&v4()?, true));
    tally.check("two users with an address each", || sharing::two_users(&v4()?));
    tally.check("the error for a taken port", || refusals::taken_port(&v4()?));
    tally.check("the error for an unknown interface", || refusals::unknown_interface(&v4()?));
    tally.check("the error for too large an MTU", || refusals::large_mtu(&v4()?));
    tally.check("the error for an address without a route", || refusals::no_route(&v4()?));
    tally.check("the error for a listener's smaller MTU", || refusals::smaller_mtu(&v4()?));
    for (family, version) in [(Family::V4, "IPv4"), (Family::V6, "IPv6")] {
        let name = format!("the error for a closed port over {version}");
        tally.check(&name, || refusals::closed_port(&rig(family)?));
    }
    changes::check(stage, tally);
}

fn multicast(rig: &Rig) -> Result<()> {
    let sides = rig.start("links", &["a_group_reaches_each_member_once", "UD"])?.finish()?;
    sides.iter().try_for_each(|side| side.check(|_| Ok(())))
}
