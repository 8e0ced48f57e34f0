//! The nested cargo, which compiles this crate and `soft0` into one optimised static library.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use crate::{NESTED, Result, run};

/// Our crates that go into the library. They may be unpublished, so they are looked for beside
/// this one, where a checkout, a registry's cache and a vendor folder all keep them.
const SIBLINGS: [&str; 3] = ["anyverbs-proto", "anyverbs-soft", "anyverbs-sys"];

/// The static library, which no other build replaces while this is held.
pub(crate) struct Archive {
    pub(crate) path: PathBuf,
    /// Why its dependencies may not have the versions that were tested.
    pub(crate) why_unlocked: Option<String>,
    _lock: File,
}

pub(crate) fn build(out: &Path) -> Result<Archive> {
    let source = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?);
    let folder = work_folder(out);
    fs::create_dir_all(&folder)?;
    let lock = File::create(folder.join("lock"))?;
    // A file system without locks still serves one build at a time.
    let _ = lock.lock();

    let siblings: Vec<_> =
        SIBLINGS.into_iter().filter_map(|name| Some((name, beside(&source, name)?))).collect();
    write_if_changed(&folder.join("Cargo.toml"), &manifest(&source, &siblings))?;
    write_if_changed(&folder.join("lib.rs"), "extern crate anyverbs_preload;\n")?;

    let target = env::var("TARGET")?;
    let cargo = |action: &str, flags: &[&str]| {
        let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
        cargo.args([action, "--target", &target]).args(flags);
        cargo.arg("--manifest-path").arg(folder.join("Cargo.toml"));
        // From here cargo finds the configuration that the outer build has, such as vendoring.
        cargo.current_dir(&source).env(NESTED, "1").env_remove("RUSTC_WORKSPACE_WRAPPER");
        // The outer cargo holds the lock on its own folders.
        run(cargo.env("CARGO_TARGET_DIR", &folder).env("CARGO_BUILD_BUILD_DIR", &folder))
    };

    // The outer cargo has downloaded all that is needed, but `cargo install` ignores lock files.
    // So try the locked versions at hand and then from the network, and only then any others.
    let locked = source.ancestors().take(3).map(|it| it.join("Cargo.lock")).find(|it| it.exists());
    let fetch = |locked: Option<&PathBuf>, flags: &[&str]| {
        let versions = locked.map(fs::read).transpose()?.unwrap_or_default();
        fs::write(folder.join("Cargo.lock"), versions)?;
        cargo("fetch", flags)
    };
    let why_unlocked = match &locked {
        None => Some("there is no Cargo.lock beside its source".to_owned()),
        Some(file) => fetch(Some(file), &["--offline"])
            .or_else(|_| fetch(Some(file), &[]))
            .err()
            .map(|_| format!("the versions in {} could not be downloaded", file.display())),
    };
    if why_unlocked.is_some() {
        fetch(None, &["--offline"]).or_else(|_| fetch(None, &[]))?;
    }
    cargo("build", &["--offline", "--profile", "embedded"])?;

    let path = folder.join(&target).join("embedded/libarchive.a");
    let manifests = siblings.iter().map(|(_, it)| it).chain([&source]);
    let manifests = manifests.map(|it| it.join("Cargo.toml")).chain(locked);
    for input in sources(&path)?.into_iter().filter(|it| !it.starts_with(&folder)).chain(manifests)
    {
        println!("cargo::rerun-if-changed={}", input.display());
    }
    Ok(Archive { path, why_unlocked, _lock: lock })
}

/// One folder for all profiles and feature sets, so that they share the slow build.
fn work_folder(out: &Path) -> PathBuf {
    // `out` is TARGET/PROFILE/build/PACKAGE/out.
    let build = out.ancestors().nth(2).filter(|it| it.ends_with("build"));
    build.and_then(|it| it.ancestors().nth(2)).unwrap_or(out).join("anyverbs-preload")
}

fn beside(source: &Path, name: &str) -> Option<PathBuf> {
    let names = [format!("{name}-{}", env!("CARGO_PKG_VERSION")), name.to_owned()];
    let mut folders = names.into_iter().map(|name| source.with_file_name(name));
    folders.find(|folder| folder.join("Cargo.toml").exists())
}

fn manifest(source: &Path, siblings: &[(&str, PathBuf)]) -> String {
    let at = |path: &Path| {
        let path = path.to_string_lossy();
        let escape = |c: char| match c {
            '"' | '\\' | ..' ' | '\x7f' => format!("\\u{:04x}", u32::from(c)),
            _ => c.to_string(),
        };
        format!("{{ path = \"{}\" }}", path.chars().map(escape).collect::<String>())
    };
    let patches: String =
        siblings.iter().map(|(name, path)| format!("{name} = {}\n", at(path))).collect();
    format!(
        r#"[workspace]

[package]
name = "archive"
edition = "2024"
rust-version = "{}"

[lib]
path = "lib.rs"
crate-type = ["staticlib"]

[profile.embedded]
inherits = "release"
opt-level = 3
codegen-units = 1
lto = "fat"
panic = "unwind"

[dependencies]
anyverbs-preload = {}

[patch.crates-io]
{patches}"#,
        env!("CARGO_PKG_RUST_VERSION"),
        at(source),
    )
}

/// Cargo rebuilds a file that is merely newer.
fn write_if_changed(path: &Path, text: &str) -> io::Result<()> {
    if fs::read(path).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    fs::write(path, text)
}

/// The files that went into `archive`, from the make rule that cargo leaves beside it.
fn sources(archive: &Path) -> Result<Vec<PathBuf>> {
    let rule = fs::read_to_string(archive.with_extension("d"))?.replace("\\ ", "\0");
    Ok(rule.split_whitespace().skip(1).map(|word| word.replace('\0', " ").into()).collect())
}
