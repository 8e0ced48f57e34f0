//! `cargo xtask python`: builds the wheel, and checks it in clean environments outside the checkout.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::workspace::{self, Temporary, output, quiet_output, root, run};

/// The oldest that the wheel is for, and a recent one.
const PYTHONS: [&str; 2] = ["python=3.10", "python=3.14"];
/// The oldest glibc that it is for.
const GLIBC: &str = "2.28";

pub(crate) fn check(profile: &str) -> Result<()> {
    let wheel = build_wheel(profile)?;
    let doubles = workspace::shared_library("anyverbs-doubles")?;
    for spec in PYTHONS {
        let venv = Venv::new(&workspace::conda_package(spec)?, &[])?;
        venv.install([wheel.as_os_str()])?;
        // Nothing else is installed yet.
        run(venv.python().arg(root().join("examples/kv_cache.py")))?;

        let mut with_extra = wheel.clone().into_os_string();
        with_extra.push("[test]");
        venv.install([&*with_extra, "mypy==2.*".as_ref()])?;
        let mut pytest = venv.pytest("");
        run(pytest.env("ANYVERBS_LIBCUDA", &doubles).env("ANYVERBS_LIBAMDHIP64", &doubles))?;
        let sources = ["python/anyverbs", "examples", "tests/python"].map(|it| root().join(it));
        let mut mypy = venv.python();
        run(mypy
            .args(["-m", "mypy", "--config-file"])
            .arg(root().join("pyproject.toml"))
            .args(sources))?;
        run(venv.python().args(["-m", "mypy.stubtest", "anyverbs"]))?;
    }
    println!("{} passes on {}", wheel.display(), PYTHONS.join(" and "));
    Ok(())
}

/// Links against an old glibc from conda-forge, so that the wheel runs on other machines.
pub(crate) fn build_wheel(profile: &str) -> Result<PathBuf> {
    let (arch, platform) = match env::consts::ARCH {
        "x86_64" => ("x86_64", "linux-64"),
        _ => ("aarch64", "linux-aarch64"),
    };
    let (gcc, sysroot) = (format!("gcc_{platform}=14"), format!("sysroot_{platform}={GLIBC}"));
    let prefix = workspace::conda_packages(&gcc, &[&sysroot, "maturin=1"])?;
    let linker = prefix.join(format!("bin/{arch}-conda-linux-gnu-cc"));

    // That compiler would have every library search its own folder first.
    let specs = output(Command::new(&linker).arg("-print-file-name=specs"))?;
    let rpath = format!("%{{!static:-rpath {}/lib}}", prefix.display());
    fs::write(specs.trim(), fs::read_to_string(specs.trim())?.replace(&rpath, ""))?;

    let (target, wheels) = (root().join("target/wheel"), root().join("target/wheels"));
    let _ = fs::remove_dir_all(&wheels);
    let mut maturin = Command::new(prefix.join("bin/maturin"));
    maturin.current_dir(root()).args(["build", "--profile", profile, "--strip", "--quiet"]);
    maturin.arg("--compatibility").arg(format!("manylinux_{}", GLIBC.replace('.', "_")));
    maturin.env(format!("CARGO_TARGET_{}_UNKNOWN_LINUX_GNU_LINKER", arch.to_uppercase()), linker);
    run(maturin.arg("--target-dir").arg(target).arg("--out").arg(&wheels))?;
    Ok(fs::read_dir(wheels)?.next().context("maturin has built no wheel")??.path())
}

/// A virtual environment outside the checkout, removed when dropped.
pub(crate) struct Venv(Temporary);

impl Venv {
    /// For the Python under `prefix`, with these flags of `venv`.
    pub(crate) fn new(prefix: &Path, flags: &[&str]) -> Result<Self> {
        let folder = Temporary::new()?;
        let mut python = Command::new(prefix.join("bin/python"));
        quiet_output(python.args(["-m", "venv"]).args(flags).arg(folder.path()))?;
        Ok(Self(folder))
    }

    pub(crate) fn prefix(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn python(&self) -> Command {
        let mut python = Command::new(self.prefix().join("bin/python"));
        python.current_dir(self.prefix()).env("PYTHONDONTWRITEBYTECODE", "1");
        python
    }

    pub(crate) fn install<'a>(&self, packages: impl IntoIterator<Item = &'a OsStr>) -> Result<()> {
        quiet_output(self.python().args(["-m", "pip", "install"]).args(packages)).map(drop)
    }

    /// For one file of the package's tests, or for all.
    pub(crate) fn pytest(&self, file: &str) -> Command {
        let mut pytest = self.python();
        pytest.args(["-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider"]);
        pytest.arg(root().join("python/tests").join(file));
        pytest
    }
}
