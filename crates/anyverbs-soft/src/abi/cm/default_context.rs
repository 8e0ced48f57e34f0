//! The default contexts of ids, one for each device, with their default PDs and XRC domains.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Mutex};

use anyverbs_sys::*;

use super::made;
use crate::abi::boundary::{output, pointer, status};
use crate::abi::{context, devices, domain, xrc};
use crate::device::{Context, Device};
use crate::error::Result;
use crate::extensions::Options;
use crate::os::fork::PerProcess;
use crate::os::unpoisoned;

/// The devices that a channel's ids may be on. There is at least one.
pub(super) type Contexts = Arc<[DefaultContext]>;

pub(super) struct DefaultContext {
    pub(super) context: Arc<Context>,
    verbs: AtomicPtr<ibv_context>,
    pd: AtomicPtr<ibv_pd>,
    xrcd: Mutex<AtomicPtr<ibv_xrcd>>,
}

static WAS_USED: AtomicBool = AtomicBool::new(false);

/// This runs after the exit handlers, in which a program may still use its connections.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn disconnect_all() {
        if WAS_USED.load(Relaxed) {
            status("end the connections", || {
                Device::current().inspect(|device| device.cm.disconnect_all());
                Ok(())
            });
        }
    }
    disconnect_all
};

impl DefaultContext {
    /// # Safety
    /// `verbs` is null, or a context of ours that outlives the result.
    pub(super) unsafe fn on(verbs: *mut ibv_context) -> Result<Self> {
        // SAFETY: the caller passes null, or a context that outlives the result.
        let context = Arc::clone(unsafe { context::context_of(verbs)? });
        WAS_USED.store(true, Relaxed);
        // SAFETY: `context_of` has just accepted this context.
        let pd = made(unsafe { domain::alloc_pd(verbs) })?.into();
        Ok(Self { context, verbs: verbs.into(), pd, xrcd: Mutex::default() })
    }

    /// The process's own, which are opened with the environment's settings and stay open.
    pub(super) fn standard() -> Result<Contexts> {
        static STANDARD: PerProcess<Mutex<Option<Contexts>>> = PerProcess::new();
        Ok(Arc::clone(match &mut *unpoisoned(STANDARD.get().lock()) {
            Some(contexts) => contexts,
            none => none.insert(Self::open_all()?),
        }))
    }

    fn open_all() -> Result<Contexts> {
        let (options, mut opened) = (Options::default(), Vec::new());
        let open = |index| {
            let verbs = made(context::open_device_with(index, &options))?;
            opened.push(verbs);
            // SAFETY: it is closed only below, once the result has been dropped.
            unsafe { Self::on(verbs) }
        };
        let contexts: Result<_> = (0..devices::count(&options)).map(open).collect();
        for verbs in opened.into_iter().filter(|_| contexts.is_err()) {
            // SAFETY: it is open, and the program has not seen it.
            unsafe { context::close_device(verbs) };
        }
        contexts
    }

    pub(super) fn verbs(&self) -> *mut ibv_context {
        self.verbs.load(Relaxed)
    }

    pub(super) fn pd(&self) -> *mut ibv_pd {
        self.pd.load(Relaxed)
    }

    pub(super) fn xrcd(&self) -> Result<*mut ibv_xrcd> {
        let xrcd = &mut *unpoisoned(self.xrcd.lock());
        if xrcd.get_mut().is_null() {
            let comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
            let mut attr = ibv_xrcd_init_attr { comp_mask, fd: -1, oflags: libc::O_CREAT };
            // SAFETY: the context outlives us.
            *xrcd = made(unsafe { xrc::open_xrcd(self.verbs(), &mut attr) })?.into();
        }
        Ok(*xrcd.get_mut())
    }
}

impl Drop for DefaultContext {
    fn drop(&mut self) {
        let xrcd = *unpoisoned(self.xrcd.get_mut()).get_mut();
        // SAFETY: both are ours. One that the program's objects still use is refused, and leaks.
        unsafe {
            domain::dealloc_pd(self.pd());
            if !xrcd.is_null() {
                xrc::close_xrcd(xrcd);
            }
        }
    }
}

pub(super) unsafe extern "C" fn get_devices(num_devices: *mut c_int) -> *mut *mut ibv_context {
    // SAFETY: the program passes a writable `num_devices`, or null.
    pointer("list the connection manager's devices", || unsafe {
        let _ = output("num_devices", num_devices, 0);
        let contexts = DefaultContext::standard()?;
        Ok(devices::new_list(contexts.iter().map(DefaultContext::verbs), num_devices))
    })
}
