//! Queue pairs.

use std::sync::Arc;
use std::{mem, ptr};

use anyverbs_proto::transition;
use anyverbs_sys::*;

use super::{Cq, Handle, Pd, Provider};
use crate::{Error, Result};

pub(crate) struct Qp {
    pub(crate) provider: Provider,
    pub(crate) pd: Arc<Pd>,
    cqs: [Arc<Cq>; 2],
    /// Absent once it is destroyed.
    handle: Option<Handle<ibv_qp>>,
    pub(super) extended: Option<Handle<ibv_qp_ex>>,
    pub(crate) qp_num: u32,
    /// The sizes that were granted.
    pub(crate) cap: ibv_qp_cap,
}

impl Qp {
    pub(crate) const CREATE: &str = "create queue pair";

    /// Creates a reliable connection: for extended posting of `operations`, if there are any.
    pub(crate) fn new(
        pd: &Arc<Pd>,
        cqs: [&Arc<Cq>; 2],
        cap: ibv_qp_cap,
        operations: ibv_qp_create_send_ops_flags,
    ) -> Result<Self> {
        if cqs.iter().any(|cq| !Arc::ptr_eq(&cq.context, &pd.context)) {
            let reason =
                "the completion queue and the protection domain are from different `Device`s";
            return Err(Error::invalid(Self::CREATE, reason));
        }
        let provider = pd.context.provider;
        let mut attr = ibv_qp_init_attr_ex {
            send_cq: cqs[0].handle.get(),
            recv_cq: cqs[1].handle.get(),
            cap,
            qp_type: IBV_QPT_RC,
            comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd: pd.handle.get(),
            send_ops_flags: operations.into(),
            ..Default::default()
        };
        // SAFETY: the parents live and share a context. The classic attributes begin the extended.
        unsafe {
            let handle = provider.created(
                Self::CREATE,
                match operations {
                    0 => (provider.verbs.ibv_create_qp)(attr.pd, (&raw mut attr).cast()),
                    _ => ibv_create_qp_ex(pd.context.handle.get(), &mut attr),
                },
            )?;
            let mut qp = Self {
                provider,
                pd: Arc::clone(pd),
                cqs: cqs.map(Arc::clone),
                qp_num: (*handle.get()).qp_num,
                handle: Some(handle),
                extended: None,
                cap: attr.cap,
            };
            if operations != 0 {
                qp.extended = Some(
                    provider
                        .created(Self::CREATE, (provider.verbs.ibv_qp_to_qp_ex)(qp.as_ptr()))?,
                );
            }
            Ok(qp)
        }
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut ibv_qp {
        self.handle.as_ref().map_or(ptr::null_mut(), Handle::get)
    }

    pub(crate) fn is_extended(&self) -> bool {
        self.extended.is_some()
    }

    /// Takes `&mut` because libibverbs notes the state in the queue pair without a lock.
    pub(crate) fn state(&mut self) -> Result<ibv_qp_state> {
        let (mut attr, mut init) = (ibv_qp_attr::default(), Default::default());
        let mask = IBV_QP_STATE.cast_signed();
        // SAFETY: the queue pair lives, and both structures are writable.
        let result = unsafe {
            (self.provider.verbs.ibv_query_qp)(self.as_ptr(), &mut attr, mask, &mut init)
        };
        self.provider.check("query queue pair", result).map(|()| attr.qp_state)
    }

    /// Moves to `attr.qp_state`. The rules are checked here, since a card says only `EINVAL`.
    pub(crate) fn modify(&mut self, mut attr: ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        let (from, mask) = (self.state()?, mask | IBV_QP_STATE);
        let action = transition::describe(self.qp_num, from, attr.qp_state);
        transition::check(from, attr.qp_state, mask)
            .map_err(|reason| Error::invalid(&action, reason))?;
        // SAFETY: the queue pair lives.
        let result = unsafe {
            (self.provider.verbs.ibv_modify_qp)(self.as_ptr(), &mut attr, mask.cast_signed())
        };
        self.provider.check(action, result)
    }

    /// Returns whether the device is done with the memory of every request. Only the drop may
    /// follow.
    pub(crate) fn destroy(&mut self) -> bool {
        let Some(handle) = self.handle.take() else { return true };
        // SAFETY: the queue pair lives, and its handle is gone after this.
        let is_destroyed = unsafe { (self.provider.verbs.ibv_destroy_qp)(handle.get()) } == 0;
        if !is_destroyed {
            mem::forget((Arc::clone(&self.pd), self.cqs.clone()));
        }
        is_destroyed
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        self.destroy();
    }
}
