//! Memory that a peer writes to, and each way of closing it.

use std::any::Any;

use anyhow::{Result, bail};
use anyverbs::pools::{Allocation, Pool, Registration};
use anyverbs::*;

use crate::side::Side;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    HostPool,
    /// From `ProtectionDomain::alloc`.
    Library,
    Private,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Call {
    /// Of a pool's memory. For a buffer it is the revocation.
    Deregistration,
    Invalidation,
    Error,
    Reset,
    Disconnection,
    Destruction,
}

impl Kind {
    pub(super) const ALL: [Self; 3] = [Self::HostPool, Self::Library, Self::Private];

    pub(super) fn calls(self) -> impl Iterator<Item = Call> {
        use Call::*;
        // The safe API binds windows only to buffers.
        let applies = move |call: &Call| (self, *call) != (Self::HostPool, Invalidation);
        [Deregistration, Invalidation, Error, Reset, Disconnection, Destruction]
            .into_iter()
            .filter(applies)
    }
}

pub(super) enum Target {
    Allocation(Allocation),
    Registration(Registration),
    Buffer(Buffer),
    Exposed(ExposedBuffer),
    /// With a window on it, and that window's key.
    Windowed(MemoryWindow, ExposedBuffer, u32),
}

impl Target {
    /// All of its pages are in memory, and closed to peers.
    pub(super) fn new(kind: Kind, len: usize, side: &Side, pool: &Pool) -> Result<Self> {
        let ones = vec![1; len];
        Ok(match kind {
            Kind::HostPool => {
                let allocation = pool.alloc(len)?;
                allocation.write_at(0, &ones)?;
                Self::Allocation(allocation)
            }
            Kind::Library => Self::Buffer(side.filled(&ones)?),
            Kind::Private => Self::Buffer(side.pd.register(ones)?),
        })
    }

    /// Opens it to the peer of `qp`, in the way that `call` can end.
    pub(super) fn open(
        self,
        call: Call,
        side: &mut Side,
        qp: &mut QueuePair,
    ) -> Result<(RemoteMemory, Self)> {
        Ok(match self {
            Self::Allocation(allocation) => {
                let registration =
                    side.pd.register_allocation(&allocation, Access::READ | Access::WRITE)?;
                (registration.remote(), Self::Registration(registration))
            }
            Self::Buffer(buffer) if call == Call::Invalidation => {
                let (mut window, exposed) =
                    (side.pd.alloc_window(WindowType::Type2)?, buffer.expose_to_windows()?);
                let remote =
                    qp.post_bind(BindRequest::new(&mut window, &exposed, .., Access::WRITE))?;
                side.next()?.result()?;
                (remote, Self::Windowed(window, exposed, remote.rkey()))
            }
            Self::Buffer(buffer) => {
                let exposed = buffer.expose(Access::WRITE)?;
                (exposed.remote(), Self::Exposed(exposed))
            }
            _ => bail!("it is open already"),
        })
    }

    pub(super) fn close(self) -> Result<Self> {
        Ok(match self {
            Self::Registration(registration) => Self::Allocation(registration.deregister()?),
            Self::Exposed(exposed) => Self::Buffer(exposed.revoke()?),
            Self::Windowed(window, exposed, _) => {
                drop(window);
                Self::Buffer(exposed.revoke()?)
            }
            closed => closed,
        })
    }

    /// Makes `call` and no other. Returns what is left of `qp` too, to be dropped later.
    pub(super) fn end_access(
        mut self,
        call: Call,
        side: &mut Side,
        mut qp: QueuePair,
    ) -> Result<(Self, Box<dyn Any>)> {
        match (call, &self) {
            (Call::Deregistration, _) => self = self.close()?,
            (Call::Invalidation, Self::Windowed(.., rkey)) => {
                qp.post_send(SendRequest::invalidate(*rkey))?;
                side.next()?.result()?;
            }
            (Call::Invalidation, _) => bail!("it has no window"),
            (Call::Error, _) => qp.set_error()?,
            (Call::Disconnection, _) => qp.disconnect()?,
            (Call::Reset, _) => return Ok((self, Box::new(qp.drain([&mut side.cq])?))),
            (Call::Destruction, _) => return Ok((self, Box::new(()))),
        }
        Ok((self, Box::new(qp)))
    }

    pub(super) fn read(&self, at: usize, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        match self {
            Self::Allocation(allocation) => allocation.read_at(at, &mut bytes)?,
            Self::Registration(it) => it.allocation().read_at(at, &mut bytes)?,
            Self::Buffer(buffer) => bytes.copy_from_slice(&buffer[at..][..len]),
            Self::Exposed(it) | Self::Windowed(_, it, _) => it.read_at(at, &mut bytes),
        }
        Ok(bytes)
    }

    pub(super) fn write(&mut self, at: usize, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Allocation(allocation) => allocation.write_at(at, bytes)?,
            Self::Registration(it) => it.allocation().write_at(at, bytes)?,
            Self::Buffer(buffer) => buffer[at..][..bytes.len()].copy_from_slice(bytes),
            Self::Exposed(it) | Self::Windowed(_, it, _) => it.write_at(at, bytes),
        }
        Ok(())
    }
}
