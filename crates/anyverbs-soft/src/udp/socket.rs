//! One UDP socket: of an address of this host, or of a multicast group.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, Once, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use anyverbs_proto::packet::{Envelope, Header, Service};
use anyverbs_proto::transport::Congestion;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketType, sockopt};

use super::steering::{self, Steering};
use super::{MAD_QKEY, MAD_QP_NUM, Path, Sockets, Trace, TxBatch};
use crate::error::{Error, Result};
use crate::host::handshake::{SOCKET_FLAGS, range_of};
use crate::host::{Host, Listening};
use crate::os::udp::{self, ECN_BITS, IpFields};
use crate::os::{CloseOnFork, fd, unpoisoned};

/// How long a sender waits for a link that is slower than it is, before it loses the batch.
const SEND_TIMEOUT: Duration = Duration::from_millis(20);
/// How often a port that cannot be shared is tried again, a millisecond apart.
const REBINDS: u32 = 100;

pub(crate) struct UdpSocket {
    /// Our range of queue pair numbers.
    range: u32,
    /// The service thread's watches, on the socket and on its steering. They end before it closes.
    listening: OnceLock<(Listening, Option<Listening>)>,
    socket: Socket,
    pub(crate) local: SocketAddr,
    interface: u32,
    /// That of its unicast packets, unless another is asked for.
    hop_limit: Option<u8>,
    /// How many bytes of payload it holds. A peer's socket is taken to be alike.
    pub(crate) budget: u32,
    /// By the peer's GID, its range of queue pair numbers, and the MTU.
    controllers: Mutex<HashMap<(Ipv6Addr, u32, u32), Weak<Congestion>>>,
    /// Whether the kernel cuts a batch into packets for us.
    pub(crate) segments: AtomicBool,
    reports_ip_fields: Once,
}

enum Socket {
    Host(Box<Steering>),
    /// Where the kernel does not steer, a second process would get our packets, so none may bind.
    Exclusive(CloseOnFork),
    /// Every member's socket gets each packet, so there is nothing to steer.
    Group(OwnedFd),
}

pub(crate) fn socket_address(gid: Ipv6Addr, port: u16, interface: u32) -> SocketAddr {
    match gid.to_canonical() {
        IpAddr::V4(ip) => (ip, port).into(),
        // The kernel uses the interface only where the address needs one.
        IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, interface).into(),
    }
}

fn family(local: SocketAddr) -> AddressFamily {
    if local.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET }
}

/// Another thread may still be closing this process's last socket on the port, so this waits a little.
fn bind_exclusively(socket: CloseOnFork, local: SocketAddr) -> Result<CloseOnFork, Errno> {
    for _ in 0..REBINDS {
        match net::bind(&*socket, &local) {
            Err(Errno::ADDRINUSE) => thread::sleep(Duration::from_millis(1)),
            bound => return bound.map(|()| socket),
        }
    }
    Err(Errno::ADDRINUSE)
}

impl UdpSocket {
    /// The process's socket for `gid`, opened if need be with buffers of `buffer` bytes.
    pub(crate) fn shared(
        (host, sockets): (&Host, &Arc<Sockets>),
        gid: Ipv6Addr,
        interface: u32,
        udp_port: u16,
        buffer: usize,
    ) -> Result<Arc<Self>> {
        let local = socket_address(gid, udp_port, interface);
        let mut open = unpoisoned(sockets.open.lock());
        open.retain(|socket| socket.strong_count() > 0);
        if let Some(socket) =
            open.iter().filter_map(Weak::upgrade).find(|socket| socket.local == local)
        {
            return Ok(socket);
        }
        let is_steered =
            steering::is_supported(family(local)).map_err(|errno| refusal(local, errno, true))?;
        let socket = Self::bind(local, interface, host.range, is_steered, buffer);
        let socket = Arc::new(socket.map_err(|errno| refusal(local, errno, is_steered))?);
        let (owner, weak) = (Arc::downgrade(sockets), Arc::downgrade(&socket));
        let packets = host.service.listen(socket.fd(), {
            let weak = Weak::clone(&weak);
            move || {
                if let Some((sockets, socket)) = owner.upgrade().zip(weak.upgrade()) {
                    sockets.on_readable.get().inspect(|read| read(&socket));
                }
            }
        })?;
        let handle_events = move || {
            weak.upgrade()
                .as_deref()
                .and_then(Self::steering)
                .inspect(|steering| steering.handle_events());
        };
        let events = socket
            .steering()
            .map(|steering| host.service.listen(steering.events(), handle_events))
            .transpose()?;
        socket.listening.get_or_init(|| (packets, events));
        open.push(Arc::downgrade(&socket));
        Ok(socket)
    }

    fn bind(
        local: SocketAddr,
        interface: u32,
        range: u32,
        is_steered: bool,
        buffer: usize,
    ) -> Result<Self, Errno> {
        let socket = net::socket_with(family(local), SocketType::DGRAM, SOCKET_FLAGS, None)?;
        udp::configure(socket.as_fd(), local.is_ipv6())?;
        sockopt::set_socket_recv_buffer_size(&socket, buffer)?;
        sockopt::set_socket_send_buffer_size(&socket, buffer)?;
        // The kernel counts 2,304 bytes for a packet of 1 KiB, and goes on counting packets that have
        // been read until they are a quarter of the buffer. That leaves a third, less room for ACKs.
        let budget = (sockopt::socket_recv_buffer_size(&socket)? / 16 * 5) as u32;
        let segments = udp::can_segment(socket.as_fd()).into();
        let any = Ipv4Addr::UNSPECIFIED;
        match local.ip() {
            IpAddr::V4(group) if group.is_multicast() => {
                sockopt::set_ip_add_membership_with_ifindex(&socket, &group, &any, interface)?
            }
            IpAddr::V6(group) if group.is_multicast() => {
                sockopt::set_ipv6_add_membership(&socket, &group, interface)?
            }
            IpAddr::V4(own) => {
                sockopt::set_ip_multicast_if_with_ifindex(&socket, &any, &own, interface)?
            }
            IpAddr::V6(_) => sockopt::set_ipv6_multicast_if(&socket, interface)?,
        }
        let hop_limit = match local.is_ipv6() {
            true => sockopt::ipv6_unicast_hops(&socket).ok(),
            false => sockopt::ip_ttl(&socket).ok().and_then(|ttl| ttl.try_into().ok()),
        };
        let socket = if local.ip().is_multicast() {
            sockopt::set_socket_reuseaddr(&socket, true)?;
            net::bind(&socket, &local)?;
            Socket::Group(socket)
        } else if is_steered {
            Socket::Host(Steering::bind(socket, local, range)?.into())
        } else {
            Socket::Exclusive(bind_exclusively(CloseOnFork::new(socket), local)?)
        };
        Ok(Self {
            range,
            listening: OnceLock::new(),
            socket,
            local,
            interface,
            hop_limit,
            budget,
            controllers: Mutex::default(),
            segments,
            reports_ip_fields: Once::new(),
        })
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        match &self.socket {
            Socket::Host(steering) => steering.socket(),
            Socket::Exclusive(socket) => socket.as_fd(),
            Socket::Group(socket) => socket.as_fd(),
        }
    }

    pub(super) fn steering(&self) -> Option<&Steering> {
        match &self.socket {
            Socket::Host(steering) => Some(steering),
            Socket::Exclusive(_) | Socket::Group(_) => None,
        }
    }

    /// Whether it is a multicast group's.
    pub(crate) fn is_group(&self) -> bool {
        matches!(self.socket, Socket::Group(_))
    }

    /// Keeps packets from waking the service thread, or lets them again.
    pub(crate) fn set_muted(&self, is_muted: bool) {
        match self.listening.get() {
            Some((packets, _)) if is_muted => packets.mute(),
            // It fails for one that is not muted.
            Some((packets, _)) => _ = packets.unmute(),
            None => {}
        }
    }

    /// Notes that a packet for another process has come here.
    pub(crate) fn note_stray_packet(&self) {
        self.steering().inspect(|steering| steering.note_stray_packet());
    }

    /// Readies it for UD queue pairs, whose receives show the IP header's fields.
    pub(crate) fn serve_datagrams(&self) {
        self.reports_ip_fields
            .call_once(|| _ = udp::report_ip_fields(self.fd(), self.local.is_ipv6()));
    }

    pub(crate) fn gid(&self) -> Ipv6Addr {
        super::gid(self.local.ip())
    }

    /// The path to `gid`, which listens on the same UDP port as we do. Its ECN bits are clear.
    pub(crate) fn path(&self, gid: Ipv6Addr, mut ip_fields: IpFields) -> Path {
        ip_fields.traffic_class &= !ECN_BITS;
        // Asking takes the kernel time for each packet.
        if self.hop_limit == Some(ip_fields.hop_limit) && !gid.to_canonical().is_multicast() {
            ip_fields.hop_limit = 0;
        }
        let to = socket_address(gid, self.local.port(), self.interface);
        Path { to, ip_fields, segments: true }
    }

    /// The congestion controller for the process that has `qp_num` at `gid`. Each process of a
    /// `soft0` has a socket of its own, and may stop by itself.
    pub(crate) fn congestion(&self, gid: Ipv6Addr, qp_num: u32, mtu: u32) -> Arc<Congestion> {
        let (key, mut all) = ((gid, range_of(qp_num), mtu), unpoisoned(self.controllers.lock()));
        all.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let congestion = Congestion::new(mtu, self.budget);
            all.retain(|_, other| other.strong_count() > 0);
            all.insert(key, Arc::downgrade(&congestion));
            congestion
        })
    }

    /// Sends `bytes` as packets of `segment` bytes each.
    pub(crate) fn send(&self, path: Path, bytes: &[u8], segment: usize) -> Result<(), Errno> {
        // Before it leaves, so that it comes before its answer.
        if let Some(trace) = Trace::current() {
            self.trace(trace, path, bytes.chunks(segment));
        }
        let attempt = || udp::send(self.fd(), path.to, path.ip_fields, bytes, segment);
        attempt().or_else(|errno| {
            let wait = || fd::poll(self.fd(), PollFlags::OUT, SEND_TIMEOUT);
            let may_retry = errno == Errno::AGAIN && wait().is_ok_and(|it| !it.is_empty());
            if may_retry { attempt() } else { Err(errno) }
        })
    }

    /// A packet to this very process is recorded when it arrives.
    #[cold]
    fn trace<'a>(&self, trace: &Trace, path: Path, packets: impl Iterator<Item = &'a [u8]>) {
        let envelope = Envelope { source: self.local, destination: path.to };
        let is_ours = |(header, _): (Header, _)| range_of(header.dest_qp) == self.range;
        let is_near = path.to.ip() == self.local.ip() || path.to.ip().is_loopback();
        for (packet, id) in packets.zip(0..) {
            if !(is_near && Header::decode(packet).is_ok_and(is_ours)) {
                trace.record(envelope, path.ip_fields, id, packet);
            }
        }
    }

    /// Sends a management datagram, which may be lost like any other.
    pub(crate) fn send_mad(self: &Arc<Self>, remote: Ipv6Addr, mad: &[u8]) {
        let header = Header {
            service: Service::Ud,
            is_first: true,
            is_last: true,
            pkey: 0xffff,
            dest_qp: MAD_QP_NUM,
            src_qp: MAD_QP_NUM,
            qkey: MAD_QKEY,
            ..Header::default()
        };
        TxBatch::new(self, self.path(remote, IpFields::default())).push_whole(&header, mad);
    }
}

fn refusal(local: SocketAddr, errno: Errno, is_steered: bool) -> Error {
    let (ip, port) = (local.ip(), local.port());
    let reason = match errno {
        Errno::ADDRINUSE if !is_steered => format!(
            "UDP port {port} on {ip} is taken, and processes cannot share it here, because the \
             kernel or a sandbox does not support SO_ATTACH_REUSEPORT_CBPF; give each process an \
             address of its own with ANYVERBS_NETDEV, or each group of peers its own ANYVERBS_UDP_PORT"
        ),
        Errno::ADDRINUSE => format!(
            "UDP port {port} on {ip} is taken, by another user, a sandboxed process or the \
             kernel's Soft-RoCE; use another address, or set ANYVERBS_UDP_PORT on every host"
        ),
        Errno::ACCESS => {
            format!("UDP port {port} is privileged; choose another with ANYVERBS_UDP_PORT")
        }
        Errno::ADDRNOTAVAIL => {
            format!("{ip} cannot be used yet, or any more; check that its interface is up")
        }
        Errno::MFILE => return errno.into(),
        _ => format!("UDP port {port} on {ip} cannot be opened: {errno}"),
    };
    Error::new(errno, reason)
}

#[cfg(test)]
mod tests {
    use anyverbs_proto::Psn;
    use anyverbs_proto::transport::Credits;

    use super::*;

    #[test]
    fn socket_that_is_being_read_holds_a_whole_window_of_credits() {
        let local = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let sender = std::net::UdpSocket::bind(local).unwrap();
        for mtu in [256, 512, 1024, 2048, 4096] {
            let socket = UdpSocket::bind(local, 0, 0, false, 212_992).unwrap();
            let receiver = std::net::UdpSocket::from(socket.fd().try_clone_to_owned().unwrap());
            receiver.set_nonblocking(false).unwrap();
            receiver.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
            sender.connect(receiver.local_addr().unwrap()).unwrap();

            // With room for the headers.
            let packet = &mut vec![0; mtu as usize + 32];
            let (mut credits, mut sent) = (Credits::new(mtu, socket.budget), 0);
            for read in 0..1000 {
                while credits.may_send(Duration::ZERO) {
                    packet[..4].copy_from_slice(&u32::to_be_bytes(sent));
                    sender.send(packet).unwrap();
                    credits.note_sent(Psn::new(sent));
                    sent += 1;
                }
                receiver.recv(packet).unwrap();
                assert_eq!(packet[..4], u32::to_be_bytes(read), "a loss at an MTU of {mtu}");
                credits.take(&Header { psn: Psn::new(read), ..Header::default() });
            }
        }
    }
}
