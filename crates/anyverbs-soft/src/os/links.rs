//! The state of the host's network interfaces, and notifications of its changes.

use std::ffi::CStr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::{io, ptr};

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};

/// An rtnetlink socket that is readable when a link or an address has changed.
pub(crate) fn subscribe() -> Result<OwnedFd, Errno> {
    let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
    net::bind(&socket, &SocketAddrNetlink::new(0, groups.cast_unsigned()))?;
    Ok(socket)
}

/// Drops the notifications that have come. The caller reads the whole state again, so it does not
/// matter what they say, or that some were lost (`ENOBUFS`).
pub(crate) fn discard_notifications(socket: BorrowedFd) {
    while matches!(net::recv(socket, &mut [0], RecvFlags::DONTWAIT), Ok(_) | Err(Errno::NOBUFS)) {}
}

/// The names of the interfaces that are up and have a carrier.
pub(crate) fn with_carrier() -> io::Result<Vec<String>> {
    // `IFF_RUNNING` follows the carrier up to a second late, and only netlink gives `IFF_LOWER_UP`.
    let carrier = (libc::IFF_RUNNING | libc::IFF_LOWER_UP).cast_unsigned();
    let (mut list, mut names) = (ptr::null_mut(), Vec::new());
    // SAFETY: `list` is writable. Its entries and their names are valid until it is freed.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return Err(io::Error::last_os_error());
        }
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            if entry.ifa_flags & carrier != 0 && !entry.ifa_name.is_null() {
                names.push(CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned());
            }
        }
        libc::freeifaddrs(list);
    }
    Ok(names)
}
