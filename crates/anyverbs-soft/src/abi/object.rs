//! A C structure with the device's own state behind it.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use rustix::io::Errno;

use super::boundary::input;
use crate::device::{Context, Listed};
use crate::error::{Error, Result};
use crate::os::fork;

/// The generation of an object whose state was freed when its context was closed.
const CLOSED: u32 = u32::MAX;

/// A pointer to the object is a pointer to its C structure, which the program may write.
#[repr(C)]
pub(super) struct Object<C, T> {
    pub(super) c: UnsafeCell<C>,
    generation: AtomicU32,
    pub(super) state: T,
    listed: Option<Listed>,
}

/// The state of an object that a program can leave in a context which it closes.
pub(super) trait Leftover: 'static {
    /// Releases what dropping does not, without waiting for the program. By now the context's QPs
    /// and MRs are stopped. Returns false if the object stays valid until it is destroyed.
    fn release(&self) -> bool {
        true
    }
}

impl<C: 'static, T: Leftover> Object<C, T> {
    /// Creates an object whose state is freed when `owner` is closed, if not before.
    pub(super) fn create_in(owner: &Context, c: C, state: T) -> *mut C {
        let object = Self::create(c, state).cast::<Self>();
        let address = object.expose_provenance();
        let listed = owner.objects.add(move || {
            let object = ptr::with_exposed_provenance_mut::<Self>(address);
            // SAFETY: destruction takes an object off the list, so this one is live. A program uses
            // none of a context's objects while it closes that.
            unsafe {
                if (*object).state.release() {
                    Self::close(object);
                }
            }
        });
        // SAFETY: the object was just made, and nobody else has it yet.
        unsafe { (*object).listed = Some(listed) };
        object.cast()
    }
}

impl<C, T> Object<C, T> {
    pub(super) fn create(c: C, state: T) -> *mut C {
        let generation = fork::generation().into();
        Box::into_raw(Box::new(Self { c: c.into(), generation, state, listed: None })).cast()
    }

    /// Frees the state. The C structure stays, as it does in rdma-core, since programs go on to
    /// read such fields as an MR's `addr`. Verbs refuse the object, and destroying it does nothing.
    ///
    /// # Safety
    /// `object` came from [`Self::create`], is not closed yet, and nothing borrows its state.
    pub(super) unsafe fn close(object: *mut Self) {
        // SAFETY: the object is open, nothing borrows its state, and the new generation keeps every
        // verb from that.
        unsafe {
            (*object).generation.store(CLOSED, Relaxed);
            drop(mem::take(&mut (*object).listed));
            (&raw mut (*object).state).drop_in_place();
        }
    }

    /// Refuses an object that this process has inherited, since using it would disturb the parent.
    ///
    /// # Safety
    /// `handle` is null, or came from [`Self::create`] and lives for `'a`.
    #[inline(always)]
    pub(super) unsafe fn get<'a, H>(name: &str, handle: *mut H) -> Result<&'a Self> {
        // SAFETY: `handle` is null or lives for `'a`, and `own` has refused a null one.
        unsafe { Self::own(name, handle)?.ok_or_else(|| not_own(name, Self::generation(handle))) }
    }

    /// The same for a fast path, which leaves the error to [`Self::get`].
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub(super) unsafe fn usable<'a, H>(handle: *mut H) -> Option<&'a Self> {
        // SAFETY: `handle` is null or lives for `'a`, and an object of this generation has its
        // state.
        unsafe {
            let is_own = !handle.is_null() && Self::generation(handle) == fork::generation();
            is_own.then(|| &*handle.cast::<Self>())
        }
    }

    /// Gives nothing for an inherited or a closed object. Destroying one does nothing.
    ///
    /// # Safety
    /// As for [`Self::get`].
    #[inline(always)]
    pub(super) unsafe fn own<'a, H>(name: &str, handle: *mut H) -> Result<Option<&'a Self>> {
        // SAFETY: `handle` is null or lives for `'a`, and an object of this generation has its
        // state.
        unsafe {
            let is_own = handle.is_null() || Self::generation(handle) == fork::generation();
            is_own.then(|| input(name, handle.cast::<Self>())).transpose()
        }
    }

    /// For a verb that touches nothing shared, and so works in a forked child too.
    ///
    /// # Safety
    /// As for [`Self::get`].
    #[inline(always)]
    pub(super) unsafe fn any<'a, H>(name: &str, handle: *mut H) -> Result<&'a Self> {
        // SAFETY: `handle` is null or lives for `'a`, and an object that is not closed has its
        // state.
        unsafe {
            match !handle.is_null() && Self::generation(handle) == CLOSED {
                true => Err(not_own(name, CLOSED)),
                false => input(name, handle.cast::<Self>()),
            }
        }
    }

    /// # Safety
    /// `handle` came from [`Self::create`], and has not been destroyed.
    #[inline(always)]
    unsafe fn generation<H>(handle: *mut H) -> u32 {
        // SAFETY: the object is still allocated. Only this field is borrowed, which closing leaves
        // valid.
        unsafe { (*handle.cast::<Self>()).generation.load(Relaxed) }
    }

    /// Destroys the object if `undo` succeeds.
    ///
    /// # Safety
    /// As for [`Self::get`], and after success `handle` is not used again.
    pub(super) unsafe fn destroy<H>(
        name: &str,
        handle: *mut H,
        undo: impl FnOnce(&T) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: `handle` is null or the box that `create` made, and is not used after success.
        unsafe {
            if let Some(object) = Self::own(name, handle)? {
                undo(&object.state)?;
                drop(Box::from_raw(handle.cast::<Self>()));
            }
        }
        Ok(())
    }
}

#[cold]
fn not_own(name: &str, generation: u32) -> Error {
    match generation {
        CLOSED => Error::invalid(format_args!("{name} was freed by ibv_close_device")),
        _ => Error::invalid(format_args!(
            "{name} was made before a fork; open the device afresh in the child"
        )),
    }
}

/// Counts an object's dependants, each of which holds a clone.
#[derive(Clone, Default)]
pub(super) struct Usage(Arc<()>);

impl Leftover for Usage {}

impl Usage {
    pub(super) fn check_unused(&self, dependants: &str) -> Result<()> {
        match Arc::strong_count(&self.0) {
            1 => Ok(()),
            _ => Err(Error::new(Errno::BUSY, format_args!("{dependants} still use it"))),
        }
    }
}
