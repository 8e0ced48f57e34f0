//! Finding rdma-core's own libibverbs, which is preloaded behind ours to drive the cards.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use anyverbs_sys::Verbs;

use super::cache;

/// The library's path, unless the kernel can have no card. It brings libnl into every process,
/// where that can displace a program's own copy, so it comes only if it is of use or asked for.
pub(super) fn library() -> Result<Option<PathBuf>> {
    let named = env::var_os("ANYVERBS_LIBIBVERBS").filter(|name| !name.is_empty());
    // A system call of our own, since under an outer `run` the C library always finds the folder.
    if rustix::fs::stat("/sys/class/infiniband_verbs").is_ok() {
        find(named.as_deref().unwrap_or(Verbs::SONAME.as_ref())).map(Some)
    } else {
        // No card is lost if this fails.
        Ok(named.and_then(|name| find(&name).ok()))
    }
}

/// `name` is the one that [`Verbs::system`] loads.
fn find(name: &OsStr) -> Result<PathBuf> {
    Verbs::system().context("rdma-core cannot be loaded")?;
    let path = if name.as_bytes().contains(&b'/') { std::path::absolute(name)? } else { loaded()? };
    cache::check_preloadable(&path).with_context(|| format!("cannot preload {path:?}"))?;
    Ok(path)
}

/// Where the loader's own search has found the library.
fn loaded() -> Result<PathBuf> {
    let maps = fs::read("/proc/self/maps").context("cannot read /proc/self/maps")?;
    let files = maps.split(|&byte| byte == b'\n').filter_map(|line| {
        let start = line.iter().position(|&byte| byte == b'/')?;
        Some(Path::new(OsStr::from_bytes(&line[start..])))
    });
    let is_verbs = |name: &OsStr| name.as_bytes().starts_with(b"libibverbs.so");
    let file = files.filter(|it| !cache::holds(it)).find(|it| it.file_name().is_some_and(is_verbs));
    let file = file.context("rdma-core is not loaded")?;
    // The file's own name changes when rdma-core is upgraded, and a shell may outlive that.
    let link = file.with_file_name(Verbs::SONAME);
    Ok(if link.canonicalize().is_ok_and(|it| it == file) { link } else { file.into() })
}
