//! What rustix lacks for UDP: segmentation offload, the IP header's fields, and batches.

use std::ffi::{c_int, c_void};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{array, mem, ptr};

use rustix::io::Errno;
use rustix::net::{self, SendFlags, SocketAddrAny};

use super::process::last_errno;

/// The most that one datagram holds, even after the kernel has joined several.
pub(crate) const LONGEST: usize = 1 << 16;
/// How many datagrams one call receives.
pub(crate) const BATCH: usize = 4;

/// The bits of the traffic class by which a sender promises to slow down for congestion marks.
pub(crate) const ECN_BITS: u8 = 3;

/// Room for three messages of an `int` each.
type Control = [u64; 9];

/// The fields of the IP header that a program chooses.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct IpFields {
    pub(crate) traffic_class: u8,
    /// Zero leaves it to the host.
    pub(crate) hop_limit: u8,
}

fn set(socket: BorrowedFd, level: c_int, name: c_int, value: c_int) -> Result<(), Errno> {
    let (value, len) = ((&raw const value).cast(), size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the kernel reads one `int`.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, len) };
    if result == 0 { Ok(()) } else { Err(last_errno()) }
}

/// Sets up a socket for RoCEv2.
pub(crate) fn configure(socket: BorrowedFd, is_ipv6: bool) -> Result<(), Errno> {
    const UDP_NO_CHECK6_RX: c_int = 102;
    // Older kernels deliver each packet by itself.
    let _ = set(socket, libc::SOL_UDP, libc::UDP_GRO, 1);
    let options: &[_] = match is_ipv6 {
        // Forbidding fragments also makes the IPv4 identification predictable.
        false => &[(libc::SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)],
        // Cards and the kernel send no UDP checksum.
        true => &[(libc::SOL_IPV6, libc::IPV6_DONTFRAG, 1), (libc::SOL_UDP, UDP_NO_CHECK6_RX, 1)],
    };
    options.iter().try_for_each(|&(level, name, value)| set(socket, level, name, value))
}

/// Whether the kernel knows of segmentation. One before Linux 4.18 ignores the request for it, and
/// sends a batch as one datagram.
pub(crate) fn can_segment(socket: BorrowedFd) -> bool {
    let (mut size, mut len): (c_int, _) = (0, size_of::<c_int>() as libc::socklen_t);
    let (fd, size) = (socket.as_raw_fd(), (&raw mut size).cast());
    // SAFETY: the kernel writes one `int` and its length.
    unsafe { libc::getsockopt(fd, libc::SOL_UDP, libc::UDP_SEGMENT, size, &raw mut len) == 0 }
}

/// Has the kernel give each datagram's [`IpFields`], which takes it time.
pub(crate) fn report_ip_fields(socket: BorrowedFd, is_ipv6: bool) -> Result<(), Errno> {
    let (level, names) = match is_ipv6 {
        false => (libc::SOL_IP, [libc::IP_RECVTOS, libc::IP_RECVTTL]),
        true => (libc::SOL_IPV6, [libc::IPV6_RECVTCLASS, libc::IPV6_RECVHOPLIMIT]),
    };
    names.into_iter().try_for_each(|name| set(socket, level, name, 1))
}

/// Sends `bytes` as datagrams of `segment` bytes each, or as one if that is all of them.
pub(crate) fn send(
    socket: BorrowedFd,
    to: SocketAddr,
    ip_fields: IpFields,
    bytes: &[u8],
    segment: usize,
) -> Result<(), Errno> {
    if ip_fields == IpFields::default() && segment == bytes.len() {
        // The kernel copies less for this call.
        return net::sendto(socket, bytes, SendFlags::empty(), &to).map(drop);
    }
    let (level, class, hops) = match to {
        SocketAddr::V4(_) => (libc::SOL_IP, libc::IP_TOS, libc::IP_TTL),
        SocketAddr::V6(_) => (libc::SOL_IPV6, libc::IPV6_TCLASS, libc::IPV6_HOPLIMIT),
    };
    let int = |value: u8| c_int::from(value).to_ne_bytes();
    let (traffic_class, hop_limit, size) =
        (int(ip_fields.traffic_class), int(ip_fields.hop_limit), (segment as u16).to_ne_bytes());
    let options: [(bool, _, _, &[u8]); 3] = [
        (ip_fields.traffic_class != 0, level, class, &traffic_class),
        (ip_fields.hop_limit != 0, level, hops, &hop_limit),
        (segment < bytes.len(), libc::SOL_UDP, libc::UDP_SEGMENT, &size),
    ];
    let (address, mut control) = (SocketAddrAny::from(to), Control::default());
    let mut data = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    // SAFETY: zeroes are a valid header. `control` has room for all the options, and the kernel
    // only reads what the header points to.
    let sent = unsafe {
        let mut message: libc::msghdr = mem::zeroed();
        (message.msg_name, message.msg_namelen) =
            (address.as_ptr().cast_mut().cast(), address.addr_len());
        (message.msg_iov, message.msg_iovlen, message.msg_control) =
            (&raw mut data, 1, control.as_mut_ptr().cast());
        for (_, level, kind, value) in options.into_iter().filter(|(is_wanted, ..)| *is_wanted) {
            let option =
                message.msg_control.byte_add(message.msg_controllen as _).cast::<libc::cmsghdr>();
            ((*option).cmsg_level, (*option).cmsg_type) = (level, kind);
            (*option).cmsg_len = libc::CMSG_LEN(value.len() as u32) as _;
            libc::CMSG_DATA(option).copy_from(value.as_ptr(), value.len());
            message.msg_controllen += libc::CMSG_SPACE(value.len() as u32) as usize;
        }
        // The C library's own function is a point where a thread can be cancelled.
        libc::syscall(libc::SYS_sendmsg, socket.as_raw_fd(), &raw const message, 0)
    };
    if sent < 0 { Err(last_errno()) } else { Ok(()) }
}

/// What the kernel says of a datagram.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) from: SocketAddr,
    pub(crate) ip_fields: IpFields,
    pub(crate) len: usize,
    /// The length of each packet but the last, if the kernel has joined several.
    pub(crate) segment: usize,
}

/// Fills each [`LONGEST`] bytes of `room` with a datagram, as far as there are any, up to `N`.
#[inline(always)]
pub(crate) fn receive<const N: usize>(
    socket: BorrowedFd,
    room: &mut [u8],
    mut each: impl FnMut(Arrival, &mut [u8]),
) -> usize {
    let start = room[..N * LONGEST].as_mut_ptr();
    let mut data: [_; N] = array::from_fn(|index| libc::iovec {
        iov_base: start.wrapping_add(index * LONGEST).cast(),
        iov_len: LONGEST,
    });
    let mut controls = [Control::default(); N];
    // SAFETY: zeroes are valid addresses and headers.
    let (mut names, mut messages): ([libc::sockaddr_in6; N], [libc::mmsghdr; N]) =
        unsafe { mem::zeroed() };
    for (((message, data), control), name) in
        messages.iter_mut().zip(&mut data).zip(&mut controls).zip(&mut names)
    {
        let header = &mut message.msg_hdr;
        (header.msg_namelen, header.msg_name) =
            (size_of_val(name) as _, ptr::from_mut(name).cast());
        (header.msg_iov, header.msg_iovlen) = (data, 1);
        (header.msg_controllen, header.msg_control) =
            (size_of_val(control) as _, control.as_mut_ptr().cast());
    }
    // SAFETY: each header points to room of the lengths that it gives.
    let count = unsafe {
        let (fd, first) = (socket.as_raw_fd(), messages.as_mut_ptr());
        if N == 1 {
            // This takes a tenth less time than the call for several.
            let len = libc::syscall(libc::SYS_recvmsg, fd, &raw mut (*first).msg_hdr, 0);
            (*first).msg_len = len as _;
            (len >= 0).into()
        } else {
            libc::syscall(libc::SYS_recvmmsg, fd, first, N, 0, ptr::null::<c_void>())
        }
    };
    let count = usize::try_from(count).unwrap_or(0);
    for (message, bytes) in messages.iter().zip(room.chunks_mut(LONGEST)).take(count) {
        // SAFETY: the kernel has filled this header in.
        let arrival = unsafe { describe(message) };
        each(arrival, &mut bytes[..arrival.len]);
    }
    count
}

unsafe fn describe(message: &libc::mmsghdr) -> Arrival {
    let (header, len) = (&message.msg_hdr, (message.msg_len as usize).min(LONGEST));
    // SAFETY: the name is a socket address of its family, and the options are as their types say.
    unsafe {
        let name = &*header.msg_name.cast::<libc::sockaddr_in6>();
        let ip = match c_int::from(name.sin6_family) {
            libc::AF_INET6 => Ipv6Addr::from(name.sin6_addr.s6_addr).into(),
            _ => Ipv4Addr::from(
                (*header.msg_name.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes(),
            )
            .into(),
        };
        let from = SocketAddr::new(ip, u16::from_be(name.sin6_port));
        let mut arrival = Arrival { from, ip_fields: IpFields::default(), len, segment: len };
        let mut option = libc::CMSG_FIRSTHDR(header);
        while !option.is_null() {
            let data = libc::CMSG_DATA(option);
            let int = || data.cast::<c_int>().read_unaligned();
            match ((*option).cmsg_level, (*option).cmsg_type) {
                (libc::SOL_UDP, libc::UDP_GRO) => arrival.segment = int() as usize,
                (libc::SOL_IP, libc::IP_TOS) => arrival.ip_fields.traffic_class = data.read(),
                (libc::SOL_IPV6, libc::IPV6_TCLASS) => {
                    arrival.ip_fields.traffic_class = int() as u8
                }
                (libc::SOL_IP, libc::IP_TTL) | (libc::SOL_IPV6, libc::IPV6_HOPLIMIT) => {
                    arrival.ip_fields.hop_limit = int() as u8
                }
                _ => {}
            }
            option = libc::CMSG_NXTHDR(header, option);
        }
        arrival
    }
}

/// The MTU of the interface of that name. Any socket will do to ask.
pub(crate) fn link_mtu(socket: BorrowedFd, name: &str) -> Option<u32> {
    // SAFETY: zeroes are a valid request, the name keeps its final zero, and the kernel sets the
    // MTU.
    unsafe {
        let mut request: libc::ifreq = mem::zeroed();
        request.ifr_name[..libc::IFNAMSIZ - 1]
            .iter_mut()
            .zip(name.bytes())
            .for_each(|(to, byte)| *to = byte as _);
        let is_known =
            libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request) == 0;
        is_known.then(|| request.ifr_ifru.ifru_mtu.cast_unsigned())
    }
}
