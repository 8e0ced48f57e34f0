//! An open device, its queries and events, and protection domains.

use std::ffi::CStr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{fs, io};

use anyverbs_proto::device;
use anyverbs_proto::fault::FaultSpec;
use anyverbs_soft::extensions::Options;
use anyverbs_sys::*;

use super::{Handle, Owned, Provider};
use crate::{CqId, Error, ErrorKind, Event, EventKind, Gid, GidEntry, GidKind, Result, SrqId};

pub(crate) struct Context {
    pub(crate) provider: Provider,
    pub(crate) handle: Handle<ibv_context>,
    /// Overrides whether each region has relaxed ordering.
    pub(crate) relaxed_ordering: Option<bool>,
}

impl Context {
    /// Opens the provider's device of this name, if it has one. Cards ignore `options`.
    pub(crate) fn open(provider: Provider, name: &str, options: &Options) -> Result<Option<Self>> {
        let action = format_args!("open {name}");
        let opened = match provider.extensions {
            Some(soft) => device::index_of(name)
                .map(|index| provider.create(action, || (soft.open_device_with)(index, options))),
            None => provider
                .with_devices(|(candidate, device)| {
                    // SAFETY: the device is from this provider's list.
                    let open = || unsafe { (provider.verbs.ibv_open_device)(device) };
                    (candidate == name).then(|| provider.create(action, open))
                })?
                .pop(),
        };
        let Some(handle) = opened.transpose()? else { return Ok(None) };
        let context = Self { provider, handle, relaxed_ordering: None };
        rustix::io::ioctl_fionbio(context.event_fd(), true)
            .map_err(|errno| Error::io("open the device", errno))?;
        Ok(Some(context))
    }

    fn device(&self) -> &ibv_device {
        // SAFETY: an open context keeps its device, which does not change.
        unsafe { &*(*self.handle.get()).device }
    }

    pub(crate) fn transport(&self) -> ibv_transport_type {
        self.device().transport_type
    }

    /// Keeps a `fork` from moving the parent's registered pages away from under a card. That takes
    /// effect only before the process's first registration, and is not needed from Linux 5.12 on.
    pub(crate) fn prepare_for_fork(&self) {
        // SAFETY: it takes nothing, and may be called again.
        unsafe { (self.provider.verbs.ibv_fork_init)() };
    }

    pub(crate) fn fork_status(&self) -> ibv_fork_status {
        // SAFETY: it takes nothing.
        unsafe { (self.provider.verbs.ibv_is_fork_initialized)() }
    }

    /// The flags to register a region with, when `access` is asked for.
    pub(crate) fn region_access(&self, access: ibv_access_flags) -> ibv_access_flags {
        match self.relaxed_ordering {
            Some(true) => access | IBV_ACCESS_RELAXED_ORDERING,
            Some(false) => access & !IBV_ACCESS_RELAXED_ORDERING,
            None => access,
        }
    }

    pub(crate) fn dropped_packets(&self) -> Option<u64> {
        // SAFETY: the context is open.
        self.provider.extensions.map(|soft| unsafe { (soft.dropped_packets)(self.handle.get()) })
    }

    pub(crate) fn inject(&self, fault: FaultSpec) -> Result<()> {
        const ACTION: &str = "inject a fault";
        let lack = || Error::new(ErrorKind::Unsupported, ACTION, "only soft0 has faults");
        let inject = self.provider.extensions.ok_or_else(lack)?.inject_faults;
        // SAFETY: the context is open.
        self.provider.check(ACTION, unsafe { inject(self.handle.get(), &[fault]) })
    }

    pub(crate) fn attributes(&self) -> Result<ibv_device_attr_ex> {
        let mut attr = Default::default();
        // SAFETY: the context is open, and `attr` is writable.
        let result =
            unsafe { ibv_query_device_ex(self.provider.verbs, self.handle.get(), &mut attr) };
        self.provider.check("query the device", result).map(|()| attr)
    }

    pub(crate) fn comp_vectors(&self) -> i32 {
        // SAFETY: the context is open.
        unsafe { (*self.handle.get()).num_comp_vectors }
    }

    pub(crate) fn port(&self, number: u8) -> Result<ibv_port_attr> {
        let mut attr = Default::default();
        // SAFETY: the context is open, and `attr` is writable.
        let result =
            unsafe { ibv_query_port(self.provider.verbs, self.handle.get(), number, &mut attr) };
        self.provider.check(format_args!("query port {number}"), result).map(|()| attr)
    }

    /// The entry at `index` of a port's GID table, unless it is vacant.
    pub(crate) fn gid(&self, port: u8, index: u8) -> Option<GidEntry> {
        let (verbs, context) = (self.provider.verbs, self.handle.get());
        let mut entry = ibv_gid_entry::default();
        let size = size_of_val(&entry);
        // SAFETY: the context is open, `entry` is writable, and any bytes are a GID.
        let (kind, gid) = unsafe {
            let kind = match (verbs._ibv_query_gid_ex)(
                context,
                port.into(),
                index.into(),
                &mut entry,
                0,
                size,
            ) {
                0 => GidKind::from_raw(ibv_gid_type(entry.gid_type)),
                libc::EOPNOTSUPP
                    if (verbs.ibv_query_gid)(context, port, index.into(), &mut entry.gid) == 0 =>
                {
                    self.gid_kind_in_sysfs(port, index)
                }
                _ => return None,
            };
            (kind, entry.gid.raw)
        };
        (gid[8..] != [0; 8]).then(|| GidEntry { index, gid: Gid::from(gid), kind })
    }

    /// For rdma-core before 32, which has no verb for it.
    fn gid_kind_in_sysfs(&self, port: u8, index: u8) -> GidKind {
        // SAFETY: the path ends with a zero.
        let folder = unsafe { CStr::from_ptr(self.device().ibdev_path.as_ptr()) }.to_string_lossy();
        let kind = fs::read_to_string(format!("{folder}/ports/{port}/gid_attrs/types/{index}"));
        let is_roce = |it: ibv_port_attr| u32::from(it.link_layer) == IBV_LINK_LAYER_ETHERNET;
        match kind.unwrap_or_default().trim() {
            _ if !self.port(port).is_ok_and(is_roce) => GidKind::InfiniBand,
            "RoCE v2" => GidKind::RoceV2,
            "IB/RoCE v1" => GidKind::RoceV1,
            _ => GidKind::Unknown,
        }
    }

    pub(crate) fn pkey(&self, port: u8, index: u16) -> Option<u16> {
        let (query, mut pkey) = (self.provider.verbs.ibv_query_pkey, 0);
        // SAFETY: the context is open, and `pkey` is writable.
        let result = unsafe { query(self.handle.get(), port, index.into(), &mut pkey) };
        (result == 0).then_some(u16::from_be(pkey))
    }

    /// The device's clock, in its own ticks.
    pub(crate) fn ticks(&self) -> Result<u64> {
        let mut values =
            ibv_values_ex { comp_mask: IBV_VALUES_MASK_RAW_CLOCK, ..Default::default() };
        // SAFETY: the context is open, and `values` is writable.
        let result = unsafe { ibv_query_rt_values_ex(self.handle.get(), &mut values) };
        self.provider.check("read the device's clock", result)?;
        let clock = values.raw_clock;
        Ok((clock.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(clock.tv_nsec as u64))
    }

    pub(crate) fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.handle.get()).async_fd) }
    }

    /// Takes an event and acknowledges it, if there is one.
    pub(crate) fn take_event(&self) -> Result<Option<Event>> {
        let (verbs, mut raw) = (self.provider.verbs, ibv_async_event::default());
        // SAFETY: the context is open, and `raw` is writable.
        let result = unsafe { (verbs.ibv_get_async_event)(self.handle.get(), &mut raw) };
        if !self.provider.got_event(result)? {
            return Ok(None);
        }
        let kind = EventKind::from_raw(raw.event_type);
        let mut event = Event { kind, qp_num: None, cq: None, srq: None, port: None };
        // SAFETY: the type says what the element is, and that lives until the acknowledgement.
        unsafe {
            match kind {
                EventKind::CqOverrun => {
                    event.cq = Some(CqId::from_context((*raw.element.cq).cq_context))
                }
                EventKind::SrqLimitReached | EventKind::SrqFatal => {
                    event.srq = Some(SrqId::from_context((*raw.element.srq).srq_context))
                }
                _ if kind.concerns_qp() => event.qp_num = Some((*raw.element.qp).qp_num),
                _ if kind.concerns_port() => event.port = raw.element.port_num.try_into().ok(),
                _ => {}
            }
            (verbs.ibv_ack_async_event)(&mut raw);
        }
        Ok(Some(event))
    }
}

impl Provider {
    /// Checks a read from an event descriptor, whose event another thread may have taken.
    pub(super) fn got_event(self, result: i32) -> Result<bool> {
        // Finding none is routine, so it is not worth an error's allocation.
        let errno =
            if result == -1 { io::Error::last_os_error().raw_os_error() } else { Some(result) };
        match errno.map(i32::saturating_abs) {
            Some(libc::EAGAIN | libc::EINTR) => Ok(false),
            _ => self.check("get an event", result).map(|()| true),
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every child has been destroyed, since each holds the context.
        unsafe { (self.provider.verbs.ibv_close_device)(self.handle.get()) };
    }
}

pub(crate) struct Pd {
    pub(crate) context: Arc<Context>,
    pub(crate) handle: Owned<ibv_pd>,
}

impl Pd {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        let provider = context.provider;
        // SAFETY: the context is open, and the handle is new.
        let handle = unsafe {
            let verb = || (provider.verbs.ibv_alloc_pd)(context.handle.get());
            let pd = provider.create("allocate a protection domain", verb)?;
            Owned::new(pd, provider.verbs.ibv_dealloc_pd, vec![context.clone()])
        };
        Ok(Self { handle, context: Arc::clone(context) })
    }
}
