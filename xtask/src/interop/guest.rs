//! The checks inside the VM. All of them run even if one fails, as a boot is slow.

use std::path::Path;
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::workspace;

pub(super) const DEVICE: &str = "rxe0";

struct Guest<'a> {
    programs: &'a Path,
    /// The system's, if none.
    libibverbs: Option<&'a Path>,
    failures: Vec<String>,
}

pub(super) fn run(programs: &Path, quick: bool, other_libibverbs: Option<&Path>) -> Result<()> {
    let mut guest = Guest { programs, libibverbs: None, failures: Vec::new() };
    // The doubles of mlx5 run the extended verbs too, and each pass here takes a minute.
    let apis = if quick { &["classic"][..] } else { &["classic", "extended"] };
    guest.check_library(apis);
    guest.check("bench", |guest| {
        let arguments = ["bench", "--size", "8,4096", "--millis", "5"];
        workspace::run(guest.on_device("anyverbs").args(arguments))
    });
    for (name, program) in [("pool tests", "pools"), ("engine tests", "engine")] {
        guest.check(name, |guest| {
            let mut tests = guest.on_device(program);
            workspace::run(tests.env("ANYVERBS_DOUBLES", "no").arg("--test-threads=1"))
        });
    }
    guest.check("doctor", Guest::doctor);
    guest.check("hello", |guest| workspace::run(&mut guest.on_device("hello")));
    guest.check("copy_file", Guest::copy_file);
    if other_libibverbs.is_some() {
        guest.libibverbs = other_libibverbs;
        guest.check_library(apis);
    }
    ensure!(guest.failures.is_empty(), "failed on {DEVICE}: {}", guest.failures.join("; "));
    println!("everything passed on {DEVICE}");
    Ok(())
}

impl Guest<'_> {
    fn check_library(&mut self, apis: &[&str]) {
        self.check("info", Self::info);
        for api in apis {
            self.check(&format!("{api} API tests"), |guest| {
                let mut tests = guest.on_device("api");
                workspace::run(tests.env("ANYVERBS_API", api).arg("--test-threads=1"))
            });
        }
    }

    fn check(&mut self, name: &str, check: impl FnOnce(&Self) -> Result<()>) {
        let name = match self.libibverbs {
            Some(path) => format!("{name} with {}", path.display()),
            None => name.to_owned(),
        };
        println!("== {name}");
        let start = Instant::now();
        match check(self) {
            Ok(()) => println!("== {name}: passed in {:.1?}", start.elapsed()),
            Err(error) => {
                println!("== {name}: FAILED: {error:#}");
                self.failures.push(name);
            }
        }
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.programs.join(program));
        command.envs(self.libibverbs.map(|path| ("ANYVERBS_LIBIBVERBS", path)));
        command
    }

    /// Names the device, so that falling back to soft0 cannot pass for success.
    fn on_device(&self, program: &str) -> Command {
        let mut command = self.command(program);
        command.env("ANYVERBS_DEVICE", DEVICE);
        command
    }

    fn info(&self) -> Result<()> {
        let json = workspace::output(self.command("anyverbs").args(["info", "--json"]))?;
        let info: Value = serde_json::from_str(&json)?;
        let mut devices = info["devices"].as_array().into_iter().flatten();
        let is_listed = devices.any(|device| device["name"] == DEVICE && device["error"].is_null());
        ensure!(is_listed, "{DEVICE} is not listed as usable:\n{json}");
        ensure!(info["default"]["device"] == DEVICE, "{DEVICE} is not the default:\n{json}");
        Ok(())
    }

    fn doctor(&self) -> Result<()> {
        let arguments = ["doctor", "--thorough", "--json", "--time-limit", "600"];
        let json = String::from_utf8(self.command("anyverbs").args(arguments).output()?.stdout)?;
        let report: Value = serde_json::from_str(&json)?;
        let status = |name: &str| {
            let mut checks = report["checks"].as_array().into_iter().flatten();
            checks.find(|check| check["name"] == name).map(|check| check["status"].clone())
        };
        let has_run = status(&format!("{DEVICE} drain")).is_some_and(|status| status == "ok");
        ensure!(has_run && report["problems"] == 0, "the report is:\n{json}");
        Ok(())
    }

    fn copy_file(&self) -> Result<()> {
        let [source, copy] = ["source", "copy"].map(|name| env::temp_dir().join(name));
        // No two words are alike, and the length is a multiple of no chunk or packet size.
        let bytes: Vec<u8> = (0..750_001u32).flat_map(u32::to_le_bytes).skip(1).collect();
        fs::write(&source, &bytes)?;
        workspace::run(self.on_device("copy_file").args([&source, &copy]))?;
        ensure!(fs::read(copy)? == bytes, "the copy differs");
        Ok(())
    }
}
