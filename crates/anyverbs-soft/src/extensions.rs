//! What `soft0` offers beyond the C ABI.
#![allow(unsafe_code)]

use core::ffi::{c_char, c_int};
use core::net::Ipv6Addr;
use core::ptr::NonNull;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use anyverbs_sys::{
    CmVerbs, ibv_access_flags, ibv_comp_channel, ibv_context, ibv_device, ibv_mr, ibv_pd, ibv_qp,
    rdma_event_channel,
};

type RegCopiedMr = unsafe fn(
    pd: *mut ibv_pd,
    copier: Arc<dyn Copier>,
    length: usize,
    iova: u64,
    access: ibv_access_flags,
) -> *mut ibv_mr;

type Listener = unsafe extern "C" fn(sentence: *const c_char);

type OpenDeviceWith = unsafe fn(*mut ibv_device, &[(&str, &str)]) -> *mut ibv_context;

/// The remote address of a keepalive probe, which is an empty RDMA WRITE. `soft0` acknowledges one
/// whatever the queue pair's access flags, since it touches no memory and no receive.
pub const PROBE_ADDRESS: u64 = u64::from_be_bytes(*b"\0\0\0probe");

/// A provider's optional additions to [`Verbs`](anyverbs_sys::Verbs), like a vendor's direct verbs.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Extensions {
    /// Takes the sentence that explains this thread's last failed verb, or gives null. The text
    /// is valid until the thread's next verb.
    pub take_last_error: Option<unsafe extern "C" fn() -> *const c_char>,
    /// Has `listener` told, from any thread, the sentence that explains each failed verb and each
    /// failed completion. Flushes, and waits that end with `EAGAIN` or `EINTR`, are left out. The
    /// listener calls no verb, and only the first that is set counts.
    pub set_error_listener: Option<unsafe extern "C" fn(listener: Listener)>,
    /// The largest `max_inline_data`, which `ibv_device_attr` does not state.
    pub max_inline_data: Option<u32>,
    /// Opens a device with settings by name and value. Each overrides the variable whose name is
    /// `ANYVERBS_` and its own in capitals.
    pub open_device_with: Option<OpenDeviceWith>,
    /// How many packets this process has dropped as truncated, corrupt, stale or unexpected.
    pub dropped_packets: Option<unsafe extern "C" fn(context: *mut ibv_context) -> u64>,
    /// Adds faults, written as in `ANYVERBS_FAULT`, to an open device. Returns 0 or an errno.
    pub inject_faults: Option<unsafe fn(context: *mut ibv_context, faults: &str) -> c_int>,
    /// Reads a queue pair's counters.
    pub query_counters: Option<unsafe fn(qp: *mut ibv_qp) -> Option<Counters>>,
    /// Registers memory that only `copier` can reach, such as a GPU's. Otherwise it is like
    /// `ibv_reg_mr_iova2`. No copy is in progress once `ibv_dereg_mr` has succeeded.
    pub reg_copied_mr: Option<RegCopiedMr>,
    /// Offers a faster way to wait for a channel's event than its descriptor. Gives `None` if there
    /// is an event already, or another thread has taken the offer.
    pub stand_by: Option<unsafe fn(channel: *mut ibv_comp_channel) -> Option<Standby>>,
    /// Whether a sealed memfd is faster through `ibv_reg_dmabuf_mr` than by its address.
    pub prefers_descriptors: bool,
    /// Whether `vendor_err` holds a code from `anyverbs_proto::Cause`.
    pub reports_causes: bool,
    /// Whether `ibv_post_send` and `ibv_poll_cq` are faster than their extended forms.
    pub prefers_classic: bool,
    /// The provider's own connection manager, which takes the place of librdmacm.
    pub cm: Option<&'static CmVerbs>,
    /// Like `rdma_create_event_channel`, but the channel's ids have `context`, and so its
    /// settings, as their `verbs`. The context must stay open as long as the channel and its ids.
    pub create_event_channel_on:
        Option<unsafe extern "C" fn(context: *mut ibv_context) -> *mut rdma_event_channel>,
}

impl Extensions {
    /// No additions: what rdma-core offers.
    pub const NONE: Self = Self {
        take_last_error: None,
        set_error_listener: None,
        max_inline_data: None,
        open_device_with: None,
        dropped_packets: None,
        inject_faults: None,
        query_counters: None,
        reg_copied_mr: None,
        stand_by: None,
        prefers_descriptors: false,
        reports_causes: false,
        prefers_classic: false,
        cm: None,
        create_event_channel_on: None,
    };
}

/// One sleep of a thread that waits for a channel's event. The sleep is the caller's own, so that
/// it can be cancelled.
#[derive(Clone, Copy, Debug)]
pub struct Standby {
    /// A shared futex, which lasts as long as the channel.
    pub futex: NonNull<AtomicU32>,
    /// Its value, until the sleep is to end.
    pub ticket: u32,
    /// To be called next, however the sleep has ended. If it gives true, there is an event that
    /// the descriptor does not show, and `ibv_get_cq_event` must follow.
    pub stand_down: unsafe fn(channel: *mut ibv_comp_channel, ticket: u32) -> bool,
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
    pub drops: u64,
    pub faults: u64,
    /// With [`Extensions::reports_causes`], the `vendor_err` of its last failure, or zero.
    pub last_error: u32,
    pub changed_sources: u64,
}

/// The way to memory that the processor cannot touch. It is called from any thread, under the
/// provider's locks, and so must call no verb.
pub trait Copier: Send + Sync {
    /// Lends a stage of at least `len` bytes. A message takes up to two, and drops them at its end.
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
