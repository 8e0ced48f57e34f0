//! What stands in for the entries: a real tree of folders, links and blank files, and memfds.
//!
//! A tree is named after its shape, and never changes. So processes with different settings can
//! share the library's folder.

use std::fs::{self, File, OpenOptions};
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::tree::{Node, Tree};
use crate::library::own_folder;

/// The start of a tree's name, which a hash of 16 digits follows.
const PREFIX: &str = "anyverbs-sysfs-";
const READ_ONLY: u32 = 0o444;

/// What programs are to see of a path in a real tree. Gives nothing for any other path.
pub(super) fn shown(path: &[u8]) -> Option<&[u8]> {
    let start = path.windows(PREFIX.len()).rposition(|it| it == PREFIX.as_bytes())?;
    path.get(start + PREFIX.len() + 16..).filter(|rest| rest.starts_with(b"/"))
}

fn inside(root: &Path, entry: &Path) -> PathBuf {
    root.join(entry.strip_prefix("/").unwrap_or(entry))
}

/// Where `entry` is in the real tree, which is made if need be.
pub(super) fn real_path(tree: &Tree, entry: &Path) -> io::Result<PathBuf> {
    let mut shape = DefaultHasher::new();
    tree.entries().for_each(|(path, node)| (path, std::mem::discriminant(node)).hash(&mut shape));
    let folder = own_folder().ok_or(io::ErrorKind::NotFound)?;
    let root = folder.join(format!("{PREFIX}{:016x}", shape.finish()));
    let path = inside(&root, entry);
    if !root.exists() {
        // It appears whole, since other processes may be making it too.
        let draft =
            folder.join(format!("draft-{:x}", RandomState::new().hash_one(std::process::id())));
        let made = make(tree, &draft).and_then(|()| fs::rename(&draft, &root));
        if let Err(error) = made {
            let _ = fs::remove_dir_all(draft);
            return if root.exists() { Ok(path) } else { Err(error) };
        }
    }
    Ok(path)
}

fn make(tree: &Tree, root: &Path) -> io::Result<()> {
    tree.entries().try_for_each(|(entry, node)| {
        let path = inside(root, entry);
        match node {
            Node::Folder => fs::create_dir_all(path),
            Node::Link(target) => symlink(target, path),
            Node::Card => symlink(entry, path),
            Node::Device => symlink("/dev/null", path),
            // sysfs gives each file the size of a page.
            Node::File(_) => OpenOptions::new()
                .write(true)
                .create_new(true)
                .mode(READ_ONLY)
                .open(path)?
                .set_len(4096),
        }
    })
}

/// A file that has `text` as its one line, and cannot be written.
pub(super) fn memfd(text: &str) -> io::Result<File> {
    const SEALS: libc::c_int = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_WRITE;
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: the name is a C string.
    let mut file = match unsafe { libc::memfd_create(c"anyverbs-sysfs".as_ptr(), flags) } {
        ..0 => return Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, and so has no other owner.
        fd => unsafe { File::from_raw_fd(fd) },
    };
    writeln!(file, "{text}")?;
    // SAFETY: the command takes a number.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, SEALS) };
    let _ = file.set_permissions(fs::Permissions::from_mode(READ_ONLY));
    Ok(file)
}
