//! Installs the command as a user would, and has it run a C program far from the checkout.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::python::Venv;
use crate::workspace::{self, Temporary, quiet_output, root};

const CLI: &str = "anyverbs-cli";

/// Tries `cargo install --git` on the last commit, and an install from the working tree's packages.
pub(crate) fn check() -> Result<()> {
    let folder = Temporary::new()?;
    let folder = folder.path();
    from_git(folder).context("cannot install from git")?;
    from_packages(folder).context("cannot install from the packaged crates")?;
    // The installed command must need neither its sources nor what the build left.
    for name in ["sources", "target"] {
        fs::remove_dir_all(folder.join(name))?;
    }
    for name in ["git", "packages"] {
        try_out(&folder.join(name)).with_context(|| format!("the install from {name} fails"))?;
    }
    Ok(())
}

/// Installs with a linker that refuses the preloaded library, and then runs the Action's script,
/// which must build that after all.
pub(crate) fn check_action() -> Result<()> {
    let folder = Temporary::new()?;
    let at = |name: &str| folder.path().join(name);
    // Only the preloaded library need be optimized, and it has a profile of its own.
    let build = [("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0"), ("CARGO_PROFILE_RELEASE_LTO", "off")];
    let build = |command: &mut Command| {
        quiet_output(command.envs(build).env("CARGO_TARGET_DIR", at("target")))
    };

    let refusal = "case $* in *-soname,libibverbs*) echo no such linker >&2; exit 1;; esac";
    fs::write(at("cc"), format!("#!/bin/sh\n{refusal}\nexec /usr/bin/cc \"$@\"\n"))?;
    fs::set_permissions(at("cc"), fs::Permissions::from_mode(0o755))?;
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([at("")].into_iter().chain(env::split_paths(&path)))?;
    let mut install = cargo();
    install
        .args(["install", "--locked", "--path", "crates/anyverbs-cli", "--root"])
        .arg(at("bare"));
    build(install.current_dir(root()).env("PATH", path))?;
    let bare = |line: &str| Command::new(at("bare/bin/anyverbs")).args(line.split(' ')).output();
    let (info, doctor, run) = (bare("info")?, bare("doctor")?, bare("run -- true")?);
    let says = |text: &[u8], words| String::from_utf8_lossy(text).contains(words);
    ensure!(says(&info.stdout, "soft0, GUID"), "info does not work: {info:?}");
    ensure!(says(&doctor.stdout, "no such linker"), "doctor gives no reason: {doctor:?}");
    ensure!(says(&run.stderr, "no such linker"), "run gives no reason: {run:?}");

    let mut script = Command::new(root().join(".github/setup-anyverbs"));
    script
        .env("GITHUB_ENV", at("env"))
        .env("GITHUB_PATH", at("path"))
        .env("RUNNER_TEMP", at("a b"));
    build(script.env("INPUT_FLAGS", "--devices 2\r\n--fault 'soft1: port-down = 0'\r\n"))?;
    let (variables, bin) = (fs::read_to_string(at("env"))?, fs::read_to_string(at("path"))?);
    let mut step = Command::new("sh");
    step.env_clear().envs(variables.lines().filter_map(|line| line.split_once('=')));
    step.env("PATH", format!("{}:/usr/bin:/bin", bin.trim()));
    step.args(["-c", "anyverbs --version >/dev/null && ibv_devinfo | grep -o 'PORT_[A-Z]*'"]);
    let states = quiet_output(&mut step)?;
    ensure!(states == "PORT_ACTIVE\nPORT_DOWN\n", "the next step sees {states:?}");
    Ok(())
}

fn cargo() -> Command {
    Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
}

/// `--debug` saves time, and leaves the preloaded library as it is.
fn install(folder: &Path, name: &str) -> Command {
    let mut cargo = cargo();
    cargo.current_dir(folder).args([
        "install",
        "--debug",
        "--target-dir",
        "target",
        "--root",
        name,
    ]);
    cargo
}

/// Tries `pip install` on the last commit.
pub(crate) fn check_pip() -> Result<()> {
    let (venv, (url, commit)) =
        (Venv::new(&workspace::conda_package("python=3.10")?, &[])?, head()?);
    venv.install([format!("git+{url}@{commit}").as_ref()])?;
    quiet_output(venv.python().arg(root().join("examples/kv_cache.py")))?;
    try_out(venv.prefix())
}

/// The checkout's URL, and its last commit.
fn head() -> Result<(String, String)> {
    let commit = quiet_output(Command::new("git").current_dir(root()).args(["rev-parse", "HEAD"]))?;
    let escape = |&byte: &u8| match byte {
        b'/' | b'-' | b'.' | b'_' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => {
            char::from(byte).into()
        }
        _ => format!("%{byte:02x}"),
    };
    let path: String = root().as_os_str().as_encoded_bytes().iter().map(escape).collect();
    Ok((format!("file://{path}"), commit.trim().into()))
}

fn from_git(folder: &Path) -> Result<()> {
    let (url, commit) = head()?;
    let source = ["--git", &url, "--rev", &commit, CLI];
    quiet_output(install(folder, "git").args(source)).map(drop)
}

fn from_packages(folder: &Path) -> Result<()> {
    let mut package = cargo();
    package.args(["package", "--no-verify", "--allow-dirty"]);
    quiet_output(package.current_dir(root()).arg("--target-dir").arg(folder.join("target")))?;

    fs::create_dir(folder.join("sources"))?;
    let mut install = install(folder, "packages");
    for entry in fs::read_dir(folder.join("target/package"))? {
        let file = entry?.path();
        let stem = file.file_name().and_then(|name| name.to_str()?.strip_suffix(".crate"));
        let Some(stem) = stem else { continue };
        quiet_output(
            Command::new("tar").current_dir(folder.join("sources")).arg("-xf").arg(&file),
        )?;
        // The version begins at the first digit. The patches stand in for a registry.
        let name = stem.split(|c: char| c.is_ascii_digit()).next().unwrap_or(stem);
        match name.trim_end_matches('-') {
            CLI => install.arg("--path").arg(format!("sources/{stem}")),
            name => install.arg(format!("--config=patch.crates-io.{name}.path='sources/{stem}'")),
        };
    }
    quiet_output(&mut install).map(drop)
}

fn try_out(prefix: &Path) -> Result<()> {
    let mut run = Command::new(prefix.join("bin/anyverbs"));
    run.current_dir(prefix).env_clear().env("PATH", "/usr/bin:/bin").env("HOME", prefix);
    let report = quiet_output(run.args(["run", "--", "ibv_devinfo", "-v", "-d", "soft0"]))?;
    ensure!(report.contains("PORT_ACTIVE"), "ibv_devinfo shows no active port:\n{report}");
    Ok(())
}
