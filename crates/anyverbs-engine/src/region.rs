//! A memory, registered on every port.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use anyverbs::pools::{Allocation, ErrorKind, Location, Registration};
use anyverbs::{Access, ExposedRange};
use parking_lot::Mutex;
use tokio::runtime;

use crate::control::message::{Grant, Keys, Offer, Reply, Request};
use crate::control::{Wire, handles};
use crate::ports::{Distance, Place, Port};
use crate::{Error, Result};

/// On all ports together, so that a [`Grant`] fits in a message.
const MAX_REGISTRATIONS: usize = 32_768;

pub(crate) struct Region {
    pub(crate) id: u64,
    pub(crate) allocation: Allocation,
    pub(crate) ports: Vec<OnPort>,
    /// `soft0` writes to a GPU through its runtime, which needs no flush.
    is_on_card: bool,
    /// The peers that may have imported it, and would keep its memory from being freed.
    importers: Mutex<Vec<(Weak<Wire>, Importer)>>,
}

#[derive(Clone, Copy)]
pub(crate) enum Importer {
    Owner,
    Holder,
}

pub(crate) struct OnPort {
    /// Each registration but the last has 2 to this power bytes.
    pub(crate) shift: u32,
    pub(crate) distance: Distance,
    registrations: Vec<Registration>,
}

impl OnPort {
    /// The bytes must lie in one registration.
    #[inline]
    pub(crate) fn range(&self, offset: usize, len: usize) -> ExposedRange {
        let start = offset & ((1 << self.shift) - 1);
        self.registrations[offset >> self.shift].range(start..start + len)
    }
}

impl Region {
    pub(crate) fn new(allocation: &Allocation, ports: &[Port]) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let len = allocation.len();
        let shift = |port: &Port| match port.device().limits().max_mr_size {
            limit if limit >= len as u64 => usize::BITS - 1,
            limit => limit.max(4096).ilog2(),
        };
        let count: usize = ports.iter().map(|port| len.div_ceil(1 << shift(port))).sum();
        if count > MAX_REGISTRATIONS {
            let reason =
                format!("it needs {count} registrations, but can have {MAX_REGISTRATIONS}");
            return Err(Error::invalid(reason).during(format_args!("register {len} bytes")));
        }
        let register = |port: &Port| {
            // Nobody polls a last byte: a holder reports what has landed.
            let mut access = Access::READ | Access::RELAXED_ORDERING;
            access.set(Access::WRITE, !allocation.is_read_only());
            let (shift, size) = (shift(port), 1 << shift(port));
            let register = |start: usize| {
                let part = allocation.slice(start..start + (len - start).min(size))?;
                Ok(port.pd.register_allocation(&part, access)?)
            };
            let registrations = (0..len).step_by(size).map(register).collect::<Result<_>>()?;
            Ok(OnPort { shift, distance: Distance::default(), registrations })
        };
        let mut on_ports: Vec<_> = ports.iter().map(register).collect::<Result<_>>()?;
        // Host memory has a node only once a registration has brought its pages in.
        let place = Place::of_memory(allocation);
        for (on_port, port) in on_ports.iter_mut().zip(ports) {
            on_port.distance = place.distance_to(&port.place);
        }
        let (id, allocation) = (NEXT_ID.fetch_add(1, Ordering::Relaxed), allocation.clone());
        let is_on_card = ports.iter().any(|port| !port.device().is_soft());
        Ok(Self { id, allocation, ports: on_ports, is_on_card, importers: Mutex::default() })
    }

    pub(crate) fn is_on_gpu(&self) -> bool {
        self.allocation.location() != Location::Host
    }

    pub(crate) fn grant(&self, wants_reports: bool) -> Grant {
        let keys = |OnPort { shift, distance, registrations }: &OnPort| {
            let rkeys = registrations.iter().map(|it| it.remote().rkey()).collect();
            Keys { shift: *shift, rkeys, distance: *distance }
        };
        Grant {
            memory: self.id,
            address: self.allocation.as_ptr().addr() as u64,
            len: self.allocation.len(),
            is_on_gpu: self.is_on_gpu(),
            wants_reports,
            keys: self.ports.iter().map(keys).collect(),
        }
    }

    /// Makes what has landed visible to running kernels, where the GPU has a way to.
    pub(crate) fn flush(&self) -> Result<()> {
        match self.is_on_card.then(|| self.allocation.flush()) {
            Some(Err(error)) if error.kind() != ErrorKind::Unsupported => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Offers its handle to the peer on `wire`, which is told when the memory is released.
    pub(crate) fn offer(
        self: &Arc<Self>,
        runtime: &runtime::Handle,
        wire: &Arc<Wire>,
        importer: Importer,
    ) -> Offer {
        let (mut importers, region) = (self.importers.lock(), Arc::downgrade(self));
        importers.retain(|(known, _)| known.strong_count() > 0 && known.as_ptr() != &**wire);
        importers.push((Arc::downgrade(wire), importer));
        handles::offer(runtime, self.id, move || Some(region.upgrade()?.allocation.clone()))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        for (wire, importer) in self.importers.get_mut() {
            wire.upgrade().inspect(|wire| match importer {
                Importer::Owner => wire.send(&Request::Forget(self.id)),
                Importer::Holder => wire.send(&Reply::Forget(self.id)),
            });
        }
    }
}
