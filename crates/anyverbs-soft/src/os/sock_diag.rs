//! Listing a network namespace's abstract Unix sockets and their owners through `sock_diag`, as
//! `ss` does.

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SHOW_NAME: u32 = 0x01;
const SHOW_UID: u32 = 0x40;
const ATTRIBUTE_NAME: u16 = 0;
const ATTRIBUTE_UID: u16 = 7;
const ESTABLISHED: u8 = 1;
/// The most that the kernel puts in one reply.
const REPLY: usize = 32 << 10;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    header: Header,
    family: [u8; 4],
    states: u32,
    inode: u32,
    show: u32,
    cookie: [u32; 2],
}

/// A socket that holds an abstract name.
pub(crate) struct Holder<'a> {
    pub(crate) kind: SocketType,
    pub(crate) name: &'a str,
    pub(crate) uid: u32,
}

/// Visits each holder. One that comes or goes meanwhile can make the kernel pass over another.
///
/// Linux before 5.3 names no owners, and so none is visited.
pub(crate) fn for_each_holder(mut visit: impl FnMut(Holder)) -> Result<(), Errno> {
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
    let socket = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?;
    let header = Header {
        len: size_of::<Request>() as u32,
        kind: SOCK_DIAG_BY_FAMILY,
        flags: (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16,
        ..Header::new_zeroed()
    };
    let (family, show) = ([libc::AF_UNIX as u8, 0, 0, 0], SHOW_NAME | SHOW_UID);
    let request = Request { header, family, states: !0, show, ..Request::new_zeroed() };
    net::send(&socket, request.as_bytes(), SendFlags::empty())?;
    let mut reply = vec![0; REPLY];
    loop {
        let (len, _) = net::recv(&socket, &mut reply[..], RecvFlags::DONTWAIT)?;
        let mut rest = &reply[..len];
        while let Ok((header, _)) = Header::read_from_prefix(rest) {
            let body = cut(&mut rest, size_of::<Header>(), header.len as usize);
            match header.kind {
                SOCK_DIAG_BY_FAMILY => holder(body.ok_or(Errno::PROTO)?).map_or((), &mut visit),
                // The end and an error both carry an errno.
                _ if body.is_some_and(|body| body.starts_with(&[0; 4])) => return Ok(()),
                _ => return Err(Errno::OPNOTSUPP),
            }
        }
    }
}

/// Takes a record of `len` bytes off the front, and returns what follows its `head`.
fn cut<'a>(bytes: &mut &'a [u8], head: usize, len: usize) -> Option<&'a [u8]> {
    let body = bytes.get(head..len)?;
    *bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
    Some(body)
}

fn holder(message: &[u8]) -> Option<Holder<'_>> {
    let (&[_, kind, state, ..], mut rest) = message.split_first_chunk::<16>()?;
    let (kind, mut name, mut uid) = (SocketType::from_raw(kind.into()), None, None);
    while let Ok(([len, attribute], _)) = <[u16; 2]>::read_from_prefix(rest) {
        let value = cut(&mut rest, 4, len.into())?;
        match attribute {
            ATTRIBUTE_NAME => name = str::from_utf8(value.strip_prefix(&[0])?).ok(),
            ATTRIBUTE_UID => uid = u32::read_from_bytes(value).ok(),
            _ => {}
        }
    }
    // An accepted connection shows its listener's name, but does not hold it.
    (kind == SocketType::DGRAM || state != ESTABLISHED).then_some(())?;
    Some(Holder { kind, name: name?, uid: uid? })
}
