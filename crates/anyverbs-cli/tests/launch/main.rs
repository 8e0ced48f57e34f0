//! `anyverbs run` and `anyverbs env`, as a user would call them. They need no rdma-core.
#![cfg(target_env = "gnu")]
#![forbid(unsafe_code)]

mod cache;
mod env;
mod reports;
mod run;
mod sysfs;

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

const ANYVERBS: &str = env!("CARGO_BIN_EXE_anyverbs");

/// A user with a home and a temporary folder of their own, and nothing else in the environment.
struct User(TempDir);

impl User {
    fn new() -> Self {
        let user = Self(tempfile::Builder::new().permissions(mode(0o700)).tempdir().unwrap());
        user.folder("home", 0o755);
        user.folder("tmp", 0o1777);
        user
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn folder(&self, name: &str, bits: u32) -> PathBuf {
        let path = self.path(name);
        fs::create_dir(&path).unwrap();
        set_mode(&path, bits);
        path
    }

    fn command(&self, program: impl AsRef<OsStr>, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(args).current_dir(&self.0).env_clear().env("PATH", "/usr/bin:/bin");
        command.env("HOME", self.path("home")).env("TMPDIR", self.path("tmp"));
        command
    }

    fn anyverbs(&self, args: &[&str]) -> Command {
        self.command(ANYVERBS, args)
    }
}

fn mode(bits: u32) -> Permissions {
    Permissions::from_mode(bits)
}

fn set_mode(path: &Path, bits: u32) {
    fs::set_permissions(path, mode(bits)).unwrap();
}

/// The stdout of a command that must succeed.
#[track_caller]
fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_fails(command: &mut Command, status: i32, reason: &str) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{command:?}: {stderr}");
    assert!(output.stdout.is_empty() && stderr.contains(reason), "{command:?}: {stderr}");
}
