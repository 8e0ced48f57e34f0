//! rdma-core's own test suite on soft0.
//!
//! Of rdma-core 44's 171 tests, `test_rss_traffic` ends in an error, since it does not expect to be
//! refused a work queue. These skip:
//!
//! | Tests | Need |
//! |---|---|
//! | The 10 of `DmaBufMRTest` and `DmaBufTestCase` | A DRM device to allocate from |
//! | `test_cuda_dmabuf_rdma_write_traffic` | A GPU, and cuda-python |
//! | `test_odp_rc_huge_traffic`, `test_odp_rc_huge_user_addr_traffic`, `test_huge_page_traffic` | Huge pages, which the machine must reserve |
//! | `test_import_dm`, `test_imported_rc_ex_rdma_write` | Importing a device |
//! | `test_query_gid_ex_bad_flow` | An empty entry in the GID table |

use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use anyverbs_support::program;

use super::stage::{DEVICE, Stage, Way};
use super::tally::{Outcome, Tally};
use crate::net::Machine;
use crate::workspace;

const LEAST_PASSES: usize = 150;
/// The runner has its own limit for each test.
const LIMIT: Duration = Duration::from_secs(600);

pub(super) fn check(stage: &Stage, tally: &mut Tally) {
    for way in [Way::DIRECT, Way::SERVED, Way { forces_udp: true, ..Way::DIRECT }] {
        tally.check(&format!("rdma-core's suite {way}"), || {
            program::run(&stage.host()?.enter(&command(stage, way)), LIMIT)?.check(judge)
        });
    }
}

fn command(stage: &Stage, way: Way) -> Command {
    // Some tests ask for uid 0, which everyone has on our host.
    // Only Debian's Python finds pyverbs.
    let mut command = stage.command(way, "/usr/bin/python3");
    command.arg(workspace::root().join("tests/python/pyverbs_suite.py")).arg(DEVICE);
    // It asks for a work queue, and does not expect to be refused.
    command.arg("--may-error=test_rss_traffic");
    command
}

fn judge(output: &str) -> Result<Outcome> {
    let count =
        |verdict| output.lines().filter(|line| line.split('\t').nth(1) == Some(verdict)).count();
    let [passed, skipped] = ["pass", "skip"].map(count);
    ensure!(passed >= LEAST_PASSES, "{passed} tests passed, which is fewer than {LEAST_PASSES}");
    Ok(Outcome::Passed(format!("{passed} passed and {skipped} skipped")))
}
