//! One opening of the device.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyverbs_proto::fault::Fault;
use anyverbs_sys::*;

use super::leaks::LeakTracker;
use super::objects::Objects;
use super::{Device, exit};
use crate::engine::Qp;
use crate::error::{Error, Result};
use crate::extensions::{Options, PortCounter};
use crate::limits::CHECK;
use crate::nic::{EventQueue, Interfaces, Nic, Settings, Source, warn_of_card};
use crate::types::QpType;
use crate::udp::Trace;

pub(crate) struct Context {
    pub(crate) device: Arc<Device>,
    pub(crate) nic: Arc<Nic>,
    pub(crate) leaks: LeakTracker,
    pub(crate) objects: Arc<Objects>,
}

impl Deref for Context {
    type Target = Nic;

    fn deref(&self) -> &Nic {
        &self.nic
    }
}

impl Context {
    pub(crate) fn open(index: u8, options: &Options) -> Result<Arc<Self>> {
        let settings = Settings::new(index, options)?;
        let events = EventQueue::new()?;
        settings.pcap.as_deref().map(Trace::start).transpose()?;
        let device = Device::acquire()?;
        let open = |settings, gids| {
            let shared = (&device.host, &device.memory, &device.sockets);
            let (nic, device) = (Nic::new(shared, settings, gids, events), Arc::clone(&device));
            Arc::new(Self { device, nic, leaks: LeakTracker::default(), objects: Arc::default() })
        };
        let context = device.watcher.add(settings, open).inspect_err(|_| device.release())?;
        warn_of_card(&context.settings, &context.gids.current());
        if context.settings.stats {
            exit::print_stats_at_end();
        }
        if context.settings.is_strict {
            exit::finish_at_exit(&context);
        }
        context.inject(&context.settings.faults).inspect_err(|_| context.close())?;
        Ok(context)
    }

    pub(super) fn qps(&self) -> Vec<Arc<Qp>> {
        self.device.engine.qps(|qp| qp.config.nic.id == self.id)
    }

    /// Has the QP with a number drop the MR with a key, which deregistration needs.
    pub(crate) fn evictor(&self) -> impl Fn(u32, u32) {
        |qp_num, key| self.device.engine.evict_mr(qp_num, key)
    }

    /// Stops and frees what the program has left in it, as closing a card does.
    pub(crate) fn close(&self) {
        self.device.watcher.remove(self);
        let release_qps = || self.qps().iter().for_each(|qp| qp.release_handle());
        release_qps();
        self.finish("the device is closed");
        self.memory.deregister_all(self.id, &self.evictor());
        self.objects.clean_up();
        // An XRC receive QP ends with its last handle, which may have been among those objects.
        release_qps();
        self.device.engine.network.send_pending_acks();
        self.nic.close();
        self.device.release();
    }

    /// Sends the packets that are being delayed, and reports what is alive `when`.
    pub(super) fn finish(&self, when: &str) {
        self.injector.drain();
        self.leaks.report(when);
    }

    /// A number for a protection domain that no other in this process has.
    pub(crate) fn new_pd_id() -> u32 {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        NEXT.fetch_add(1, Ordering::Relaxed)
    }

    /// Adds all the faults, or none. Their times and counts start now.
    pub(crate) fn inject(self: &Arc<Self>, faults: &[Fault]) -> Result<()> {
        faults.iter().try_for_each(|fault| self.check_fault(fault))?;
        for fault in faults {
            match *fault {
                Fault::Packets(fault, share) => self.injector.set_share(fault, share),
                Fault::Delay(delay) => self.injector.set_delay(delay),
                Fault::Port { port, is_down, after } => {
                    self.after(after, move |context| context.change_port(port, is_down));
                }
                Fault::Request(nth, cause) => {
                    self.faults.fail_request(nth, cause);
                    self.qps().iter().for_each(|qp| qp.follow_faults());
                }
                Fault::Call(verb, nth, errno) => self.faults.fail_call(verb, nth, errno),
                Fault::Fatal(after) => self.after(after, Self::die),
            }
        }
        if !faults.is_empty() {
            exit::finish_at_exit(self);
        }
        Ok(())
    }

    fn check_fault(&self, fault: &Fault) -> Result<()> {
        match *fault {
            Fault::Packets(..) | Fault::Delay(_) if self.fabric.is_infiniband => {
                Err(Error::invalid("packet faults need UDP, which the link infiniband lacks"))
            }
            Fault::Port { port, .. } => {
                Ok(CHECK.within("a fault's port", port, 1..=self.fabric.ports().into())?)
            }
            _ => Ok(()),
        }
    }

    fn after(self: &Arc<Self>, delay: Duration, action: impl FnOnce(&Self) + Send + 'static) {
        if delay.is_zero() {
            return action(self);
        }
        let this = Arc::downgrade(self);
        self.host.service.set_alarm(delay, move || {
            if let Some(this) = this.upgrade() {
                action(&this);
            }
        });
    }

    fn change_port(&self, port: u8, is_down: bool) {
        if self.faults.set_down(port, is_down) {
            self.qps().iter().for_each(|qp| qp.follow_faults());
            if !self.gids.current().port(port).is_link_down {
                self.raise_port_event(port, is_down);
            }
        }
    }

    fn raise_port_event(&self, port: u8, is_down: bool) {
        self.count(port, PortCounter::LinkDowns, is_down.into());
        let event = if is_down { IBV_EVENT_PORT_ERR } else { IBV_EVENT_PORT_ACTIVE };
        self.events.push(&Source::of_port(port), event);
    }

    /// Catches up with the host's addresses and links. The events come last, so that a program
    /// which takes one finds the listeners and queue pairs ready.
    pub(super) fn follow_host(&self, interfaces: &Interfaces) {
        let (before, now) = self.update_gids(interfaces);
        // Even if no GID has changed: a new IPv6 address can be bound only after its check.
        self.device.cm.follow_addresses(self.id);
        let is_ud = |qp: &Qp| qp.config.nic.id == self.id && qp.config.qp_type == QpType::Ud;
        self.device.engine.qps(is_ud).iter().for_each(|qp| qp.follow_addresses());
        for (number, port) in now.ports() {
            let earlier = before.port(number);
            if port.is_link_down != earlier.is_link_down && !self.faults.is_down(number) {
                self.raise_port_event(number, port.is_link_down);
            }
            if !port.has_gids_of(earlier) {
                self.events.push(&Source::of_port(number), IBV_EVENT_GID_CHANGE);
            }
        }
    }

    fn die(&self) {
        if self.faults.kill() {
            self.events.push(&Source::of_port(0), IBV_EVENT_DEVICE_FATAL);
            self.qps().iter().for_each(|qp| qp.follow_faults());
        }
    }
}
