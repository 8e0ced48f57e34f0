//! Finding, opening and querying devices.

mod api;
mod choice;
mod driver;
mod event;
mod event_queue;
mod gid;
mod limits;
mod list;
mod options;
mod port;
mod present;
mod route;
mod variables;

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyverbs_proto::limits::{Checker, OutOfRange};
pub use api::Api;
pub(crate) use driver::{Driver, ShortReceives};
pub use event::{Event, EventKind};
use event_queue::EventQueue;
pub use gid::{Gid, GidEntry, GidKind};
pub use limits::Limits;
pub use list::DeviceList;
pub use options::{DeviceOptions, SoftTransport};
pub use port::{LinkLayer, Mtu, Port, PortState};
pub(crate) use route::PathOptions;
pub use route::Route;

use crate::cm::CmDispatcher;
use crate::memory::Windows;
use crate::{
    CompletionChannel, CompletionQueue, CqBuilder, Error, ErrorKind, ProtectionDomain, Result, raw,
    sys,
};

/// An open device, with the port and the GID that its queue pairs use.
///
/// Its `Display` says which were chosen and why, and its descriptor is readable when there is an
/// [`Event`].
#[derive(Clone)]
#[doc(alias = "ibv_context")]
pub struct Device(pub(crate) Arc<Opened>);

pub(crate) struct Opened {
    pub(crate) context: Arc<raw::Context>,
    pub(crate) events: EventQueue,
    /// Started by the first connection by address.
    pub(crate) cm_dispatcher: Mutex<Option<CmDispatcher>>,
    pub(crate) windows: Windows,
    name: String,
    /// Why this device was opened, if it was not asked for by name.
    why: Option<String>,
    pub(crate) api: Api,
    pub(crate) driver: Driver,
    pub(crate) short_receives: ShortReceives,
    pub(crate) path: PathOptions,
    pub(crate) attr: sys::ibv_device_attr_ex,
    limits: Limits,
    ports: Vec<Port>,
    port: Port,
    gid: GidEntry,
    /// Whether the program or its user chose that GID's index.
    is_gid_index_fixed: bool,
}

impl Device {
    /// Lists the cards that rdma-core finds, and the software devices.
    #[doc(alias = "ibv_get_device_list")]
    pub fn list() -> DeviceList {
        DeviceOptions::new().list()
    }

    /// Opens the device that `ANYVERBS_DEVICE` names, else the first usable card, else `soft0`.
    ///
    /// A usable card speaks InfiniBand or RoCE, and has an active port with an address. One whose
    /// address is routable comes before one that has only a link-local address.
    pub fn open_best() -> Result<Self> {
        DeviceOptions::new().open()
    }

    /// Opens the device of this name. iWARP and EFA cards are refused.
    #[doc(alias = "ibv_open_device")]
    pub fn open(name: &str) -> Result<Self> {
        DeviceOptions::new().name(name).open()
    }

    /// The name, such as `mlx5_0` or `soft0`.
    #[doc(alias = "ibv_get_device_name")]
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Whether this is `soft0`, or a further software device.
    pub fn is_soft(&self) -> bool {
        anyverbs_proto::device::is_soft(self.name())
    }

    /// The device's globally unique identifier.
    #[doc(alias = "ibv_get_device_guid")]
    pub fn guid(&self) -> u64 {
        u64::from_be(self.0.attr.orig_attr.node_guid)
    }

    /// What the device allows.
    #[doc(alias("ibv_query_device", "ibv_query_device_ex"))]
    pub fn limits(&self) -> &Limits {
        &self.0.limits
    }

    /// The port that queue pairs use unless they [choose](crate::QpBuilder::port) another, as it
    /// was when the device was opened. [`query_ports`](Self::query_ports) gives its present state,
    /// and new connections use its present MTU.
    pub fn port(&self) -> &Port {
        &self.0.port
    }

    /// The port of this number, as it was when the device was opened.
    pub(crate) fn port_at(&self, number: u8) -> Result<&Port, OutOfRange> {
        self.checker().within("port", number, 1..=self.0.ports.len() as u64)?;
        Ok(&self.0.ports[usize::from(number) - 1])
    }

    /// The GID that was chosen on that port when the device was opened. If its address is removed,
    /// new [endpoints](crate::QueuePair::endpoint) and routes take the best that the port has then,
    /// or whichever has the [index](DeviceOptions::gid_index) that was asked for.
    pub fn gid(&self) -> &GidEntry {
        &self.0.gid
    }

    /// Every port, as it is now.
    #[doc(alias("ibv_query_port", "ibv_query_gid", "ibv_query_gid_ex"))]
    pub fn query_ports(&self) -> Result<Vec<Port>> {
        Port::query_all(&self.0.context, &self.0.attr)
    }

    /// Reads the clock that [timestamps](crate::Completion::timestamp) come from.
    #[doc(alias = "ibv_query_rt_values_ex")]
    pub fn now(&self) -> Result<Duration> {
        self.require(self.limits().clock_khz > 0, "read the device's clock", "clock")?;
        Ok(Duration::from_nanos(self.nanoseconds_of(self.0.context.ticks()?)))
    }

    pub(crate) fn nanoseconds_of(&self, ticks: u64) -> u64 {
        let kilohertz = u128::from(self.limits().clock_khz.max(1));
        (u128::from(ticks) * 1_000_000 / kilohertz) as u64
    }

    /// How many packets `soft0` has dropped in this process as truncated, corrupt, stale or
    /// unexpected. Cards do not say.
    pub fn dropped_packets(&self) -> Option<u64> {
        self.0.context.dropped_packets()
    }

    /// Adds a fault to `soft0`, for what is made from this handle and its clones. A packet fault
    /// replaces an earlier one of its kind.
    pub fn inject(&self, fault: crate::Fault) -> Result<()> {
        self.0.context.inject(fault.checked()?)
    }

    /// Allocates a protection domain.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn alloc_pd(&self) -> Result<ProtectionDomain> {
        Ok(ProtectionDomain { device: self.clone(), raw: Arc::new(raw::Pd::new(&self.0.context)?) })
    }

    /// Creates a completion queue with room for `capacity` completions that have not been polled.
    #[doc(alias = "ibv_create_cq")]
    pub fn create_cq(&self, capacity: u32) -> Result<CompletionQueue> {
        self.cq_builder(capacity).build()
    }

    /// Describes a completion queue of this capacity.
    pub fn cq_builder(&self, capacity: u32) -> CqBuilder<'_> {
        CqBuilder::new(self, capacity)
    }

    /// Creates a channel for several completion queues to share.
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn create_channel(&self) -> Result<CompletionChannel> {
        Ok(CompletionChannel(Arc::new(raw::Channel::new(&self.0.context)?)))
    }

    /// Waits up to `timeout` for an asynchronous event, and acknowledges it.
    #[doc(alias("ibv_get_async_event", "ibv_ack_async_event"))]
    pub fn next_event(&self, timeout: Duration) -> Result<Option<Event>> {
        self.0.events.next(timeout)
    }

    /// The C object, which is valid while this handle or a child lives.
    pub fn as_raw(&self) -> *mut sys::ibv_context {
        self.0.context.handle.get()
    }

    /// The C functions that go with this device's raw handles.
    pub fn verbs(&self) -> &'static sys::Verbs {
        self.0.context.provider.verbs
    }

    /// Whether this is the kernel's Soft-RoCE, whose extended verbs have faults in rdma-core 44.
    pub(crate) fn is_soft_roce(&self) -> bool {
        self.0.driver == Driver::SoftRoce
    }

    /// The verbs to try for a new queue.
    pub(crate) fn api(&self) -> Api {
        self.0.driver.api(self.0.api)
    }

    /// Fails unless the device `has` the `feature` that `action` needs.
    pub(crate) fn require(&self, has: bool, action: &str, feature: &str) -> Result<()> {
        let reason = || format!("{} has no {feature}", self.name());
        if has { Ok(()) } else { Err(Error::new(ErrorKind::Unsupported, action, reason())) }
    }

    pub(crate) fn checker(&self) -> Checker<'_> {
        Checker(self.name())
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.events.fd()
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Opened { name, port, gid, why, .. } = &*self.0;
        write!(f, "{name} port {}, GID {} ({})", port.number, gid.index, gid.gid)?;
        why.iter().try_for_each(|why| write!(f, ", because {why}"))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
