//! The entries in `/sys` and `/dev` that programs expect a device to have.
//!
//! Each is served by handing the C library another path: a folder beside this library, `/dev/null`,
//! or a memfd that holds the file's text.

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::fs::File;
use std::io::{Read, Write};
use std::net::Ipv6Addr;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyverbs_sys::*;

use super::next::file_of;
use super::{devices, keeping_errno, netdev, soft};
use crate::files::FOLDERS;

const CLASS: &str = "/sys/class/infiniband";
const PREFIX: &CStr = c"/sys/class/infiniband/soft0";
const NODE: &CStr = c"/dev/infiniband/soft0";

/// Calls `function` with `path`, or with what stands in for it. Any other path costs two short
/// comparisons, and is as safe in a signal handler or an allocator as it was.
#[inline(always)]
pub(super) unsafe fn redirect<T>(
    path: *const c_char,
    function: impl FnOnce(*const c_char) -> T + Copy,
) -> T {
    // SAFETY: the path is null or a C string.
    unsafe {
        if path.is_null() {
            function(path)
        } else if libc::strncmp(path, PREFIX.as_ptr(), PREFIX.count_bytes()) == 0 {
            in_sysfs(CStr::from_ptr(path), function)
        } else if libc::strcmp(path, NODE.as_ptr()) == 0 {
            function(c"/dev/null".as_ptr())
        } else {
            function(path)
        }
    }
}

#[cold]
#[inline(never)]
fn in_sysfs<T>(path: &CStr, function: impl FnOnce(*const c_char) -> T) -> T {
    // The C library must not cancel the thread while Rust values are waiting to be dropped.
    unsafe extern "C" {
        fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
    }
    const DISABLE: c_int = 1;
    let mut state = 0;
    // SAFETY: `state` is writable.
    unsafe { pthread_setcancelstate(DISABLE, &mut state) };
    let found = keeping_errno(|| std::panic::catch_unwind(|| stand_in(path)).ok().flatten());
    let result = function(found.as_ref().map_or(path, |(path, _)| path).as_ptr());
    keeping_errno(|| drop(found));
    // SAFETY: `state` is writable, and holds the value that the first call returned.
    unsafe { pthread_setcancelstate(state, &mut state) };
    result
}

/// The path to use instead, and the file that must stay open meanwhile.
fn stand_in(path: &CStr) -> Option<(CString, Option<File>)> {
    let entry = Path::new(path.to_str().ok()?).strip_prefix(CLASS).ok()?;
    let parts: Vec<_> = entry.iter().filter_map(OsStr::to_str).collect();
    let folder = match parts[..] {
        // The folders are empty, so the first port's do for any.
        ["soft0", "ports", port, ref rest @ ..] if port != "1" => {
            gid(port, "0")?;
            folder(&["soft0", "ports", "1"].iter().chain(rest).collect::<PathBuf>())
        }
        _ => folder(entry),
    };
    if let Some(folder) = folder {
        return Some((CString::new(folder.into_os_string().into_vec()).ok()?, None));
    }
    let text = match parts[..] {
        ["soft0", "ports", port, "gids", index] => {
            let address = Ipv6Addr::from(gid(port, index)?.gid);
            address.segments().map(|segment| format!("{segment:04x}")).join(":")
        }
        ["soft0", "ports", port, "gid_attrs", "types", index] => {
            let entry = gid(port, index).filter(|entry| entry.port_num != 0)?;
            let is_roce = entry.gid_type == IBV_GID_TYPE_ROCE_V2.0;
            if is_roce { "RoCE v2" } else { "IB/RoCE v1" }.into()
        }
        ["soft0", "ports", port, "gid_attrs", "ndevs", index] => {
            interface(gid(port, index)?.ndev_ifindex)?
        }
        _ => return None,
    };
    // SAFETY: the name is a C string, and a new descriptor has no other owner.
    let mut file = unsafe {
        let fd = libc::memfd_create(c"anyverbs-sysfs".as_ptr(), libc::MFD_CLOEXEC);
        (fd >= 0).then(|| File::from_raw_fd(fd))?
    };
    writeln!(file, "{text}").ok()?;
    Some((CString::new(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?, Some(file)))
}

/// The folder that stands in for `entry`, if that is one. The command has made those for `lo`, and
/// another interface gets a tree of its own when it is first needed.
fn folder(entry: &Path) -> Option<PathBuf> {
    let mut root = file_of(PREFIX.as_ptr().cast())?.parent()?.to_owned();
    let mut folders = FOLDERS.map(PathBuf::from);
    let chosen = netdev().filter(|name| Path::new(name).file_name() == Some(name.as_ref()));
    if let Some(name) = &chosen {
        root.push(format!("netdev-{name}"));
        folders[0].set_file_name(name);
    }
    folders.iter().find(|folder| folder.starts_with(entry))?;
    if chosen.is_some() {
        folders.iter().try_for_each(|folder| std::fs::create_dir_all(root.join(folder))).ok()?;
    }
    Some(root.join(entry))
}

/// Asks the device, so that the files and the verbs always agree. An empty entry is all zeros.
fn gid(port: &str, index: &str) -> Option<ibv_gid_entry> {
    let (port, index): (u8, u32) = (port.parse().ok()?, index.parse().ok()?);
    let (mut entry, size) = (ibv_gid_entry::default(), size_of::<ibv_gid_entry>());
    let (mut device, mut attr) = (ibv_device_attr::default(), ibv_port_attr::default());
    // SAFETY: each output is writable and has the size given, and the context is closed once.
    unsafe {
        let context = (soft().ibv_open_device)(devices::soft0());
        if context.is_null() {
            return None;
        }
        // The bounds are checked first, since a query beyond them is reported on stderr.
        let exists = (soft().ibv_query_device)(context, &mut device) == 0
            && (1..=device.phys_port_cnt).contains(&port)
            && (soft().ibv_query_port)(context, port, (&raw mut attr).cast()) == 0
            && index < attr.gid_tbl_len.cast_unsigned();
        if exists {
            (soft()._ibv_query_gid_ex)(context, port.into(), index, &mut entry, 0, size);
        }
        (soft().ibv_close_device)(context);
        exists.then_some(entry)
    }
}

fn interface(index: u32) -> Option<String> {
    let mut name = [0; libc::IF_NAMESIZE];
    // SAFETY: the buffer has the length that the function asks for, and then holds a C string.
    unsafe {
        let name = libc::if_indextoname(index, name.as_mut_ptr());
        (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
    }
}

/// `ibv_read_sysfs_file`: the text without its newline, and its length, or -1 if it does not fit.
pub(super) unsafe fn read_file(
    folder: *const c_char,
    file: *const c_char,
    buffer: *mut c_char,
    size: usize,
) -> c_int {
    if folder.is_null() || file.is_null() || buffer.is_null() {
        set_errno(libc::EINVAL);
        return -1;
    }
    // SAFETY: the names are C strings.
    let [folder, file] = [folder, file].map(|name| unsafe { CStr::from_ptr(name) }.to_bytes());
    let mut text = Vec::new();
    // This `open` is the library's own, so it finds `soft0`'s files too.
    let opened = File::open(OsStr::from_bytes(&[folder, file].join(&b'/')));
    if opened.and_then(|file| file.take(size as u64).read_to_end(&mut text)).is_err() {
        return -1;
    }
    let text = text.strip_suffix(b"\n").unwrap_or(&text);
    if text.len() >= size {
        set_errno(libc::EOVERFLOW);
        return -1;
    }
    // SAFETY: the buffer has `size` bytes, which is more than the text.
    unsafe {
        buffer.copy_from_nonoverlapping(text.as_ptr().cast(), text.len());
        buffer.add(text.len()).write(0);
    }
    text.len() as c_int
}
