//! Gathering packets of one length, so that one system call sends them all.

use std::cell::Cell;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_proto::packet::{Envelope, Header, Icrc};
use rustix::io::Errno;

use super::{FaultInjector, Rng, UdpSocket};
use crate::os::udp::IpFields;

/// What the kernel takes in one call. Its packets get the IPv4 identifications from 0 on.
pub(super) const MAX_PACKETS: u16 = 64;
const MAX_BYTES: usize = 65_535 - 48;

thread_local! {
    static SPARE: Cell<Option<Box<Buffer>>> = const { Cell::new(None) };
}

/// What a thread keeps from one batch to the next.
struct Buffer {
    bytes: Vec<u8>,
    icrc: Icrc,
}

impl Buffer {
    #[inline(never)]
    fn take(envelope: Envelope) -> Box<Self> {
        let new = || Box::new(Self { bytes: vec![0; MAX_BYTES], icrc: Icrc::new(envelope) });
        let mut buffer = SPARE.try_with(Cell::take).ok().flatten().unwrap_or_else(new);
        buffer.icrc.set_envelope(envelope);
        buffer
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub(crate) to: SocketAddr,
    pub(crate) ip_fields: IpFields,
    /// Whether packets may leave in batches, if the socket allows that.
    pub(crate) segments: bool,
}

/// The faults that apply to a QP's packets.
pub(crate) enum TxFaults {
    PortDown,
    Injector { injector: Arc<FaultInjector>, qp_num: u32, rng: Arc<Rng> },
}

/// Dropping it sends what is left.
pub(crate) struct TxBatch<'a> {
    socket: &'a Arc<UdpSocket>,
    path: Path,
    /// With faults, packets leave one by one.
    tx_faults: Option<TxFaults>,
    /// Absent until there is a packet.
    buffer: Option<Box<Buffer>>,
    used: usize,
    count: u16,
    /// The length of the first packet. Only the last may be shorter.
    segment: usize,
    failure: Option<Errno>,
}

impl<'a> TxBatch<'a> {
    #[inline(always)]
    pub(crate) fn new(socket: &'a Arc<UdpSocket>, path: Path) -> Self {
        Self {
            socket,
            path,
            tx_faults: None,
            buffer: None,
            used: 0,
            count: 0,
            segment: 0,
            failure: None,
        }
    }

    #[inline(always)]
    pub(crate) fn with_faults(mut self, tx_faults: Option<TxFaults>) -> Self {
        self.tx_faults = tx_faults;
        self
    }

    /// Adds a packet that has no payload.
    pub(crate) fn push_bare(&mut self, header: &Header) {
        self.push_whole(header, &[]);
    }

    /// Adds a packet whose payload is at hand.
    pub(crate) fn push_whole(&mut self, header: &Header, payload: &[u8]) {
        let Ok(()) = self.push(header, payload.len() as u32, |room| {
            room.copy_from_slice(payload);
            Ok::<_, Infallible>(())
        });
    }

    /// Whether a packet of `size` bytes can leave with those that are gathered.
    fn fits(&self, size: usize) -> bool {
        self.used == self.segment * usize::from(self.count)
            && size <= self.segment
            && self.used + size <= MAX_BYTES
            && self.count < MAX_PACKETS
            && self.path.segments
            && self.socket.segments.load(Relaxed)
            && self.tx_faults.is_none()
    }

    /// Adds a packet, if `fill` succeeds in giving it its `len` bytes of payload.
    #[inline(always)]
    pub(crate) fn push<E>(
        &mut self,
        header: &Header,
        len: u32,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let size = header.packet_len(len as usize);
        if self.count > 0 && !self.fits(size) {
            self.flush();
        }
        let take =
            || Buffer::take(Envelope { source: self.socket.local, destination: self.path.to });
        let Buffer { bytes, icrc } = &mut **self.buffer.get_or_insert_with(take);
        let packet = &mut bytes[self.used..][..size];
        fill(header.encode(len as usize, packet))?;
        icrc.seal(packet, self.count);
        self.segment = self.segment.max(size);
        (self.used, self.count) = (self.used + size, self.count + 1);
        Ok(())
    }

    /// Sends what is left, and returns why the kernel refused any packet.
    pub(crate) fn finish(&mut self) -> Option<Errno> {
        self.flush();
        self.failure
    }

    #[inline(always)]
    fn transmit(&self, bytes: &[u8], segment: usize) -> Result<(), Errno> {
        match &self.tx_faults {
            None => self.socket.send(self.path, bytes, segment),
            Some(TxFaults::PortDown) => Err(Errno::NETDOWN),
            Some(TxFaults::Injector { injector, qp_num, rng }) => {
                injector.pass((*qp_num, rng), (self.socket, self.path), bytes);
                Ok(())
            }
        }
    }

    /// Sends the packets that are gathered.
    #[inline(always)]
    pub(crate) fn flush(&mut self) {
        if self.count > 0
            && let Some(mut buffer) = self.buffer.take()
        {
            self.send(&mut buffer);
            self.buffer = Some(buffer);
        }
    }

    #[inline(never)]
    fn send(&mut self, Buffer { bytes, icrc }: &mut Buffer) {
        let mut sent = self.transmit(&bytes[..self.used], self.segment);
        if self.count > 1
            && let Err(Errno::IO | Errno::INVAL | Errno::NOPROTOOPT | Errno::MSGSIZE) = sent
        {
            sent = bytes[..self.used].chunks_mut(self.segment).try_for_each(|packet| {
                icrc.seal(packet, 0);
                self.socket.send(self.path, packet, packet.len())
            });
            // If they go one by one, it was the batch that the kernel or the interface refused.
            self.socket.segments.fetch_and(sent.is_err(), Relaxed);
        }
        self.failure = sent.err().or(self.failure);
        (self.used, self.count, self.segment) = (0, 0, 0);
    }
}

impl Drop for TxBatch<'_> {
    #[inline]
    fn drop(&mut self) {
        self.flush();
        if let Some(buffer) = self.buffer.take() {
            let _ = SPARE.try_with(|spare| spare.set(Some(buffer)));
        }
    }
}
