//! The engine: its two halves, and their threads.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use anyverbs::pools::Allocation;
use parking_lot::Mutex;

use crate::control::message::{Direction, MAX_NOTICE};
use crate::holder::{Holder, Timeouts, Work};
use crate::owner::{Listener, Owner};
use crate::ports::{Found, Port};
use crate::region::Region;
use crate::worker::Worker;
use crate::{EngineBuilder, Error, Memory, Report, Result, Ticket, Transfer, View};

/// Lends memory to other engines, and moves bytes to and from theirs. Any thread may use it.
///
/// Dropping it [closes](Self::close) it.
pub struct Engine {
    ports: Arc<[Port]>,
    unused: Vec<String>,
    owner: Option<Arc<Owner>>,
    local_addr: Option<SocketAddr>,
    holder: Arc<Holder>,
    /// Each half has a thread, so that copying never holds up a revocation. None is left once it is closed.
    workers: Mutex<Vec<Worker>>,
}

impl Engine {
    /// Describes an engine.
    pub fn builder() -> EngineBuilder {
        EngineBuilder::new()
    }

    pub(crate) fn start(
        Found { devices, unused }: Found,
        listener: Option<Listener>,
        timeouts: Timeouts,
    ) -> Result<Self> {
        let ports: Arc<[_]> = devices
            .into_iter()
            .map(|(device, name)| Port::new(&device, name))
            .collect::<Result<_>>()?;
        let mut workers = vec![Worker::spawn("anyverbs-holder")?];
        let holder = Holder::start(&ports, &workers[0].runtime, timeouts)?;
        let local_addr = listener.as_ref().map(|listener| listener.local);
        let start_owner = |listener| {
            workers.push(Worker::spawn("anyverbs-owner")?);
            Owner::start(listener, &workers[1].runtime, &ports, timeouts.grace)
        };
        let owner = listener.map(start_owner).transpose()?;
        Ok(Self { ports, unused, owner, local_addr, holder, workers: Mutex::new(workers) })
    }

    /// Where it listens, if it does.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.local_addr
    }

    /// Registers memory on every port, in as many parts as a card needs. That is slow, so register
    /// a large memory once.
    ///
    /// It can be a [pool](anyverbs::pools::Pool)'s on the host or a GPU, a
    /// [`HostBuffer`](anyverbs::pools::HostBuffer) such as a `Vec`, or
    /// [another library's](Allocation::from_raw).
    ///
    /// A holder of any of its tickets gets keys to all of it, and is trusted to keep inside its lease.
    pub fn register(&self, memory: impl AsRef<Allocation>) -> Result<Memory> {
        if self.workers.lock().is_empty() {
            return Err(Error::closed().during("register memory"));
        }
        let region = Arc::new(Region::new(memory.as_ref(), &self.ports)?);
        Ok(Memory { region, ports: self.ports.clone(), owner: self.owner.clone() })
    }

    /// Starts to copy `source` into a lease. It succeeds once every byte has landed and, unless
    /// the lease is [shared](Memory::share), its owner knows.
    ///
    /// No transfer waits for a kernel, so first synchronize with those that use its bytes.
    pub fn write(&self, source: impl Into<View>, ticket: &Ticket) -> Transfer {
        self.transfer(Direction::Write, source.into(), ticket)
    }

    /// Starts to copy a lease's bytes into `target`. They are visible as those of a
    /// [filled](crate::Lease::filled) lease are.
    pub fn read(&self, target: impl Into<View>, ticket: &Ticket) -> Transfer {
        self.transfer(Direction::Read, target.into(), ticket)
    }

    fn transfer(
        &self,
        direction: Direction,
        View { memory, layout }: View,
        ticket: &Ticket,
    ) -> Transfer {
        let check = || {
            memory.check(&layout, direction == Direction::Read)?;
            let (ours, theirs, access) = (layout.len(), ticket.len(), ticket.access());
            if !Arc::ptr_eq(&memory.ports, &self.ports) {
                Err(Error::invalid("the memory is registered with another engine"))
            } else if !access.contains(direction.access()) {
                Err(Error::invalid(match direction {
                    Direction::Read => "its lease is not for reading",
                    Direction::Write => "its lease is not for writing",
                }))
            } else if ours != theirs {
                Err(Error::invalid(format_args!(
                    "the layout has {ours} bytes, but the ticket is for {theirs}"
                )))
            } else {
                ticket
                    .part_layout()
                    .filter(|_| direction == Direction::Write)
                    .map_or(Ok(()), |it| it.check_disjoint())
            }
        };
        let check = check();
        Transfer::start(
            &self.holder,
            ticket,
            Work::Move { direction, region: memory.region, layout },
            check,
        )
    }

    /// Starts to send up to [`MAX_NOTICE`] bytes to a [lease](crate::Lease::notice), of any size or
    /// access.
    ///
    /// A notice arrives once if this succeeds, and otherwise at most once. Those with one ticket
    /// arrive in order. They do not wait for transfers.
    pub fn notify(&self, ticket: &Ticket, notice: impl Into<Vec<u8>>) -> Transfer {
        let notice = notice.into();
        let check = match notice.len() {
            ..=MAX_NOTICE => Ok(()),
            len => Err(Error::invalid(format_args!(
                "it has {len} bytes, but can have at most {MAX_NOTICE}"
            ))),
        };
        Transfer::start(&self.holder, ticket, Work::Notice(notice), check)
    }

    /// Shows the ticket, and tries every pair of ports with its engine. A transfer does that by
    /// itself, so this is for warming up, or before [`explain`](Self::explain).
    pub fn connect(&self, ticket: &Ticket) -> Transfer {
        Transfer::start(&self.holder, ticket, Work::Connect, Ok(()))
    }

    /// Says which rails work and why the others do not, and gives the counters.
    pub fn explain(&self) -> Report {
        let mut report = Report {
            ports: self.ports.iter().map(|port| port.name.clone()).collect(),
            unused: self.unused.clone(),
            peers: self.holder.explain(),
            ..Report::default()
        };
        self.owner.iter().for_each(|owner| owner.explain(&mut report));
        report
    }

    /// Revokes all leases, fails all transfers, stops listening and ends its threads. It waits for no
    /// peer.
    pub fn close(&self) {
        self.holder.close();
        self.owner.iter().for_each(|owner| owner.close());
        let workers = std::mem::take(&mut *self.workers.lock());
        drop(workers);
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ports = Vec::from_iter(self.ports.iter().map(|port| &port.name));
        f.debug_struct("Engine")
            .field("local_addr", &self.local_addr)
            .field("ports", &ports)
            .finish()
    }
}
