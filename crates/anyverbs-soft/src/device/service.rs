//! What the service thread does for the engine and the connection manager.

use std::sync::Arc;
use std::time::Duration;

use super::Device;
use crate::engine::Clock;
use crate::host::{ServiceEvents, Worker};

pub(super) struct Service {
    device: Arc<Device>,
    clock: Clock,
}

impl Service {
    pub(super) fn new(device: &Arc<Device>) -> Self {
        Self { device: Arc::clone(device), clock: Clock::default() }
    }
}

impl Worker for Service {
    fn serve_qps(&mut self) {
        self.device.engine.serve_woken(|qp| self.clock.missed.push(qp));
    }

    fn end_round(&mut self, events: &ServiceEvents) -> Option<Duration> {
        let Device { host, engine, cm, .. } = &*self.device;
        // The C library's `setuid` interrupts every thread, and so has ended this one's sleep.
        cm.follow_user(host);
        if events.has_peer_ended {
            cm.handle_peer_deaths();
        }
        if events.has_inbound_left {
            engine.review_senders();
        }
        if events.has_other_layout() {
            engine.meet_other_layout();
        }
        self.clock.advance(engine)
    }
}
