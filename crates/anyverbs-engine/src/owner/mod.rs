//! The half of an engine that lends memory: it listens, hands out keys, and takes them back.
//!
//! Its queue pairs post nothing. A holder does all the moving, and reports it over TCP.

mod connection;
mod coverage;
mod holder;
mod ledger;
mod listener;
mod status;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyverbs::{Access, CompletionQueue, Endpoint, QueuePair, RemoteMemory};
use ledger::Ledger;
use parking_lot::Mutex;
pub(crate) use status::Status;
use tokio::runtime;

use crate::control::message::{PortInfo, RailId, Reply};
use crate::ports::{MAX_PORTS, Port};
use crate::region::Region;
use crate::ticket::OwnerId;
use crate::{Error, Layout, Report, Result, Ticket};

pub(crate) struct Listener {
    pub(crate) socket: TcpListener,
    pub(crate) local: SocketAddr,
    /// Those that tickets name.
    pub(crate) addresses: Vec<SocketAddr>,
}

pub(crate) struct Owner {
    id: OwnerId,
    runtime: runtime::Handle,
    /// How long a holder has to confirm a revocation.
    grace: Duration,
    ports: Arc<[Port]>,
    /// One for each port. Nothing completes on them.
    cqs: Vec<CompletionQueue>,
    ledger: Mutex<Ledger>,
}

impl Owner {
    pub(crate) fn start(
        Listener { socket, addresses, .. }: Listener,
        runtime: &runtime::Handle,
        ports: &Arc<[Port]>,
        grace: Duration,
    ) -> Result<Arc<Self>> {
        let id = OwnerId { addresses, incarnation: u64::from_ne_bytes(crate::random()) };
        let cqs = ports.iter().map(|port| port.device().create_cq(1)).collect::<Result<_, _>>()?;
        let (ports, ledger) = (ports.clone(), Mutex::default());
        let owner = Arc::new(Self { id, runtime: runtime.clone(), grace, ports, cqs, ledger });
        let _entered = runtime.enter();
        socket.set_nonblocking(true).map_err(Error::system)?;
        runtime.spawn(listener::accept(socket.try_into().map_err(Error::system)?, owner.clone()));
        Ok(owner)
    }

    /// Wakers run, and queue pairs are destroyed, once the lock has been released.
    fn with<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut ledger = self.ledger.lock();
        let result = change(&mut ledger);
        let (changed, fenced) = ledger.take_deferred();
        drop(ledger);
        changed.iter().for_each(|status| status.notify());
        drop(fenced);
        result
    }

    fn welcome(&self) -> Reply {
        let info =
            |port: &Port| PortInfo { name: port.name.clone(), is_card: !port.device().is_soft() };
        Reply::Welcome(self.ports.iter().map(info).collect())
    }

    /// Makes our end of a rail. On a RoCE card this can wait a second for the peer's MAC address.
    fn connect(
        &self,
        rail: RailId,
        theirs: &Endpoint,
    ) -> Result<(QueuePair, (Endpoint, RemoteMemory))> {
        let index = usize::from(rail.owner);
        let port = self.ports.get(index).filter(|_| usize::from(rail.holder) < MAX_PORTS);
        let port = port.ok_or_else(|| Error::protocol("has no such port"))?;
        let qp = port.pd.qp_builder(&self.cqs[index]).max_send_wr(1).max_recv_wr(1).build()?;
        let ours = qp.endpoint();
        Ok((qp.connect(theirs)?, (ours, port.probe_target())))
    }

    /// The layout has been checked.
    pub(crate) fn lend(
        &self,
        region: &Arc<Region>,
        layout: Layout,
        access: Access,
        wants_reports: bool,
    ) -> Result<(Ticket, Arc<Status>)> {
        let status = Arc::new(Status::new(layout.len(), access, wants_reports));
        let ticket = Ticket::new(self.id.clone(), self.with(Ledger::next_lease), access, layout);
        self.with(|ledger| ledger.add_lease(ticket.proof(), region, &status))?;
        Ok((ticket, status))
    }

    /// Begins a revocation, whose end shows in the lease's status.
    pub(crate) fn revoke(self: &Arc<Self>, lease: u64) {
        if self.with(|ledger| ledger.ask_for_release(lease)) {
            let (owner, deadline) = (self.clone(), tokio::time::Instant::now() + self.grace);
            self.runtime.spawn(async move {
                tokio::time::sleep_until(deadline).await;
                owner.with(|ledger| ledger.fence_holders_of(lease));
            });
        }
    }

    pub(crate) fn close(&self) {
        self.with(Ledger::close);
    }

    pub(crate) fn explain(&self, report: &mut Report) {
        self.ledger.lock().explain(report);
    }
}
