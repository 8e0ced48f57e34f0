//! Building the programs in `tests/instructions`, and counting their rounds with callgrind.

use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};
use anyverbs_support::program;

use super::Mode;
use crate::workspace;

/// The cheapest round counts. That leaves out the first, which connects, and those in which the
/// device's service thread took a lock.
const ROUNDS: usize = 36;
const MESSAGES: u64 = 1024;
const LIMIT: Duration = Duration::from_secs(120);

/// Keeps glibc to its SSE2 `memcpy`, which it would otherwise choose by the processor.
const PLAIN_MEMCPY: &str = "glibc.cpu.hwcaps=-AVX512F,-AVX512VL,-AVX2,-AVX,-SSSE3,-ERMS,-FSRM,\
                            -AVX_Fast_Unaligned_Load";

/// The instructions of one message on soft0, at both ends.
pub(crate) fn count(anyverbs: &Path, mode: Mode) -> Result<u64> {
    let program = Program::build("verbs", &["-libverbs".into()])?;
    let mut launcher = Command::new(anyverbs);
    for (name, _) in
        env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"ANYVERBS_"))
    {
        launcher.env_remove(name);
    }
    launcher.env("CASE_DEVICE", "soft0").args(["run", "--", "valgrind"]);
    program.count(launcher, &[mode.key()])
}

/// The same for the UCX that is installed at `prefix`.
pub(crate) fn count_ucx(prefix: &Path) -> Result<u64> {
    let prefix = prefix.display();
    let paths = [
        format!("-I{prefix}/include"),
        format!("-L{prefix}/lib"),
        format!("-Wl,-rpath,{prefix}/lib"),
    ];
    let program = Program::build("ucx", &[&paths[..], &["-lucp".into(), "-lucs".into()]].concat())?;
    let mut valgrind = Command::new("valgrind");
    // UCX's memory hooks patch the C library's code, which Valgrind does not notice.
    valgrind.env("UCX_MEM_EVENTS", "n").env("UCX_TLS", "posix");
    program.count(valgrind, &[])
}

/// A compiled program, in a folder that is removed with it.
struct Program {
    folder: PathBuf,
}

impl Program {
    fn build(name: &str, flags: &[String]) -> Result<Self> {
        let folder = workspace::scratch()?.join(format!("instructions-{}", process::id()));
        fs::create_dir_all(&folder)?;
        let (program, mut cc) = (Self { folder }, Command::new("cc"));
        cc.args(["-O2", "-Wall", "-Werror", "-o"]).arg(program.folder.join("program"));
        cc.arg(workspace::root().join(format!("tests/instructions/{name}.c"))).args(flags);
        workspace::run(&mut cc).map(|()| program)
    }

    /// `valgrind` is a command line that ends in that word.
    fn count(&self, mut valgrind: Command, arguments: &[&str]) -> Result<u64> {
        let dumps = self.folder.join("dump");
        // Collection is switched on for each thread apart, so the service thread is not counted.
        valgrind.args(["--tool=callgrind", "--fair-sched=yes", "--collect-atstart=no"]);
        valgrind.args(["--toggle-collect=counted_round", "--dump-after=counted_round"]);
        valgrind.arg(format!("--callgrind-out-file={}", dumps.display()));
        valgrind.arg(self.folder.join("program")).args(arguments);
        valgrind
            .args([ROUNDS.to_string(), MESSAGES.to_string()])
            .env("GLIBC_TUNABLES", PLAIN_MEMCPY);
        program::run(&valgrind, LIMIT)?.check(|_| Ok(()))?;

        let rounds = (1..=ROUNDS).map(|round| total(&dumps.with_extension(round.to_string())));
        let least = rounds.collect::<Result<Vec<_>>>()?.into_iter().min().unwrap_or_default();
        Ok((least + MESSAGES / 2) / MESSAGES)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

fn total(dump: &Path) -> Result<u64> {
    let text =
        fs::read_to_string(dump).with_context(|| format!("cannot read {}", dump.display()))?;
    let total = text.lines().find_map(|line| line.strip_prefix("totals:")?.trim().parse().ok());
    total.filter(|&total| total > 0).with_context(|| format!("{} has no count", dump.display()))
}
