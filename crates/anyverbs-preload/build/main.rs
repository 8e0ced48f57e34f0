//! Builds this crate a second time, as the shared libraries that the first build embeds.
//!
//! A `cdylib` cannot carry symbol versions, and would follow the outer profile. So a nested cargo
//! makes an optimised static library, and the linker is run on that.

mod archive;
mod link;
mod symbols;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Set for the nested cargo, whose run of this script must not start a third.
const NESTED: &str = "ANYVERBS_PRELOAD_NESTED";

fn main() -> ExitCode {
    match embed() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("cannot embed the preloaded library: {error}");
            ExitCode::FAILURE
        }
    }
}

fn embed() -> Result {
    println!("cargo::rerun-if-env-changed={NESTED}");
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is unset")?);
    // Clippy's output never runs, and cargo keeps it apart from a real build's.
    let is_wanted = !cfg!(clippy) && [NESTED, "DOCS_RS"].iter().all(|it| env::var_os(it).is_none());
    let (names, flaw) = match is_wanted.then(|| build(&out)) {
        None => (Vec::new(), None),
        Some(Ok(built)) => built,
        // The rest of the command works without the libraries, so their failure is only a warning.
        Some(Err(error)) => {
            // No such file exists, so the next build tries again.
            println!("cargo::rerun-if-changed={}", out.join("retry").display());
            (Vec::new(), Some(format!("the preloaded library could not be built: {error}")))
        }
    };
    flaw.iter().flat_map(|it| it.lines()).for_each(|line| println!("cargo::warning={line}"));
    fs::write(out.join("flaw.txt"), flaw.unwrap_or_default().trim())?;

    let (mut hasher, mut entries) = (DefaultHasher::new(), String::new());
    for name in names {
        (name, fs::read(out.join(name))?).hash(&mut hasher);
        entries += &format!(r#"("{name}", include_bytes!(concat!(env!("OUT_DIR"), "/{name}"))),"#);
    }
    println!("cargo::rustc-env=LIBRARIES_DIGEST={:016x}", hasher.finish());
    Ok(fs::write(out.join("libraries.rs"), format!("&[{entries}]"))?)
}

/// Returns the libraries' names, and what the user should know about them.
fn build(out: &Path) -> Result<(Vec<&'static str>, Option<String>)> {
    if env::var("CARGO_CFG_TARGET_ENV")? != "gnu" {
        return Err("it needs glibc".into());
    }
    let archive = archive::build(out)?;
    let flaw = |why| format!("the preloaded library was built without the lock file, as {why}");
    Ok((link::all(&archive.path, out)?, archive.why_unlocked.as_ref().map(flaw)))
}

fn run(command: &mut Command) -> Result {
    let program = command.get_program().to_owned();
    let output = command.output().map_err(|error| format!("cannot run {program:?}: {error}"))?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        return Err(format!("{program:?} ended with {}:\n{stderr}", output.status).into());
    }
    Ok(())
}
