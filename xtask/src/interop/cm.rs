//! Programs that use the connection manager, within one host on both transports and on InfiniBand.

use anyhow::Result;
use anyverbs_support::program;

use super::exchanges::{CM_PROGRAMS, Device, End, Ends};
use super::stage::{LIMIT, Stage, Way};
use super::tally::Tally;
use super::tools::expect;
use super::vm;
use crate::net::LOOPBACK;

pub(super) fn check(stage: &Stage, quick: bool, tally: &mut Tally) {
    for way in [Way::UNPRIVILEGED, Way::UDP, Way::INFINIBAND] {
        let ends = || -> Result<Ends> {
            let end =
                End { machine: stage.host()?, device: Device::Soft0(stage, way), gid_index: 0 };
            Ok(Ends { ends: [end; 2], address: LOOPBACK })
        };
        for program in &CM_PROGRAMS {
            tally.check(&format!("{} {way}", program.name), || ends()?.converse(program));
        }
        tally.check(&format!("ib_write_bw -R {way}"), || ends()?.bandwidth("write", true));
        tally.check(&format!("the example connect {way}"), || ends()?.connect());
        if quick && !way.forces_udp {
            continue;
        }
        tally.check(&format!("the example echo {way}"), || {
            let echo = stage.native(way, &vm::example("echo")?)?;
            program::run(&stage.isolated(way, &echo)?, LIMIT)?
                .check(|it| expect(it, &["1000 clients"], &[]))
        });
    }
}
