//! A folder with the libraries in it, and C programs to run against them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyverbs_preload::files::LIBRARIES;
use tempfile::TempDir;

pub(crate) struct Rig(TempDir);

impl Rig {
    pub(crate) fn new() -> Self {
        let rig = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        LIBRARIES.iter().for_each(|(name, bytes)| fs::write(rig.path(name), bytes).unwrap());
        rig
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Compiles `c/NAME.c` into `NAME`. The programs declare what they use, so need no rdma-core.
    pub(crate) fn compile(&self, name: &str, flags: &[&str]) {
        let source = format!("{}/tests/library/c/{name}.c", env!("CARGO_MANIFEST_DIR"));
        let mut cc = Command::new("cc");
        cc.current_dir(&self.0).args(["-o", name, &source, "-pthread", "-Wl,-z,now"]).args(flags);
        output(&mut cc);
    }

    /// A command with the libraries preloaded, and with `real` where rdma-core's would be.
    pub(crate) fn command(&self, program: &str, real: Option<&str>) -> Command {
        let mut names: Vec<_> = LIBRARIES.iter().map(|&(name, _)| name).collect();
        real.inspect(|real| names.insert(names.len() - 1, real));
        // Relative paths, as the checkout's own may hold a space.
        let paths: Vec<_> = names.iter().map(|name| format!("./{name}")).collect();
        let mut command = Command::new(program);
        command.current_dir(&self.0).env("LD_PRELOAD", paths.join(":"));
        command.env_remove("ANYVERBS_QUIET");
        command
    }
}

/// The stdout and stderr of a command that must succeed.
#[track_caller]
pub(crate) fn output(command: &mut Command) -> (String, String) {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    (stdout, stderr)
}

/// rdma-core's library: the one that `ANYVERBS_LIBIBVERBS` names, or else the system's.
pub(crate) fn rdma_core() -> Option<PathBuf> {
    let path = env::var_os("ANYVERBS_LIBIBVERBS").map(PathBuf::from).unwrap_or_else(|| {
        output(Command::new("cc").arg("-print-file-name=libibverbs.so.1")).0.trim().into()
    });
    let found = Some(path).filter(|path| Path::is_absolute(path) && path.exists());
    if found.is_none() {
        println!("skipped: there is no rdma-core to compare with");
    }
    found
}
