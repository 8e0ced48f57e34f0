//! Builds the programs in `tests/c`, and runs their cases.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail, ensure};
use anyverbs_support::program;

use super::stage::{DEVICE, LIMIT, Release, Stage, Way};
use super::tally::{Outcome, Tally};
use crate::{cc, workspace};

/// A case's exit status when something that it needs is missing.
const SKIPPED: i32 = 77;

/// What a case may lack on soft0, which has every feature that one asks for.
const ALLOWED_SKIPS: [&str; 3] = [
    "a host with an IPv6 address",
    "a connection over UDP lives in one process",
    "a route on which the kernel copies",
];

/// The programs that the quick form runs over UDP too, as they have most to do with the transport.
const ON_THE_WIRE: [&str; 8] = [
    "atomics",
    "connection_manager",
    "datagrams",
    "multicast",
    "paths",
    "rates",
    "tags",
    "transfers",
];

/// A whole program, or one `CASE` of a program on one transport.
pub(super) struct Case {
    source: PathBuf,
    program: String,
    arguments: Vec<String>,
}

pub(super) fn check(stage: &Stage, quick: bool, tally: &mut Tally) -> Result<()> {
    for case in all()? {
        for &way in Way::all(quick).iter().filter(|way| case.builds_with(way.release)) {
            if quick && way.forces_udp && !ON_THE_WIRE.contains(&case.program.as_str()) {
                continue;
            }
            tally.check(&format!("{} {way}", case.title()), || {
                let program = case.build(way.release, stage.folder())?;
                let outcome =
                    case.run(stage.isolated(way, &stage.command(way, program))?, DEVICE)?;
                if let Outcome::Skipped(reason) = &outcome {
                    let is_excused = ALLOWED_SKIPS.iter().any(|excuse| reason.ends_with(excuse));
                    ensure!(is_excused, "it {reason}, which {DEVICE} should have");
                }
                Ok(outcome)
            });
        }
    }
    Ok(())
}

pub(super) fn all() -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for folder in ["tests/c", "tests/c/kinds"] {
        for entry in fs::read_dir(workspace::root().join(folder))? {
            let entry = entry?;
            let (source, file) = (entry.path(), entry.file_name());
            let Some(program) = file.to_str().and_then(|file| file.strip_suffix(".c")) else {
                continue;
            };
            for arguments in runs(&fs::read_to_string(&source)?) {
                cases.push(Case { source: source.clone(), program: program.to_owned(), arguments });
            }
        }
    }
    cases.sort_by(|one, other| one.source.cmp(&other.source));
    Ok(cases)
}

/// The arguments for each run of a program, from its lines such as `CASE(name, RC, UD)`.
fn runs(source: &str) -> Vec<Vec<String>> {
    let mut runs = Vec::new();
    for list in source.lines().filter_map(|line| line.strip_prefix("CASE(")?.strip_suffix(')')) {
        match list.split_once(", ") {
            Some((name, transports)) => runs.extend(
                transports.split(", ").map(|transport| vec![name.into(), transport.into()]),
            ),
            None => runs.push(vec![list.into()]),
        }
    }
    if runs.is_empty() { vec![Vec::new()] } else { runs }
}

impl Case {
    /// One of the programs that need two hosts, or a network set up for them.
    pub(super) fn for_network(program: &str) -> Self {
        let source = workspace::root().join(format!("tests/c/network/{program}.c"));
        Self { source, program: program.to_owned(), arguments: Vec::new() }
    }

    pub(super) fn title(&self) -> String {
        format!("{}.c {}", self.program, self.arguments.join(" ")).trim_end().to_owned()
    }

    pub(super) fn builds_with(&self, release: Release) -> bool {
        release == Release::Latest || self.program != "buffers"
    }

    /// Compiles the program into `folder`, unless it is there already.
    pub(super) fn build(&self, release: Release, folder: &Path) -> Result<PathBuf> {
        let program = folder.join(format!("{}-{release}", self.program));
        if program.exists() {
            return Ok(program);
        }
        let mut cc = cc::command(&self.source, &program);
        // The headers' `ibv_reg_mr` calls one symbol when optimized and another when not.
        cc.arg(if release == Release::System { "-O1" } else { "-O0" });
        if release == Release::Latest {
            let (prefix, rpath) = (release.prefix()?, ["-Xlinker", "-rpath", "-Xlinker"]);
            cc.arg("-isystem").arg(prefix.join("include")).arg("-L").arg(prefix.join("lib"));
            cc.args(rpath).arg(prefix.join("lib"));
        }
        cc.arg(if self.program == "dlopen" { "-ldl" } else { "-libverbs" });
        cc.args(
            ["connection_manager", "changes", "devices"]
                .contains(&&*self.program)
                .then_some("-lrdmacm"),
        );
        program::run(&cc, LIMIT)?.check(|_| Ok(program))
    }

    pub(super) fn run(&self, mut command: Command, device: &str) -> Result<Outcome> {
        let case = program::run(command.args(&self.arguments).env("CASE_DEVICE", device), LIMIT)?;
        if let (Some(SKIPPED), Some((_, reason))) =
            (case.code(), case.output.split_once("skipped: "))
        {
            return Ok(Outcome::Skipped(reason.lines().take(1).collect()));
        }
        // A case that passes is silent, but the library explains the verbs that were meant to fail.
        case.check(|output| match output.lines().find(|line| !line.starts_with("anyverbs: ")) {
            Some(line) => bail!("it printed {line:?}"),
            None => Ok(().into()),
        })
    }
}
