//! The device: what a process has once, and the contexts that are opened on it.

mod context;
mod counter_requests;
mod description;
mod exit;
mod leaks;
mod objects;
mod service;
mod watcher;
mod xrcd;

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

pub(crate) use context::Context;
pub use counter_requests::read_port_counter;
pub use description::describe_devices;
pub use exit::{expect_stats, finish_before_exit, leave_stats_to_another};
pub(crate) use objects::Listed;
use watcher::Watcher;
pub(crate) use xrcd::XrcDomain;

use crate::cm::{self, Cm};
use crate::engine::Engine;
use crate::error::Result;
use crate::host::{Host, Listening, Quota, ServiceThread};
use crate::limits::{MAX_DM, MAX_PD, MAX_SRQ};
use crate::mr::{Memory, monitor};
use crate::nic::counters;
use crate::os::fork::PerProcess;
use crate::os::unpoisoned;
use crate::udp::Sockets;

pub(crate) struct Device {
    host: Arc<Host>,
    memory: Arc<Memory>,
    sockets: Arc<Sockets>,
    watcher: Watcher,
    pub(crate) engine: Arc<Engine>,
    pub(crate) cm: Arc<Cm>,
    pub(crate) pds: Quota,
    pub(crate) srqs: Quota,
    pub(crate) device_memory: Quota,
}

struct Running {
    device: Arc<Device>,
    contexts: usize,
    thread: ServiceThread,
    _counter_requests: Option<Listening>,
}

static RUNNING: PerProcess<Mutex<Option<Running>>> = PerProcess::new();

impl Running {
    fn start() -> Result<Self> {
        let (host, sockets) = (Host::new()?, Arc::<Sockets>::default());
        let (range, reserve) = (host.range, Arc::clone(&host.reserve));
        sockets.on_mad.get_or_init(|| {
            Box::new(move |socket, from, mad| cm::relay(range, &reserve, socket, from, mad))
        });
        let device = Arc::new(Device {
            memory: Arc::new(Memory::new(&host)),
            engine: Engine::new(&host, &sockets),
            cm: Arc::default(),
            watcher: Watcher::default(),
            pds: Quota::new("protection domains", MAX_PD),
            srqs: Quota::new("shared receive queues", MAX_SRQ),
            device_memory: Quota::new("bytes of device memory", MAX_DM),
            host,
            sockets,
        });
        Watcher::start(&device)?;
        let thread = ServiceThread::start(&device.host, service::Service::new(&device))?;
        let _counter_requests = counter_requests::listen(&device);
        let running = Self { device, contexts: 0, thread, _counter_requests };
        if let Err(error) = monitor::start(&running.device.host) {
            running.stop();
            return Err(error);
        }
        exit::register_handler();
        Ok(running)
    }

    fn stop(self) {
        self.device.cm.stop();
        self.thread.stop();
        self.device.watcher.stop();
        self.device.publish_counters();
    }
}

impl Device {
    /// The process's device, started if need be. Each call is matched by one of [`Self::release`].
    fn acquire() -> Result<Arc<Self>> {
        let mut running = unpoisoned(RUNNING.get().lock());
        let running = match &mut *running {
            Some(running) => running,
            none => none.insert(Running::start()?),
        };
        running.contexts += 1;
        running.device.cm.follow_user(&running.device.host);
        Ok(Arc::clone(&running.device))
    }

    /// The process's device, if it is running and nobody is starting or stopping it.
    pub(crate) fn current() -> Option<Arc<Self>> {
        RUNNING.get().try_lock().ok()?.as_ref().map(|running| Arc::clone(&running.device))
    }

    /// The address of the peer of this process's QP `qp_num`, if that is across the network.
    pub(crate) fn remote_peer(qp_num: u32) -> Option<IpAddr> {
        let device = Arc::clone(&unpoisoned(RUNNING.get().lock()).as_ref()?.device);
        device.host.owns(qp_num).then(|| device.engine.qp(qp_num))??.remote_peer()
    }

    fn publish_counters(&self) {
        if counters::are_kept() {
            self.engine.qps(|_| true).iter().for_each(|qp| qp.add_to_port_counters());
            counters::publish();
        }
    }

    /// Stops the device when its last context closes.
    fn release(&self) {
        let mut running = unpoisoned(RUNNING.get().lock());
        let last = running.take_if(|running| {
            running.contexts -= 1;
            running.contexts == 0
        });
        if let Some(last) = last {
            monitor::stop();
            last.stop();
        }
    }
}
