//! The control connection to another host's `bench`: it goes through RDMA, so only the transfer engine
//! needs a TCP port.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use anyverbs::marker::{Pending, Rc};
use anyverbs::{
    Buffer, CompletionQueue, ConnectOptions, ConnectRequest, Device, ErrorKind, Listener,
    QueuePair, RemoteMemory, SendRequest,
};

/// The private data of the first connection, which names the protocol, and of each case's.
const GREETING: &[u8] = b"anyverbs bench 3";
const CASE: &[u8] = b"anyverbs bench case";

const DEPTH: usize = 4;
const SIZE: usize = 1024;
/// How often a waiting side checks that the other is there. A killed process sends no disconnect.
const PROBE: Duration = Duration::from_secs(1);
/// How long the client has to connect a case that it has announced.
const TIMEOUT: Duration = Duration::from_secs(30);

enum Side {
    Listening(Listener),
    Connecting(SocketAddr),
}

/// A connection for short messages, and the means to make more.
pub(super) struct Remote {
    side: Side,
    qp: QueuePair,
    sent: CompletionQueue,
    received: CompletionQueue,
    /// Absent after a failure.
    outgoing: Option<Buffer>,
}

/// Waits for a request that begins with `data`, and rejects the others.
fn request_with(listener: &Listener, data: &[u8], timeout: Duration) -> Result<ConnectRequest> {
    loop {
        let request = listener.next_request(timeout)?.context("the client has gone quiet")?;
        if request.private_data().starts_with(data) {
            return Ok(request);
        }
    }
}

impl Remote {
    /// Waits for one client.
    pub(super) fn listen(device: &Device, address: &str) -> Result<Self> {
        let listener = device.listen(address)?;
        eprintln!("listening on {}", listener.local_addr());
        Self::open(device, |qp, options| {
            let request = request_with(&listener, GREETING, Duration::MAX)?;
            eprintln!("serving {}", request.peer_addr());
            Ok((request.accept_with(qp, &options)?, Side::Listening(listener)))
        })
    }

    pub(super) fn dial(device: &Device, address: &str) -> Result<Self> {
        Self::open(device, |qp, options| {
            let qp = match qp.connect_to_with(address, &options.private_data(GREETING)) {
                Err(refused) if refused.error().kind() == ErrorKind::Rejected => {
                    bail!(
                        "{refused}; it is busy, or is not this version's `anyverbs bench --listen`"
                    )
                }
                connected => connected?,
            };
            let peer = qp.peer_addr().context("the peer has no address")?;
            Ok((qp, Side::Connecting(peer)))
        })
    }

    fn open(
        device: &Device,
        connect: impl FnOnce(QueuePair<Rc, Pending>, ConnectOptions) -> Result<(QueuePair, Side)>,
    ) -> Result<Self> {
        let (pd, sent, received) =
            (device.alloc_pd()?, device.create_cq(16)?, device.create_cq(16)?);
        let mut qp = pd.qp_builder(&sent).recv_cq(&received).build()?;
        let mut buffers = pd.alloc((DEPTH + 1) * SIZE)?.into_chunks(SIZE);
        let outgoing = buffers.pop();
        qp.post_recvs(buffers)?;
        // These messages wait behind the measured ones.
        let (qp, side) = connect(qp, ConnectOptions::new().timeout(Some(PROBE / 2)))?;
        Ok(Self { side, qp, sent, received, outgoing })
    }

    pub(super) fn is_on_loopback(&self) -> bool {
        self.qp.peer_addr().is_some_and(|peer| peer.ip().is_loopback())
    }

    pub(super) fn connect(&self, qp: QueuePair<Rc, Pending>) -> Result<QueuePair> {
        Ok(match &self.side {
            Side::Listening(listener) => request_with(listener, CASE, TIMEOUT)?.accept(qp)?,
            Side::Connecting(peer) => {
                qp.connect_to_with(peer, &ConnectOptions::new().private_data(CASE))?
            }
        })
    }

    pub(super) fn send(&mut self, bytes: &[u8]) -> Result<()> {
        let fits = |buffer: &Buffer| bytes.len() <= buffer.capacity();
        let mut buffer = self.outgoing.take().filter(fits).context("the message cannot be sent")?;
        buffer.set_len(bytes.len());
        buffer.copy_from_slice(bytes);
        self.qp.post_send(SendRequest::send(buffer))?;
        self.outgoing = Some(self.sent.wait()?.into_buffer()?);
        Ok(())
    }

    pub(super) fn receive(&mut self) -> Result<Vec<u8>> {
        loop {
            if let Some(completion) = self.received.wait_timeout(PROBE)? {
                let buffer = completion.into_buffer()?;
                let bytes = buffer.to_vec();
                self.qp.post_recv(buffer)?;
                return Ok(bytes);
            }
            // If this fails the receives are flushed, after any message that came first.
            self.qp.post_send(SendRequest::write(b"", RemoteMemory::new(0, 0, 0)))?;
            let _ = self.sent.wait()?;
        }
    }
}
