//! Writing the embedded libraries to a folder from which the loader can take them.

use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use anyverbs_preload::files::{DIGEST, FLAW, LIBRARIES};
use rustix::fs::{StatVfsMountFlags, statvfs};
use tempfile::NamedTempFile;

use super::private;

const PREFIX: &str = "preload-";

/// Returns the libraries' paths in the order of loading, from the first usable folder.
pub(super) fn install() -> Result<Vec<PathBuf>> {
    ensure!(!LIBRARIES.is_empty(), "{FLAW}");
    let mut faults = String::new();
    for place in places() {
        match install_in(&place) {
            Ok(libraries) => return Ok(libraries),
            Err(error) => faults += &format!("\n  {place:?}: {error:#}"),
        }
    }
    bail!(
        "there is no safe place for the preloaded library; set XDG_CACHE_HOME to a folder that \
         only you can write{faults}"
    )
}

/// Whether `library` was installed by this or another version.
pub(super) fn holds(library: &Path) -> bool {
    let folder = library.parent().and_then(Path::file_name).and_then(|name| name.to_str());
    folder.and_then(|name| name.strip_prefix(PREFIX)).is_some_and(|digest| {
        digest.len() == DIGEST.len() && digest.bytes().all(|byte| byte.is_ascii_hexdigit())
    })
}

/// The loader splits `LD_PRELOAD` at spaces and colons, expands `$LIB`, and knows no quoting.
pub(super) fn check_preloadable(path: &Path) -> Result<()> {
    let mut bytes = path.as_os_str().as_bytes().iter();
    match bytes.find(|byte| b" :$".contains(byte) || byte.is_ascii_control()) {
        Some(&byte) => bail!("LD_PRELOAD cannot hold a path with {:?}", char::from(byte)),
        None => Ok(()),
    }
}

fn places() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let existing = |name| variable(name).filter(|path| path.is_dir());
    let home = existing("HOME").map(|home| home.join(".cache"));
    let own = [variable("XDG_CACHE_HOME"), home, existing("XDG_RUNTIME_DIR")].into_iter().flatten();
    let shared = existing("TMPDIR").into_iter().chain(["/tmp", "/var/tmp"].map(PathBuf::from));
    let name = format!("anyverbs-{}", rustix::process::geteuid().as_raw());
    own.map(|base| base.join("anyverbs")).chain(shared.map(|base| base.join(&name))).collect()
}

fn install_in(place: &Path) -> Result<Vec<PathBuf>> {
    let place = private::resolve(place)?;
    check_preloadable(&place)?;
    let folder = place.join(format!("{PREFIX}{DIGEST}"));
    private::make_folder(&folder)?;
    let is_noexec = statvfs(&folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
    ensure!(!is_noexec, "its file system is mounted noexec");
    let install = |&(name, contents): &(&str, &[u8])| {
        let path = folder.join(name);
        if !(private::is_own_file(&path) && fs::read(&path).is_ok_and(|it| it == contents)) {
            replace(&folder, &path, contents).with_context(|| format!("cannot write {name}"))?;
        }
        Ok(path)
    };
    LIBRARIES.iter().map(install).collect()
}

/// Renames a whole file into place, since other programs may be loading or running the old one.
fn replace(folder: &Path, path: &Path, contents: &[u8]) -> Result<()> {
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(contents)?;
    file.persist(path)?;
    Ok(())
}
