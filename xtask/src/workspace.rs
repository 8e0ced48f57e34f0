//! Where things are, and running other programs.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, process};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

/// A folder for generated files.
pub(crate) fn scratch() -> Result<PathBuf> {
    let folder = root().join("target/xtask");
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

/// A new private folder outside the checkout, removed when dropped. There is one at a time.
pub(crate) struct Temporary(PathBuf);

impl Temporary {
    pub(crate) fn new() -> Result<Self> {
        let path = env::temp_dir().join(format!("anyverbs-install-{}", process::id()));
        let made = fs::DirBuilder::new().mode(0o700).create(&path);
        made.with_context(|| format!("cannot make {path:?}"))?;
        Ok(Self(path))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

pub(crate) fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(())
}

/// Runs a command and returns what it prints.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} ended with {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// Like [`output`], but shows the command's stderr only if it fails.
pub(crate) fn quiet_output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} ended with {}:\n{stderr}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// Runs cargo and returns the executable of the target that the last argument names.
pub(crate) fn executable(arguments: &[&str]) -> Result<PathBuf> {
    built(arguments, |message| {
        let is_named = message["target"]["name"] == *arguments.last()?;
        message["executable"].as_str().filter(|_| is_named)
    })
}

/// Builds a package, and returns its `cdylib`.
pub(crate) fn shared_library(package: &str) -> Result<PathBuf> {
    let name = format!("lib{}.so", package.replace('-', "_"));
    built(&["build", "--package", package], |message| {
        let mut files = message["filenames"].as_array()?.iter().filter_map(Value::as_str);
        files.find(|file| file.ends_with(&name))
    })
}

/// Runs cargo, and returns the first file that `find` picks from one of its messages.
fn built(arguments: &[&str], find: impl Fn(&Value) -> Option<&str>) -> Result<PathBuf> {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(root()).args(arguments).arg("--message-format=json-render-diagnostics");
    let messages = output(&mut cargo)?;
    let file = |line| find(&serde_json::from_str(line).ok()?).map(PathBuf::from);
    messages.lines().find_map(file).with_context(|| format!("{cargo:?} built no such file"))
}

/// A folder in the user's cache, which `fill` is asked to fill until it has succeeded once.
fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache"))).context("HOME is unset")?;
    cached_in(&cache, name, fill)
}

/// The same for programs that root runs as another user, who cannot enter root's home.
fn cached_for_all(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    match rustix::process::geteuid().is_root() {
        true => cached_in(Path::new("/var/cache"), name, fill),
        false => cached(name, fill),
    }
}

fn cached_in(cache: &Path, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let prefix = cache.join("anyverbs-xtask").join(name.replace('=', "-"));
    let installed = prefix.join("installed");
    if !installed.exists() {
        fill(&prefix)?;
        fs::write(installed, "")?;
    }
    Ok(prefix)
}

/// Installs a conda-forge package such as `ucx=1.22` into the user's cache, once.
pub(crate) fn conda_package(spec: &str) -> Result<PathBuf> {
    conda_packages(spec, &[])
}

/// Like [`conda_package`], with `others` in the same folder.
pub(crate) fn conda_packages(spec: &str, others: &[&str]) -> Result<PathBuf> {
    cached(spec, |prefix| micromamba(spec, others, prefix))
}

/// Like [`conda_packages`], where any user can run them.
pub(crate) fn conda_packages_for_all(spec: &str, others: &[&str]) -> Result<PathBuf> {
    cached_for_all(spec, |prefix| micromamba(spec, others, prefix))
}

/// Like [`conda_package`], without the packages that it depends on.
pub(crate) fn lone_conda_package(spec: &str) -> Result<PathBuf> {
    cached(spec, |prefix| micromamba(spec, &["--no-deps"], prefix))
}

fn micromamba(spec: &str, more: &[&str], prefix: &Path) -> Result<()> {
    let mut micromamba = Command::new("micromamba");
    micromamba.args(["create", "--yes", "--quiet", "--channel", "conda-forge", spec]).args(more);
    run(micromamba.arg("--prefix").arg(prefix))
        .with_context(|| format!("cannot install {spec}; micromamba must be on PATH"))
}

/// Installs Python with NIXL and Mooncake from PyPI, once, where any user can run it. Host memory
/// needs none of the packages that they ask for, such as PyTorch.
pub(crate) fn python_with_engines() -> Result<PathBuf> {
    const WHEELS: [&str; 3] =
        ["nixl-cu12==1.5.2", "mooncake-transfer-engine-non-cuda==0.3.13.post1", "numpy==2.4.6"];
    let prefix = cached_for_all(&WHEELS.join("-").replace("==", "-"), |prefix| {
        micromamba("python=3.11", &["pip"], prefix)?;
        let mut pip = Command::new(prefix.join("bin/pip"));
        pip.args(["install", "--quiet", "--no-deps", "--only-binary=:all:"]).args(WHEELS);
        quiet_output(&mut pip).map(drop)
    })?;
    Ok(prefix.join("bin/python"))
}

/// Unpacks packages of a Debian release into the user's cache, once. The system's own lists and
/// packages stay as they are.
pub(crate) fn debian_packages(release: &str, packages: &[&str]) -> Result<PathBuf> {
    cached(&format!("{release}-{}", packages.join("-")), |prefix| {
        let work = prefix.join("apt");
        fs::create_dir_all(work.join("lists/partial"))?;
        let key = "signed-by=/usr/share/keyrings/debian-archive-keyring.gpg target=Packages";
        let source = format!("deb [{key}] http://deb.debian.org/debian {release} main\n");
        fs::write(work.join("sources.list"), source)?;
        let apt = |words: &[&str]| {
            let mut apt = Command::new("apt-get");
            let places =
                [("Etc::SourceList", "sources.list"), ("State::Lists", "lists"), ("Cache", ".")];
            for (option, name) in places {
                apt.arg(format!("-oDir::{option}={}", work.join(name).display()));
            }
            quiet_output(apt.arg("-oDir::Etc::SourceParts=-").args(words).current_dir(&work))
                .with_context(|| format!("cannot download {packages:?} of Debian {release}"))
        };
        apt(&["update", "--error-on=any"])?;
        apt(&[&["download"], packages].concat())?;
        for entry in fs::read_dir(&work)? {
            let file = entry?.path();
            if file.extension().is_some_and(|it| it == "deb") {
                run(Command::new("dpkg-deb").arg("--extract").arg(file).arg(prefix))?;
            }
        }
        Ok(fs::remove_dir_all(work)?)
    })
}
