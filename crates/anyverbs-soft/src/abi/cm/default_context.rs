//! The default context of ids, with its default PD and XRC domain.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Mutex};

use anyverbs_sys::*;

use super::made;
use crate::abi::boundary::{output, pointer, status};
use crate::abi::{context, domain, xrc};
use crate::device::{Context, Device};
use crate::error::Result;
use crate::os::fork::PerProcess;
use crate::os::unpoisoned;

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
    pub(super) unsafe fn on(verbs: *mut ibv_context) -> Result<Arc<Self>> {
        // SAFETY: the caller passes null, or a context that outlives the result.
        let context = Arc::clone(unsafe { context::context_of(verbs)? });
        WAS_USED.store(true, Relaxed);
        // SAFETY: `context_of` has just accepted this context.
        let pd = made(unsafe { domain::alloc_pd(verbs) })?.into();
        Ok(Arc::new(Self { context, verbs: verbs.into(), pd, xrcd: Mutex::default() }))
    }

    /// The process's own, which is opened with the environment's settings and stays open.
    pub(super) fn standard() -> Result<Arc<Self>> {
        static STANDARD: PerProcess<Mutex<Option<Arc<DefaultContext>>>> = PerProcess::new();
        Ok(Arc::clone(match &mut *unpoisoned(STANDARD.get().lock()) {
            Some(defaults) => defaults,
            none => {
                let verbs = made(context::open_device(context::device()))?;
                // SAFETY: it is never closed.
                none.insert(unsafe { Self::on(verbs)? })
            }
        }))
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
    let list = pointer("list the connection manager's devices", || {
        Ok(Box::into_raw(Box::new([DefaultContext::standard()?.verbs(), null_mut()])))
    });
    // SAFETY: the count is optional.
    let _ = unsafe { output("num_devices", num_devices, (!list.is_null()).into()) };
    list.cast()
}

pub(super) unsafe extern "C" fn free_devices(list: *mut *mut ibv_context) {
    if !list.is_null() {
        // SAFETY: the list came from `get_devices`.
        drop(unsafe { Box::from_raw(list.cast::<[*mut ibv_context; 2]>()) });
    }
}
