//! Whether an object is `soft0`'s or a card's.

use anyverbs_sys::*;

/// An argument that decides where a call goes. Null is `soft0`'s, which refuses it with a reason.
pub(super) trait Owned {
    /// # Safety
    /// A pointer is null, or to a live object.
    unsafe fn is_on_card(&self) -> bool;
}

impl Owned for *mut ibv_device {
    unsafe fn is_on_card(&self) -> bool {
        !self.is_null() && !(anyverbs_soft::EXTENSIONS.has_device)(*self)
    }
}

macro_rules! owned_through {
    ($field:ident: $($type:ty),*) => {$(
        impl Owned for *mut $type {
            unsafe fn is_on_card(&self) -> bool {
                // SAFETY: a pointer that is not null is to a live object, whose parent outlives it.
                !self.is_null() && unsafe { (**self).$field.is_on_card() }
            }
        }
    )*};
}

owned_through!(device: ibv_context);
owned_through!(context: ibv_pd, ibv_mr, ibv_dm, ibv_dmah, ibv_ah, ibv_qp, ibv_srq, ibv_wq);
owned_through!(context: ibv_cq, ibv_comp_channel, ibv_comp_cntr);

impl Owned for *mut ibv_async_event {
    unsafe fn is_on_card(&self) -> bool {
        // SAFETY: the event is null or readable. Its type says which member of the union is set,
        // and that object lives until the event is acknowledged.
        unsafe {
            let Some(ibv_async_event { element, event_type }) = self.as_ref() else { return false };
            match *event_type {
                IBV_EVENT_CQ_ERR => element.cq.is_on_card(),
                IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED => element.srq.is_on_card(),
                IBV_EVENT_WQ_FATAL => element.wq.is_on_card(),
                IBV_EVENT_QP_FATAL
                | IBV_EVENT_QP_REQ_ERR
                | IBV_EVENT_QP_ACCESS_ERR
                | IBV_EVENT_COMM_EST
                | IBV_EVENT_SQ_DRAINED
                | IBV_EVENT_PATH_MIG
                | IBV_EVENT_PATH_MIG_ERR
                | IBV_EVENT_QP_LAST_WQE_REACHED => element.qp.is_on_card(),
                // Nothing waits for the answer to a port's or a device's event.
                _ => true,
            }
        }
    }
}
