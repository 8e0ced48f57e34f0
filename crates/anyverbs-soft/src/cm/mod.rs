//! The connection manager: ids, their addresses and events, and the routes of their messages.
//!
//! One lock guards it all, since connecting is rare. It touches no queue pair: it says which
//! attributes one needs, and the entry points apply them with the ordinary verbs.
//!
//! Every message reaches its process through a Unix socket, even one that came by UDP: whichever
//! process reads it from the shared port [`relay`]s it.

mod address;
mod binding;
mod closed_port;
mod connection;
mod event;
mod groups;
mod id;
mod liveness;
mod local;
mod negotiation;
mod outcome;
mod probe;
mod receive;
mod reservation;
mod route;
mod sockets;
mod source_ports;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyverbs_proto::cm::{Admission, Manager};
use closed_port::PortChecks;
pub(crate) use event::{Channel, Detail, Event, Parameters};
use id::Ids;
pub(crate) use id::{Id, Key};
use probe::Probes;
pub(crate) use route::relay;
use route::{Route, UdpSockets};
use sockets::Sockets;
use source_ports::SourcePorts;

use crate::error::Result;
use crate::host::{Host, Listening, Reserve};
use crate::os::{self, unpoisoned};

/// A communication ID's top bits are its process's range, by which a message finds its process.
const RANGE_SHIFT: u32 = 22;
const PAUSE: Duration = Duration::from_millis(2);

/// A process's connection manager, which starts when it is first used.
#[derive(Default)]
pub(crate) struct Cm(Mutex<Option<State>>);

pub(crate) struct State {
    range: u32,
    manager: Manager<Route>,
    ids: Ids,
    /// The listening ids by the names of their sockets.
    listeners: HashMap<String, Key>,
    source_ports: SourcePorts,
    /// Exchanges whose peers are known to have died, and that have yet to be ended.
    orphaned: Vec<u32>,
    ports: UdpSockets,
    probes: Probes,
    port_checks: PortChecks,
    sockets: Sockets,
    reserve: Arc<Reserve>,
    _listening: Listening,
}

impl Cm {
    /// Tells every peer that its connection is over, as the kernel does for a process that exits.
    pub(crate) fn disconnect_all(&self) {
        // A signal handler may call `exit` while its thread holds the lock.
        let mut tries = (0..100).map(|_| self.0.try_lock().inspect_err(|_| thread::sleep(PAUSE)));
        if let Some(Some(state)) = tries.find_map(Result::ok).as_deref_mut() {
            state.close_all();
        }
    }

    /// Ends the exchanges whose peers' processes have ended.
    pub(crate) fn handle_peer_deaths(&self) {
        if let Some(state) = &mut *unpoisoned(self.0.lock()) {
            let orphan = |id: &mut Id| id.liveness.take_death().then_some(id.exchange)?;
            state.orphaned.extend(state.ids.all.values_mut().filter_map(orphan));
            state.end_orphaned();
            state.flush();
        }
    }

    /// Has the process and its connection manager take the names of the user that it has become.
    pub(crate) fn follow_user(&self, host: &Host) {
        if host.follow_user() {
            unpoisoned(self.0.lock()).as_mut().map(State::follow_user);
        }
    }

    /// Catches up with a change to the addresses of the context `nic`.
    pub(crate) fn follow_addresses(&self, nic: u64) {
        if let Some(state) = &mut *unpoisoned(self.0.lock()) {
            state.follow_addresses(nic);
        }
    }

    /// Ends it when the device stops.
    pub(crate) fn stop(&self) {
        let mut state = unpoisoned(self.0.lock()).take();
        state.as_mut().map(State::close_all);
    }

    /// Calls the connection manager, and then sends the messages that this gave rise to.
    pub(crate) fn with<T>(
        self: &Arc<Self>,
        host: &Host,
        call: impl FnOnce(&mut State) -> Result<T>,
    ) -> Result<T> {
        self.follow_user(host);
        let state = &mut *unpoisoned(self.0.lock());
        let state = match state {
            Some(state) => state,
            none => none.insert(State::start(self, host)?),
        };
        let result = call(state);
        state.end_orphaned();
        state.flush();
        result
    }
}

impl State {
    fn start(cm: &Arc<Cm>, host: &Host) -> Result<Self> {
        let (range, owner) = (host.range, Arc::downgrade(cm));
        let sockets = Sockets::new(&local::process_name(range), &host.reserve)?;
        let serve = move || {
            let Some(cm) = owner.upgrade() else { return };
            unpoisoned(cm.0.lock()).as_mut().map(Self::serve);
        };
        let draw_id = move || range << RANGE_SHIFT | os::random() as u32 >> (32 - RANGE_SHIFT);
        Ok(Self {
            range,
            manager: Manager::new(draw_id),
            ids: Ids::default(),
            listeners: HashMap::new(),
            source_ports: SourcePorts::new(),
            orphaned: Vec::new(),
            ports: UdpSockets::default(),
            probes: Probes::default(),
            port_checks: PortChecks::default(),
            _listening: host.service.listen(sockets.fd(), serve)?,
            sockets,
            reserve: Arc::clone(&host.reserve),
        })
    }

    fn close_all(&mut self) {
        self.ids.exchanges().for_each(|id| self.manager.close(Instant::now(), id));
        self.flush();
    }

    /// Runs on the service thread, when a message has come or the timer has expired.
    fn serve(&mut self) {
        self.sockets.collect().into_iter().for_each(|(route, mad)| self.receive(route, &mad));
        self.end_orphaned();
        let now = Instant::now();
        let is_paused = |route: &Route, mad: &_| route.is_near() && self.probes.is_paused(now, mad);
        self.manager.wait_for_paused(now, is_paused);
        self.port_checks.serve(now, &mut self.manager, &mut self.sockets);
        self.manager.expire(now);
        self.flush();
    }

    fn end_orphaned(&mut self) {
        while !self.orphaned.is_empty() {
            let orphaned = std::mem::take(&mut self.orphaned);
            // The messages that a peer sent before it died come first.
            self.sockets.drain_own().into_iter().for_each(|(route, mad)| self.receive(route, &mad));
            orphaned.into_iter().for_each(|id| self.manager.peer_died(Instant::now(), id));
        }
    }

    /// Passes on what the state machine has produced, and sets the timer.
    fn flush(&mut self) {
        loop {
            if let Some((route, mad)) = self.manager.next_message() {
                let exchange = mad.sender();
                if self.manager.is_unanswered(exchange)
                    && let Some(id) = self.ids.of_exchange(exchange)
                {
                    self.port_checks.before_repeat((id.nic(), &mut self.sockets), route, exchange);
                }
                if let Some(answer) = self.ports.send(self.range, &self.reserve, route, &mad) {
                    self.manager.receive(Instant::now(), route, &answer, || Admission::Defer);
                }
            } else if let Some((exchange, event)) = self.manager.next_event() {
                if let Some(id) = self.ids.of_exchange(exchange) {
                    outcome::report(id, event);
                }
            } else {
                let deadline = self.manager.next_deadline();
                self.probes.trim(deadline);
                if deadline.is_none() {
                    self.port_checks = PortChecks::default();
                }
                let deadlines = [deadline, self.port_checks.next_deadline()];
                return self.sockets.set_timer(deadlines.into_iter().flatten().min());
            }
        }
    }

    pub(crate) fn id(&mut self, key: Key) -> Result<&mut Id> {
        self.ids.find(key)
    }
}
