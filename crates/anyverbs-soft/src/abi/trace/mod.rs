//! Tracing a program's verbs: to log them, to fail one on demand, and to count what they make.
//!
//! Each traced verb is wrapped. Those that post and poll are wrapped only in a context that is
//! opened with logging, strict mode or a fault, so that otherwise they cost nothing.

pub(super) mod show;
pub(super) mod verbs;

use std::ffi::c_int;
use std::io;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_proto::fault::{Fault, FaultSpec};
use anyverbs_sys::*;
use rustix::io::Errno;

use super::boundary::status;
use super::context::context_of;
use super::qp::QpObject;
use crate::device::Context;
use crate::error::{Error, say};
use crate::extensions::Counters;

/// Whether any context of the process has needed tracing.
static IS_ANY_TRACED: AtomicBool = AtomicBool::new(false);

/// The verbs that are wrapped only if the context asks for it as it opens.
const DATA_PATH: [&str; 5] =
    ["ibv_post_send", "ibv_post_recv", "ibv_post_srq_recv", "ibv_poll_cq", "ibv_req_notify_cq"];

pub(super) fn start() {
    IS_ANY_TRACED.store(true, Relaxed);
}

/// What a verb does, besides its work.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// It makes an object of this type.
    Creates(&'static str),
    /// It destroys the object at this address.
    Destroys(usize),
    /// It needs a device that works.
    NeedsDevice,
    /// It works on a device that has failed too.
    Always,
}

/// A verb's first argument.
trait Owned: Copy {
    /// # Safety
    /// It is null or live.
    unsafe fn context(self) -> *mut ibv_context;
}

impl Owned for *mut ibv_context {
    unsafe fn context(self) -> *mut ibv_context {
        self
    }
}

macro_rules! owned {
    ($($type:ty => $($field:ident).+),*) => {$(
        impl Owned for *mut $type {
            unsafe fn context(self) -> *mut ibv_context {
                // SAFETY: it is live, since it is not null.
                if self.is_null() { ptr::null_mut() } else { unsafe { (*self).$($field).+ } }
            }
        }
    )*};
}

owned!(ibv_pd => context, ibv_mr => context, ibv_mw => context, ibv_ah => context);
owned!(ibv_cq => context, ibv_cq_ex => context, ibv_comp_channel => context, ibv_dm => context);
owned!(ibv_qp => context, ibv_qp_ex => qp_base.context, ibv_srq => context, ibv_flow => context);
owned!(ibv_xrcd => context);

/// # Safety
/// `object` is null or live.
unsafe fn tracing_context(object: impl Owned) -> Option<Arc<Context>> {
    // SAFETY: `object` is null or live, and its context outlives it.
    IS_ANY_TRACED.load(Relaxed).then(|| unsafe { context_of(object.context()).ok().cloned() })?
}

/// How a verb tells of success and failure.
trait Outcome: Copy {
    fn address(self) -> usize;
    fn has_failed(self, verb: &str) -> bool;
    fn show(self) -> String;
}

impl<T> Outcome for *mut T {
    fn address(self) -> usize {
        self.addr()
    }

    fn has_failed(self, _: &str) -> bool {
        self.is_null()
    }

    fn show(self) -> String {
        format!("{self:p}")
    }
}

impl Outcome for c_int {
    fn address(self) -> usize {
        0
    }

    fn has_failed(self, verb: &str) -> bool {
        match verb {
            "ibv_poll_cq" => self < 0,
            "ibv_start_poll" | "ibv_next_poll" => ![0, libc::ENOENT].contains(&self),
            _ => self != 0,
        }
    }

    fn show(self) -> String {
        self.to_string()
    }
}

struct Call<'a> {
    context: &'a Context,
    name: &'static str,
    /// The name by which faults know it.
    family: &'static str,
    role: Role,
}

impl Call<'_> {
    /// Runs `verb`, or fails as a fault asks. For the log, `before` shows its arguments, and
    /// `after` what it has given back, or nothing if the call is not worth a line.
    fn run<T: Outcome>(
        self,
        before: impl FnOnce() -> String,
        (verb, fail): (impl FnOnce() -> T, impl FnOnce(c_int) -> T),
        after: impl FnOnce(T) -> Option<String>,
    ) -> T {
        let Self { context, name, role, .. } = self;
        let arguments = context.settings.logs.then(before);
        // An object's address may be another's as soon as it is destroyed.
        let ended =
            if let Role::Destroys(address) = role { context.leaks.remove(address) } else { None };
        let result = self
            .refusal()
            .map_or_else(verb, |error| fail(status(&format!("call {name}"), || Err(error))));
        let (error, has_failed) = (io::Error::last_os_error(), result.has_failed(name));
        match (role, ended) {
            (Role::Creates(kind), _) if !has_failed && context.settings.is_strict => {
                context.leaks.add(result.address(), kind);
            }
            (Role::Destroys(address), Some(kind)) if has_failed => context.leaks.add(address, kind),
            _ => {}
        }
        if let Some(arguments) = arguments
            && let Some(more) = if has_failed { Some(format!(" ({error})")) } else { after(result) }
        {
            say(format_args!("{name}({arguments}) = {}{more}", result.show()));
        }
        set_errno(error.raw_os_error().unwrap_or(0));
        result
    }

    fn refusal(&self) -> Option<Error> {
        let faults = &self.context.faults;
        match faults.next_call(self.family) {
            Some(errno) => {
                Some(Error::new(Errno::from_raw_os_error(errno), "a fault asked for it"))
            }
            None => (faults.is_dead() && matches!(self.role, Role::Creates(_) | Role::NeedsDevice))
                .then(|| {
                    Error::new(Errno::IO, "the device has failed; close it, and open it again")
                }),
        }
    }
}

pub(super) unsafe fn inject_faults(context: *mut ibv_context, specs: &[FaultSpec]) -> c_int {
    status("inject a fault", || {
        // SAFETY: the caller passes a live `context`, or null.
        let context = unsafe { context_of(context)? };
        if let Some(spec) = specs.iter().find(|it| !it.applies_to(context.fabric.port_map.device)) {
            let reason = format!("the fault \"{spec}\" is not for {}", context.name());
            return Err(Error::invalid(reason));
        }
        let faults: Vec<_> = specs.iter().map(|spec| spec.fault).collect();
        for fault in faults.iter().filter(|_| !context.settings.traces_verbs()) {
            if let Fault::Call(verb, ..) = fault
                && DATA_PATH.contains(verb)
            {
                let reason =
                    format!("{verb} can fail only on a device that was opened with a fault");
                return Err(Error::invalid(reason));
            }
        }
        start();
        context.inject(&faults)
    })
}

pub(super) unsafe fn query_counters(qp: *mut ibv_qp) -> Option<Counters> {
    // SAFETY: the caller passes a live `qp`, or null.
    unsafe { QpObject::get("qp", qp) }.ok()?.state.qp.counters()
}
