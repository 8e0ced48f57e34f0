//! Every perftest program on soft0, with each option that it accepts.
//!
//! A combination that perftest refuses on any device counts as skipped, once perftest has said so.

use std::process::Command;

use anyhow::{Result, ensure};
use anyverbs_support::program;

use super::stage::{DEVICE, LIMIT, Stage, Way};
use super::tally::{Outcome, Tally};
use crate::net::Route;

const VERBS: [&str; 4] = ["send", "write", "read", "atomic"];
const OPTIONS: [&str; 6] = ["", "-b", "-e", "-q 8", "-c UC", "-c UD"];
/// For the full form. `-a` is slow, as perftest times the processor's clock anew for each size.
const MORE_OPTIONS: [&str; 4] = ["-a", "-c XRC", "--use-srq", "--odp"];

struct Test {
    verb: &'static str,
    measure: &'static str,
    option: &'static str,
}

pub(super) fn check(stage: &Stage, quick: bool, tally: &mut Tally) {
    let more: &[_] = if quick { &[] } else { &MORE_OPTIONS };
    for &option in OPTIONS.iter().chain(more) {
        for (verb, measure) in VERBS.into_iter().flat_map(|verb| [(verb, "lat"), (verb, "bw")]) {
            let test = Test { verb, measure, option };
            let name = format!("{} {option}", test.program());
            let name = name.trim_end();
            if let Some(words) = test.refusal() {
                tally.check(name, || test.confirm_refusal(stage, words));
                continue;
            }
            // XRC needs a file in /tmp, which only the user who first made it can open.
            let direct = if option == "-c XRC" { Way::DIRECT } else { Way::UNPRIVILEGED };
            let udp = (!quick || option.is_empty()).then_some(Way { forces_udp: true, ..direct });
            for way in [direct, Way::SERVED].into_iter().chain(udp) {
                tally.check(&format!("{name} {way}"), || test.run(stage, way));
            }
        }
    }
}

impl Test {
    fn program(&self) -> String {
        format!("ib_{}_{}", self.verb, self.measure)
    }

    /// The words in which perftest 4.5 refuses this combination on any device.
    fn refusal(&self) -> Option<&'static str> {
        Some(match (self.verb, self.measure, self.option) {
            (_, "lat", "-b") => "Bidirectional is only available in BW test",
            (_, "lat", "-q 8") => "Multiple QPs only available on bw tests",
            ("send", ..) => return None,
            (.., "-c UD") => "UD connection only possible in SEND verb",
            (.., "--use-srq") => "Using SRQ only",
            ("write", _, "-e") => "Events feature not available on WRITE verb",
            ("read" | "atomic", _, "-c UC") => "UC connection not possible in READ/ATOMIC verbs",
            ("atomic", _, "-a") => "Message size cannot be changed for Atomic tests",
            ("atomic", _, "--odp") => "ODP does not support ATOMICS",
            _ => return None,
        })
    }

    /// Keeps the list of refusals true, so that it cannot hide a combination that would run.
    fn confirm_refusal(&self, stage: &Stage, words: &str) -> Result<Outcome> {
        let refused = program::run(&self.command(stage, Way::DIRECT), LIMIT)?;
        ensure!(
            refused.output.contains(words),
            refused.error(&format!("it did not say {words:?}"))
        );
        Ok(Outcome::Skipped(format!("perftest says {words:?}")))
    }

    fn run(&self, stage: &Stage, way: Way) -> Result<Outcome> {
        let is_unreliable = ["-c UC", "-c UD"].contains(&self.option);
        if way.forces_udp && is_unreliable && (self.verb, self.measure) == ("send", "bw") {
            let reason = "it waits for every message of a flood, and a full socket drops some";
            return Ok(Outcome::Skipped(reason.into()));
        }
        let sides = [self.command(stage, way), self.command(stage, way)];
        let [server, client] = Route::within(stage.host()?).serve_and_call(sides, LIMIT)?;
        server.check(|_| Ok(()))?;
        let queue_pairs = if self.option == "-q 8" { 8 } else { 1 };
        client
            .check(|output| expect_rows(output, &self.sizes(), self.iterations() * queue_pairs))?;
        Ok(().into())
    }

    fn command(&self, stage: &Stage, way: Way) -> Command {
        let mut command = stage.command(way, format!("/usr/bin/{}", self.program()));
        // Without `-F`, a failure to time the clock is fatal.
        command.args(self.option.split_whitespace()).args(["-d", DEVICE, "-F", "-n"]);
        command.arg(self.iterations().to_string());
        command
    }

    /// A bandwidth test goes past the depth of both queues. A latency test may need a time slice
    /// for each trip.
    fn iterations(&self) -> u64 {
        match (self.measure, self.option) {
            (_, "-a") => 20,
            ("lat", _) => 100,
            _ => 1000,
        }
    }

    fn sizes(&self) -> Vec<u64> {
        match (self.verb, self.measure, self.option) {
            (.., "-a") => (1..=23).map(|power| 1 << power).collect(),
            ("atomic", ..) => vec![8],
            (_, "lat", _) => vec![2],
            (.., "-c UD") => vec![4096],
            _ => vec![65536],
        }
    }
}

/// The figures are not judged: under load, perftest can fail to time the clock.
pub(super) fn expect_rows(output: &str, sizes: &[u64], iterations: u64) -> Result<()> {
    let rows: Vec<_> = output.lines().filter_map(Row::parse).collect();
    ensure!(rows.iter().map(|row| &row.bytes).eq(sizes), "it did not report the sizes {sizes:?}");
    ensure!(rows.iter().all(|row| row.iterations == iterations), "not {iterations} iterations");
    Ok(())
}

/// The start of one size's line in perftest's table.
struct Row {
    bytes: u64,
    iterations: u64,
}

impl Row {
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_whitespace();
        Some(Self { bytes: words.next()?.parse().ok()?, iterations: words.next()?.parse().ok()? })
    }
}
