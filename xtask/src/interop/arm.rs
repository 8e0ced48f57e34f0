//! Builds test suites for aarch64, and runs each in a VM whose pages have 16 KiB.
//!
//! That covers the restartable sequences and their revocation, both kinds of atomics (LSE and
//! exclusives), and the page size. The unit tests in which many processes share the UDP port are
//! left out, as emulation is too slow for them. It needs Debian's `qemu-system-arm`.

use std::cell::LazyCell;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use super::libtest;
use super::tally::{Outcome, Tally};
use crate::{cross, workspace};

/// What each suite is called, its cargo target, and its further arguments.
const SUITES: [(&str, &str, &[&str]); 3] = [
    // Those start dozens of busy processes, which two emulated CPUs cannot serve in time.
    ("soft0's unit tests", "anyverbs_soft", &["--skip", "steering::tests::processes"]),
    ("the API tests", "api", &[]),
    ("the process tests", "processes", &[]),
];

/// Both builds name both packages, so that they choose the same features.
const PACKAGES: [&str; 4] = ["--package", "anyverbs", "--package", "anyverbs-soft"];
const BUILDS: [&[&str]; 2] = [
    &["test", "--no-run", "--lib", "--test", "api", "--test", "processes"],
    &["build", "--examples"],
];

/// It only bounds a hang.
const LIMIT_SECONDS: &str = "3600";

#[derive(Default)]
struct Built {
    /// Each with the name of its cargo target.
    suites: Vec<(String, PathBuf)>,
    /// What the tests run or load, and their folder for temporary files.
    companions: Vec<PathBuf>,
}

/// Runs the tests whose names contain `matching`.
pub(super) fn check(matching: &str, tally: &mut Tally) {
    let built = LazyCell::new(build);
    for (name, target, arguments) in SUITES {
        tally.check_group(&format!("{name} on aarch64"), || {
            let built = built.as_ref().map_err(|error| anyhow!("{error:#}"))?;
            run(built, target, arguments, matching)
        });
    }
}

fn build() -> Result<Built> {
    let folder = cross::target_dir()?.join(cross::TARGET);
    let mut built = Built { companions: vec![folder.join("tmp")], ..Built::default() };
    for arguments in BUILDS {
        let mut cargo = cross::cargo(arguments)?;
        // Emulated code that is not optimized misses the tests' time limits.
        cargo.env("CARGO_PROFILE_DEV_OPT_LEVEL", "1").env("CARGO_PROFILE_DEV_DEBUG", "false");
        cargo.args(PACKAGES).arg("--message-format=json-render-diagnostics");
        for line in workspace::output(&mut cargo)?.lines() {
            built.add(&serde_json::from_str(line)?, &folder);
        }
    }
    Ok(built)
}

impl Built {
    /// Notes the programs and shared libraries in `folder` that one of cargo's messages names.
    fn add(&mut self, message: &Value, folder: &Path) {
        let (name, executable) = (&message["target"]["name"], message["executable"].as_str());
        if let Some((name, program)) = name.as_str().zip(executable)
            && message["profile"]["test"] == true
        {
            return self.suites.push((name.into(), program.into()));
        }
        let files = message["filenames"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let wanted = files.filter(|&file| file.ends_with(".so") || Some(file) == executable);
        self.companions.extend(wanted.map(PathBuf::from).filter(|file| file.starts_with(folder)));
    }
}

fn run(built: &Built, target: &str, arguments: &[&str], matching: &str) -> Result<Outcome> {
    let suite = built.suites.iter().find(|(name, _)| name == target);
    let (_, program) = suite.with_context(|| format!("cargo built no test target {target}"))?;
    let mut vm = Command::new(workspace::root().join("xtask/vm/arm-vm"));
    for file in built.companions.iter().chain([program]) {
        vm.arg("--with").arg(file);
    }
    vm.args(["--timeout", LIMIT_SECONDS, "--"]).arg(program).args(arguments);
    libtest::run(vm, matching)
}
