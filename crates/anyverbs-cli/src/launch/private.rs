//! Folders and files that no other user can change, not even by renaming a folder above them.

use std::fs::{self, DirBuilder, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const WRITABLE_BY_OTHERS: u32 = 0o022;
const STICKY: u32 = 0o1000;

fn me() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// `path` without symbolic links, although its end may not exist yet.
pub(super) fn resolve(path: &Path) -> io::Result<PathBuf> {
    match (path.canonicalize(), path.parent().zip(path.file_name())) {
        (Err(error), Some((parent, name))) if error.kind() == ErrorKind::NotFound => {
            Ok(resolve(parent)?.join(name))
        }
        (result, _) => result,
    }
}

/// Checks a resolved path from the root down, and makes what is missing. The folder and its parent
/// must be the user's alone.
pub(super) fn make_folder(folder: &Path) -> Result<()> {
    // In a user namespace, root's files belong to an unmapped user, as other users' do. That
    // owner is trusted only down to the first folder in which another user can create one.
    let mut system = Some(fs::metadata("/")?.uid());
    let steps: Vec<_> = folder.ancestors().enumerate().collect();
    for (height, step) in steps.into_iter().rev() {
        let status = find_or_make(step).with_context(|| format!("cannot make {step:?}"))?;
        let (owner, mode, is_above) = (status.uid(), status.mode() & 0o7777, height > 1);
        ensure!(status.is_dir(), "{step:?} is not a folder");
        ensure!(
            owner == me() || is_above && (owner == 0 || Some(owner) == system),
            "{step:?} belongs to user {owner}"
        );
        // In a sticky folder such as /tmp, others cannot move what is ours.
        let is_shared = mode & WRITABLE_BY_OTHERS != 0;
        ensure!(
            !is_shared || is_above && mode & STICKY != 0,
            "other users can write to {step:?}, whose mode is {mode:o}"
        );
        system = system.filter(|&system| system == owner && !is_shared);
    }
    Ok(())
}

fn find_or_make(folder: &Path) -> io::Result<Metadata> {
    folder.symlink_metadata().or_else(|_| match DirBuilder::new().mode(0o700).create(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => folder.symlink_metadata(),
    })
}

pub(super) fn is_own_file(path: &Path) -> bool {
    path.symlink_metadata()
        .is_ok_and(|it| it.is_file() && it.uid() == me() && it.mode() & WRITABLE_BY_OTHERS == 0)
}
