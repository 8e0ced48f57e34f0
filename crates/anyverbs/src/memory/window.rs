//! Memory windows: remote access that is granted and withdrawn without registering anything.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use super::exposure::DeferredExposure;
use super::{Access, Binds, ExposedBuffer, Held, Loan, RemoteMemory, resolve};
use crate::raw::{Mw, Qp};
use crate::slots::{Producer, Slot};
use crate::sys::*;
use crate::{Error, Operation, ProtectionDomain, Result};

/// Who can use a [`MemoryWindow`], and how its access ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_mw_type")]
pub enum WindowType {
    /// The peer of any queue pair in the protection domain can use it. Binding it again ends its
    /// earlier key, and binding it to an empty range leaves it closed.
    Type1,
    /// Only the peer of the queue pair that bound it can use it. It must be invalidated, by
    /// [us](crate::SendRequest::invalidate) or by the
    /// [peer](crate::SendRequest::send_with_invalidate), before it is bound again.
    Type2,
}

/// A key that can be [bound](crate::QueuePair::post_bind) to a part of a buffer, and then to
/// another, for the price of a send request. Dropping it ends its access, once no bind is in
/// flight.
///
/// The buffer must be [exposed to windows](crate::Buffer::expose_to_windows). If it is dropped, its
/// memory stays until each window on it is closed, bound elsewhere or dropped. A bind or an
/// invalidation counts once its completion has been polled.
///
/// ```
/// # use anyverbs::*;
/// # let device = Device::open_best()?;
/// # let pd = device.alloc_pd()?;
/// # let (mut our_cq, mut their_cq) = (device.create_cq(16)?, device.create_cq(16)?);
/// # let (ours, theirs) = (pd.create_qp(&our_cq)?, pd.create_qp(&their_cq)?);
/// # let (to_us, to_them) = (ours.endpoint(), theirs.endpoint());
/// # let (mut ours, mut theirs) = (ours.connect(&to_them)?, theirs.connect(&to_us)?);
/// let memory = pd.alloc(4096)?.expose_to_windows()?;
/// let mut window = pd.alloc_window(WindowType::Type2)?;
/// let remote = ours.post_bind(BindRequest::new(&mut window, &memory, 64..69, Access::WRITE))?;
/// our_cq.wait()?.result()?;
/// ours.post_recv(RecvRequest::empty())?;
///
/// // The peer is told of `remote`, writes through it, and closes it.
/// theirs.post_send(SendRequest::write(b"hello", remote))?;
/// theirs.post_send(SendRequest::send_with_invalidate(b"", remote.rkey()))?;
///
/// assert_eq!(our_cq.wait()?.result()?.invalidated, Some(remote.rkey()));
/// assert_eq!(&memory.revoke()?[64..69], b"hello");
/// # Ok::<(), Error>(())
/// ```
#[doc(alias = "ibv_mw")]
pub struct MemoryWindow {
    raw: Arc<Mw>,
    binds: Arc<Binds>,
    window_type: WindowType,
}

impl ProtectionDomain {
    /// Allocates a window that is not bound yet. [`Limits`](crate::Limits) says which types the
    /// device has.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn alloc_window(&self, window_type: WindowType) -> Result<MemoryWindow> {
        let limits = self.device.limits();
        let (has, mw_type) = match window_type {
            WindowType::Type1 => (limits.type1_windows, IBV_MW_TYPE_1),
            WindowType::Type2 => (limits.type2_windows, IBV_MW_TYPE_2),
        };
        self.device.require(has, Mw::ALLOCATE, &format!("windows of type {}", mw_type.0))?;
        let mut raw = Mw::new(&self.raw, mw_type)?;
        // SAFETY: no other thread has the window.
        let binds = Binds::new(&self.device, unsafe { raw.next_key() });
        raw.keep(Arc::new(AssertUnwindSafe(Arc::clone(&binds))));
        Ok(MemoryWindow { raw: Arc::new(raw), binds, window_type })
    }
}

impl MemoryWindow {
    /// The type that it was allocated with.
    pub fn window_type(&self) -> WindowType {
        self.window_type
    }

    /// The C object, which is valid while this handle lives.
    pub fn as_raw(&self) -> *mut ibv_mw {
        self.raw.as_ptr()
    }
}

impl fmt::Debug for MemoryWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryWindow")
            .field("window_type", &self.window_type)
            .finish_non_exhaustive()
    }
}

/// What a bind in flight keeps alive, in the order in which it may be dropped.
pub(crate) struct Binding {
    _window: Arc<Mw>,
    binds: Arc<Binds>,
    number: u64,
    _loan: Loan,
    /// Keeps the region that the request names, even if the range is empty.
    _deferred: Option<Arc<DeferredExposure>>,
}

impl Binding {
    #[cold]
    #[inline(never)]
    pub(crate) fn complete(&self, qp_num: u32, status: ibv_wc_status) {
        self.binds.complete(self.number, qp_num, status);
    }
}

impl fmt::Debug for Binding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Binding").finish_non_exhaustive()
    }
}

/// A request to [bind](crate::QueuePair::post_bind) a [`MemoryWindow`].
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
#[doc(alias("ibv_mw_bind", "ibv_mw_bind_info"))]
pub struct BindRequest<'a> {
    window: &'a mut MemoryWindow,
    memory: &'a ExposedBuffer,
    range: (Bound<usize>, Bound<usize>),
    access: Access,
    flags: ibv_send_flags,
    user_data: u64,
}

impl<'a> BindRequest<'a> {
    /// Opens `window` on this `range` of `memory`.
    pub fn new(
        window: &'a mut MemoryWindow,
        memory: &'a ExposedBuffer,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Self {
        let range = (range.start_bound().cloned(), range.end_bound().cloned());
        Self { window, memory, range, access, flags: IBV_SEND_SIGNALED, user_data: 0 }
    }

    /// Sets a number for the completion to carry.
    pub fn user_data(self, user_data: u64) -> Self {
        Self { user_data, ..self }
    }

    /// Holds this request back until the reads and atomics before it have completed.
    pub fn fenced(self, fenced: bool) -> Self {
        Self { flags: IBV_SEND_SIGNALED | if fenced { IBV_SEND_FENCE } else { 0 }, ..self }
    }

    /// Returns the bytes to open. `pd` is the address of the queue pair's protection domain.
    fn check(&self, pd: usize) -> Result<Loan, String> {
        let exposure = &self.memory.0;
        let range = resolve(self.range, self.memory.len())?;
        let flaw = if exposure.deferred.is_none() {
            "the memory is not from `Buffer::expose_to_windows`"
        } else if [&self.window.raw.pd, &exposure.mr.pd].map(|pd| Arc::as_ptr(pd).addr()) != [pd; 2]
        {
            "the window or the memory is from another protection domain than the queue pair"
        } else if range.is_empty() && self.window.window_type == WindowType::Type2 {
            "the range is empty, but a window of type 2 is closed by invalidating it"
        } else {
            return Ok(self.memory.range(range).0);
        };
        Err(flaw.to_owned())
    }

    /// Gives nothing if the queue is full.
    ///
    /// # Safety
    /// `slots` is the ring of `qp`'s send queue, and `pd` the address of its protection domain.
    pub(crate) unsafe fn post(
        self,
        qp: &mut Qp,
        slots: &mut Producer,
        pd: usize,
    ) -> Result<Option<RemoteMemory>> {
        let loan = self.check(pd).map_err(|reason| Error::invalid(Mw::BIND, reason))?;
        let Self { window, memory: ExposedBuffer(exposure), access, flags, user_data, .. } = self;
        let (addr, length) = (loan.piece().start.addr().get() as u64, loan.range.len() as u64);
        let mw_access_flags = access.to_raw();
        let info = ibv_mw_bind_info { mr: exposure.mr.as_ptr(), addr, length, mw_access_flags };
        let (binds, deferred) = (&window.binds, exposure.deferred.clone());
        // SAFETY: the window is borrowed mutably.
        let key = unsafe { window.raw.next_key() };
        let number = binds.add(key, qp.qp_num, deferred.clone().filter(|_| length > 0));
        let held = Held::Binding(Box::new(Binding {
            _window: Arc::clone(&window.raw),
            binds: Arc::clone(binds),
            number,
            _loan: loan,
            _deferred: deferred,
        }));
        let wr_id = slots.put(Slot::new(Operation::Bind, user_data, held));
        // SAFETY: the slot keeps the window and the region. They are of the queue
        // pair's domain, and the region gives no slices. The window is borrowed mutably, and a
        // refused request is not in flight.
        let bind = |wr_id| unsafe {
            window.raw.bind(qp, wr_id, flags, info).inspect_err(|_| drop(slots.retract(1)))
        };
        let rkey = wr_id.map(bind).transpose();
        if !matches!(rkey, Ok(Some(_))) {
            binds.cancel(number);
        }
        Ok(rkey?.map(|rkey| RemoteMemory::new(addr, length, rkey)))
    }
}
