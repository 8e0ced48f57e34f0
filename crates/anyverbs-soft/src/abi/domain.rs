//! Protection domains, parent domains and thread domains.

use std::ffi::c_int;
use std::ptr;
use std::sync::{Arc, OnceLock};

use anyverbs_sys::*;

use super::boundary::{input, is_null, pointer, status};
use super::context::context_of;
use super::object::{Leftover, Object, Usage};
use crate::device::Context;
use crate::error::{Error, Result, known_bits};
use crate::host::Share;
use crate::os::Allocator;

pub(super) type PdObject = Object<ibv_pd, Pd>;
/// A thread domain permits a device to leave out its locks. Ours cost too little for that to
/// matter.
type TdObject = Object<ibv_td, Usage>;

/// A protection domain, or a parent domain that stands for one.
pub(super) struct Pd {
    pub(super) context: Arc<Context>,
    pub(super) id: u32,
    pub(super) usage: Usage,
    allocator: OnceLock<Allocator>,
    /// What a parent domain was made from.
    parts: Vec<Usage>,
    _share: Share,
}

impl Leftover for Pd {}

impl Pd {
    fn new(context: &Arc<Context>, id: u32, parts: Vec<Usage>) -> Result<Self> {
        let _share = context.device.pds.take(1)?;
        Ok(Self {
            context: Arc::clone(context),
            id,
            usage: Usage::default(),
            allocator: OnceLock::new(),
            parts,
            _share,
        })
    }

    pub(super) fn is_parent(&self) -> bool {
        !self.parts.is_empty()
    }

    pub(super) fn allocator(&self) -> Option<Allocator> {
        self.allocator.get().copied()
    }
}

/// Refuses to combine objects of two contexts.
pub(super) fn check_context(name: &str, its: &Context, ours: &Context) -> Result<()> {
    if its.id == ours.id {
        Ok(())
    } else {
        Err(Error::invalid(format_args!("{name} belongs to another context")))
    }
}

pub(super) unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    pointer("allocate a protection domain", || {
        // SAFETY: the program passes a live `context`, or null.
        let owner = unsafe { context_of(context)? };
        let pd = Pd::new(owner, Context::new_pd_id(), Vec::new())?;
        Ok(PdObject::create_in(owner, ibv_pd { context, handle: pd.id }, pd))
    })
}

pub(super) unsafe extern "C" fn dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the program passes a live `pd`, or null.
    status("free the protection domain", || unsafe {
        PdObject::destroy("pd", pd, |pd| {
            pd.usage.check_unused("regions, queue pairs or other objects")
        })
    })
}

pub(super) unsafe extern "C" fn alloc_td(
    context: *mut ibv_context,
    attr: *mut ibv_td_init_attr,
) -> *mut ibv_td {
    // SAFETY: the program passes a live `context` and a readable `attr`, or null.
    pointer("allocate a thread domain", || unsafe {
        let owner = context_of(context)?;
        known_bits("comp_mask", input("init_attr", attr)?.comp_mask, 0)?;
        Ok(TdObject::create_in(owner, ibv_td { context }, Usage::default()))
    })
}

pub(super) unsafe extern "C" fn dealloc_td(td: *mut ibv_td) -> c_int {
    // SAFETY: the program passes a live `td`, or null.
    status("free the thread domain", || unsafe {
        TdObject::destroy("td", td, |usage| usage.check_unused("parent domains"))
    })
}

pub(super) unsafe extern "C" fn alloc_parent_domain(
    context: *mut ibv_context,
    attr: *mut ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    // SAFETY: the program passes a live `context` and a readable `attr`, or null. An older caller's
    // structure ends after the fields that its mask can name.
    pointer("allocate a parent domain", || unsafe {
        input("attr", attr.cast::<*mut ibv_pd>())?;
        let (owner, base, mask) =
            (context_of(context)?, &PdObject::get("pd", (*attr).pd)?.state, (*attr).comp_mask);
        let known = (IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC << 1) - 1;
        known_bits("comp_mask", mask, known)?;
        check_context("pd", &base.context, owner)?;
        let mut parts = vec![base.usage.clone()];
        if !(*attr).td.is_null() {
            parts.push(TdObject::get("td", (*attr).td)?.state.clone());
        }
        let callbacks = (mask & IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS != 0)
            .then(|| (*attr).alloc.zip((*attr).free).ok_or_else(|| is_null("alloc or free")))
            .transpose()?;
        let state = Pd::new(owner, base.id, parts)?;
        let parent = PdObject::create_in(owner, ibv_pd { context, handle: base.id }, state);
        if let Some((alloc, free)) = callbacks {
            let has_context = mask & IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT != 0;
            let pd_context = if has_context { (*attr).pd_context } else { ptr::null_mut() };
            PdObject::get("pd", parent)?
                .state
                .allocator
                .get_or_init(|| Allocator::new(alloc, free, parent, pd_context));
        }
        Ok(parent)
    })
}
