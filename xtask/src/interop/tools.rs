//! rdma-core's example programs on soft0.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use anyverbs_support::program::{self, Program};

use super::stage::{DEVICE, LIMIT, Stage, Way};
use super::tally::{Outcome, Tally};
use crate::net::Route;

/// Each transport's sets of options. `-e` is events, `-t` timestamps, `-o` on-demand paging, `-O`
/// its implicit form, `-P` prefetching, `-j` device memory and `-N` the new posting API. `-e`
/// with `-t` is left out, as the program then takes an event with no completion for a failure.
const PINGPONGS: [(&str, &[&str]); 5] = [
    (
        "rc",
        &[
            "",
            "-e",
            "-t",
            "-o",
            "-o -P",
            "-o -O",
            "-o -O -P",
            "-j",
            "-N",
            "-e -N",
            "-t -N",
            "-j -N",
            "-s 1",
            "-s 1048576",
        ],
    ),
    ("uc", &["", "-e", "-s 1", "-s 65536"]),
    ("ud", &["-s 1024", "-s 1024 -e", "-s 1", ""]),
    ("srq", &["", "-e", "-o", "-q 2 -s 65536"]),
    ("xsrq", &["", "-e", "-o"]),
];

/// What a pingpong prints when it carries on in spite of a fault.
pub(super) const WARNINGS: [&str; 3] = ["invalid data", "Couldn't prefetch", "Couldn't destroy"];

/// With [`RECEIVES`], enough that each side must post receives afresh.
const EXCHANGES: &str = "100";
const RECEIVES: &str = "64";
const TSHARK: &str = "/usr/bin/tshark";

pub(super) fn check(stage: &Stage, quick: bool, tally: &mut Tally) {
    for &way in Way::all(quick) {
        let tools = Tools { stage, way };
        tally.check(&format!("ibv_devices {way}"), || tools.devices());
        tally.check(&format!("ibv_devinfo -v {way}"), || tools.devinfo());
        tally.check(&format!("ibv_asyncwatch {way}"), || tools.asyncwatch());
        for (transport, sets) in PINGPONGS {
            for options in sets {
                let line = format!("ibv_{transport}_pingpong -g 0 {options}");
                let line = line.trim_end();
                tally.check(&format!("{line} {way}"), || tools.pingpong(line));
            }
        }
    }
    // Without `-g` they address by LID alone.
    let tools = Tools { stage, way: Way::INFINIBAND };
    for (transport, _) in PINGPONGS {
        let line = format!("ibv_{transport}_pingpong");
        tally.check(&format!("{line} {}", tools.way), || tools.pingpong(&line));
    }
    let tools = Tools { stage, way: Way::DIRECT };
    tally.check("a client with faults, and a plain server", || tools.debug_client());
}

struct Tools<'a> {
    stage: &'a Stage,
    way: Way,
}

impl Tools<'_> {
    fn command(&self, line: &str) -> Result<Command> {
        let (program, arguments) = line.split_once(' ').unwrap_or((line, ""));
        let program = self.way.release.prefix()?.join("bin").join(program);
        let mut command = self.stage.command(self.way, program);
        command.args(arguments.split_whitespace());
        Ok(command)
    }

    fn devices(&self) -> Result<()> {
        program::run(&self.command("ibv_devices")?, LIMIT)?.check(|output| {
            let guids: Vec<_> =
                output.lines().filter_map(|line| line.trim().strip_prefix(DEVICE)).collect();
            let is_guid = |text: &str| u64::from_str_radix(text.trim(), 16).is_ok_and(|id| id > 0);
            ensure!(matches!(guids[..], [guid] if is_guid(guid)), "not one {DEVICE} with a GUID");
            Ok(())
        })
    }

    fn devinfo(&self) -> Result<()> {
        program::run(self.command("ibv_devinfo -v")?.args(["-d", DEVICE]), LIMIT)?.check(|output| {
            let words = output.split_whitespace().collect::<Vec<_>>().join(" ");
            let facts = [
                &format!("hca_id: {DEVICE}"),
                "state: PORT_ACTIVE",
                "link_layer: Ethernet",
                "GID[ 0]: ::ffff:127.0.0.1, RoCE v2",
            ];
            expect(&words, &facts, &["invalid", "Failed"])
        })
    }

    /// It has nothing to report, so it must announce its descriptor and then wait.
    fn asyncwatch(&self) -> Result<()> {
        let mut watch =
            Program::spawn(self.command("ibv_asyncwatch")?.args(["-d", DEVICE]), LIMIT)?;
        watch.await_ready("named its descriptor", |output| output.ends_with('\n'))?;
        // Gives it time to go wrong, while the device is in use.
        self.pingpong("ibv_rc_pingpong -g 0")?;
        let watch = watch.kill()?;
        let descriptor = watch.output.strip_prefix(&format!("{DEVICE}: async event FD "));
        let is_alone = descriptor.is_some_and(|rest| rest.trim().parse::<u32>().is_ok());
        ensure!(is_alone && watch.code().is_none(), watch.error("it did not wait in silence"));
        Ok(())
    }

    /// Only the client has faults, strict mode, counters and a trace, which Wireshark must know.
    fn debug_client(&self) -> Result<Outcome> {
        let side = || self.command("ibv_rc_pingpong -g 0 -c -n 200 -d soft0");
        let (trace, mut client) = (self.stage.folder().join("client.pcap"), side()?);
        client.env("ANYVERBS_FAULT", "duplicate=5%;reorder=5%;delay=200us");
        client
            .env("ANYVERBS_PCAP", &trace)
            .envs([("ANYVERBS_STRICT", "1"), ("ANYVERBS_STATS", "1")]);
        let [server, client] =
            Route::within(self.stage.host()?).serve_and_call([side()?, client], LIMIT)?;
        server.check(|output| expect(output, &["\n200 iters in"], &WARNINGS))?;
        client.check(|output| expect(output, &["udp", "200   819200"], &["still alive"]))?;
        if !Path::new(TSHARK).exists() {
            return Ok(Outcome::Passed("without tshark to read the trace".into()));
        }
        let mut tshark = Command::new(TSHARK);
        tshark.args(["-n", "-Y", "infiniband.bth.opcode == 2", "-r"]).arg(trace);
        program::run(&tshark, LIMIT)?.check(|output| {
            let count = output.matches("RC Send Last").count();
            ensure!(count >= 400, "tshark finds only {count} ends of messages");
            Ok(Outcome::Passed(format!("tshark finds {count} ends of messages")))
        })
    }

    fn pingpong(&self, line: &str) -> Result<()> {
        let is_xrc = line.contains("xsrq");
        let side = || -> Result<Command> {
            let mut command = self.command(line)?;
            command.args(["-d", DEVICE, "-n", EXCHANGES]);
            // `-c` has the server check the bytes, but the XRC program has neither option.
            if !is_xrc {
                command.args(["-c", "-r", RECEIVES]);
            }
            Ok(command)
        };
        let end = if is_xrc { "success".to_owned() } else { format!("\n{EXCHANGES} iters in") };
        let mut wanted =
            vec![if self.way.is_infiniband { "0004" } else { "GID ::ffff:127.0.0.1" }, &end];
        wanted.extend(line.contains(" -t").then_some("Average receive completion clock cycles"));
        for side in Route::within(self.stage.host()?).serve_and_call([side()?, side()?], LIMIT)? {
            side.check(|output| expect(output, &wanted, &WARNINGS))?;
        }
        Ok(())
    }
}

pub(super) fn expect(output: &str, wanted: &[&str], unwanted: &[&str]) -> Result<()> {
    for text in wanted {
        ensure!(output.contains(text), "it did not print {text:?}");
    }
    for text in unwanted {
        ensure!(!output.contains(text), "it printed {text:?}");
    }
    Ok(())
}
