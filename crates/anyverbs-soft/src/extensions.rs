//! What `soft0` offers beyond the C ABI.
#![allow(unsafe_code)]

use core::ffi::{c_char, c_int};
use core::net::Ipv6Addr;
use core::ptr::NonNull;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use anyverbs_proto::fault::FaultSpec;
use anyverbs_sys::{
    CmVerbs, ibv_access_flags, ibv_comp_channel, ibv_context, ibv_device, ibv_device_attr, ibv_mr,
    ibv_pd, ibv_port_attr, ibv_qp, rdma_event_channel,
};

type RegCopiedMr = unsafe fn(
    pd: *mut ibv_pd,
    copier: Arc<dyn Copier>,
    length: usize,
    iova: u64,
    access: ibv_access_flags,
) -> *mut ibv_mr;

type Listener = unsafe extern "C" fn(sentence: *const c_char);

/// The remote address of a keepalive probe, which is an empty RDMA WRITE. `soft0` acknowledges one
/// whatever the queue pair's access flags, since it touches no memory and no receive.
pub const PROBE_ADDRESS: u64 = u64::from_be_bytes(*b"\0\0\0probe");

/// `soft0`'s additions to [`Verbs`](anyverbs_sys::Verbs), like a vendor's direct verbs.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Extensions {
    /// Takes the sentence that explains this thread's last failed verb, or gives null. The text
    /// is valid until the thread's next verb.
    pub take_last_error: unsafe extern "C" fn() -> *const c_char,
    /// Has `listener` told, from any thread, the sentence that explains each failed verb and each
    /// failed completion. Flushes, and waits that end with `EAGAIN` or `EINTR`, are left out. The
    /// listener calls no verb, and only the first that is set counts.
    pub set_error_listener: unsafe extern "C" fn(listener: Listener),
    /// The largest `max_inline_data`, which `ibv_device_attr` does not state.
    pub max_inline_data: u32,
    /// How many devices there are with `options`. It is one if the setting is bad, and opening that
    /// device then says why.
    pub device_count: fn(options: &Options) -> u8,
    /// Whether `device` is one of the software devices.
    pub has_device: fn(device: *const ibv_device) -> bool,
    /// Opens the device with this index, with options that override the environment.
    pub open_device_with: fn(index: u8, options: &Options) -> *mut ibv_context,
    /// How many packets this process has dropped as truncated, corrupt, stale or unexpected.
    pub dropped_packets: unsafe extern "C" fn(context: *mut ibv_context) -> u64,
    /// Adds checked faults to an open device. Returns 0 or an errno.
    pub inject_faults: unsafe fn(context: *mut ibv_context, faults: &[FaultSpec]) -> c_int,
    /// Reads a queue pair's counters.
    pub query_counters: unsafe fn(qp: *mut ibv_qp) -> Option<Counters>,
    /// Frees the pages of a queue pair's posted receives in library memory, until messages come.
    pub trim_receives: unsafe fn(qp: *mut ibv_qp),
    /// The address of the peer of the queue pair with this number, if that is across the network.
    pub remote_peer: fn(qp_num: u32) -> Option<std::net::IpAddr>,
    /// Registers memory that only `copier` can reach, such as a GPU's. Otherwise it is like
    /// `ibv_reg_mr_iova2`. No copy is in progress once `ibv_dereg_mr` has succeeded.
    pub reg_copied_mr: RegCopiedMr,
    /// Makes this thread the direct waiter, which peers wake sooner than the channel's descriptor
    /// does. Gives `None` if there is an event already, or another thread is the direct waiter.
    pub prepare_wait: unsafe fn(channel: *mut ibv_comp_channel) -> Option<PreparedWait>,
    /// `soft0`'s own connection manager, which takes the place of librdmacm.
    pub cm: &'static CmVerbs,
    /// Like `rdma_create_event_channel`, but the channel's ids have `context`, and so its
    /// settings, as their `verbs`. The context must stay open as long as the channel and its ids.
    pub create_event_channel_on:
        unsafe extern "C" fn(context: *mut ibv_context) -> *mut rdma_event_channel,
}

/// What a program sets when it opens `soft0`. Each `None` stands for the `ANYVERBS_*` variable.
/// `anyverbs::DeviceOptions` explains the fields.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Options {
    pub devices: Option<u8>,
    pub served: Option<bool>,
    pub forces_udp: Option<bool>,
    /// An interface for each port, joined by commas.
    pub netdev: Option<String>,
    pub udp_port: Option<u16>,
    pub is_infiniband: Option<bool>,
    pub ports: Option<u8>,
    pub pkeys: Option<Vec<u16>>,
    /// Each has been [checked](anyverbs_proto::fault::Fault::checked).
    pub faults: Option<Vec<FaultSpec>>,
    pub seed: Option<u64>,
    pub is_strict: Option<bool>,
    pub pcap: Option<PathBuf>,
    pub stats: Option<bool>,
    pub logs: Option<bool>,
}

/// One sleep of a thread that waits for a channel's event. The sleep is the caller's own, so that
/// it can be cancelled.
#[derive(Clone, Copy, Debug)]
pub struct PreparedWait {
    /// A shared futex, which lasts as long as the channel.
    pub futex: NonNull<AtomicU32>,
    /// The futex's value. The thread sleeps for as long as the futex has it.
    pub token: u32,
    /// To be called next, however the sleep has ended. If it gives true, there is an event that
    /// the descriptor does not show, and `ibv_get_cq_event` must follow.
    pub finish_wait: unsafe fn(channel: *mut ibv_comp_channel, token: u32) -> bool,
}

/// What a queue pair has done since it was created. `anyverbs::QpCounters` explains the fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Counters {
    pub peer: Option<(Ipv6Addr, u32)>,
    pub uses_udp: bool,
    pub sent_messages: u64,
    pub sent_bytes: u64,
    pub received_messages: u64,
    pub received_bytes: u64,
    pub retransmissions: u64,
    pub rnrs: u64,
    /// Those of `rnrs` that its own sends have met.
    pub rnrs_received: u64,
    pub drops: u64,
    pub faults: u64,
    /// The `vendor_err` of its last failure, or zero.
    pub last_error: u32,
    pub changed_sources: u64,
    /// These four are of UDP alone, and only for the port's counters.
    pub duplicate_requests: u64,
    pub early_requests: u64,
    pub sequence_naks: u64,
    pub deferred_acks: u64,
}

/// A software device, as its verbs would describe it.
#[allow(missing_docs, missing_debug_implementations)]
pub struct DeviceDescription {
    pub name: String,
    pub attr: ibv_device_attr,
    pub pkeys: Vec<u16>,
    pub ports: Vec<PortDescription>,
}

/// One of its ports.
#[allow(missing_docs, missing_debug_implementations)]
pub struct PortDescription {
    /// Its number among the ports of all devices.
    pub host_port: u8,
    pub attr: ibv_port_attr,
    /// Its width and speed, as sysfs words them.
    pub rate: &'static str,
    pub netdev: String,
    /// Each entry of its GID table with the name of its interface, unless the entry is empty.
    pub gids: Vec<Option<(Ipv6Addr, String)>>,
}

/// What is counted for a port.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum PortCounter {
    SentMessages,
    SentBytes,
    /// Shared memory has no packets, so these two count the fewest that could carry the messages.
    SentPackets,
    ReceivedPackets,
    ReceivedMessages,
    ReceivedBytes,
    Drops,
    Retransmissions,
    RnrsSent,
    RnrsReceived,
    DuplicateRequests,
    EarlyRequests,
    SequenceNaks,
    DeferredAcks,
    RetriesExceeded,
    RnrRetriesExceeded,
    /// Send requests that failed in any other way.
    SendErrors,
    LinkDowns,
}

impl PortCounter {
    pub(crate) const COUNT: usize = Self::LinkDowns as usize + 1;
}

/// Copies to and from memory that the processor cannot touch. It is called from any thread, under
/// the provider's locks, and so must call no verb.
pub trait Copier: Send + Sync {
    /// Returns a staging buffer of at least `len` bytes. A message takes up to two, and drops them
    /// at its end.
    fn stage(self: Arc<Self>, len: usize) -> io::Result<Box<dyn Stage>>;
}

/// Host memory that a [`Copier`]'s memory is copied through, one copy at a time. Offsets count from
/// the start of the region, and the stage's side of a copy is the start of its bytes.
///
/// # Safety
/// The bytes are initialized, stay in place until the stage is dropped, and are touched by nothing
/// but a copy that was started and has not been waited for.
pub unsafe trait Stage: Send {
    /// The host memory.
    fn bytes(&mut self) -> NonNull<[u8]>;

    /// Starts to copy the `len` bytes at `offset` to the stage.
    fn start_read(&mut self, offset: usize, len: usize) -> io::Result<()>;

    /// Starts to copy `len` bytes from the stage to `offset`.
    fn start_write(&mut self, offset: usize, len: usize) -> io::Result<()>;

    /// Returns once the copy has ended, whether well or not.
    fn wait(&mut self) -> io::Result<()>;
}
