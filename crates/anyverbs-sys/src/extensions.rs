//! What a provider can offer beyond the C ABI.

use core::ffi::c_char;

use crate::ibv_context;

/// A provider's optional additions to [`Verbs`](crate::Verbs), like a vendor's direct verbs.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Extensions {
    /// Takes the sentence that explains this thread's last failed verb, or gives null. The text
    /// is valid until the thread's next verb.
    pub take_last_error: Option<unsafe extern "C" fn() -> *const c_char>,
    /// The largest `max_inline_data`, which `ibv_device_attr` does not state.
    pub max_inline_data: Option<u32>,
    /// Makes the queue pairs created from now on move every byte through their rings, with the
    /// owner of the memory doing the copy.
    pub set_served: Option<unsafe extern "C" fn(context: *mut ibv_context, served: bool)>,
    /// Whether `vendor_err` holds a code from `anyverbs_proto::Cause`.
    pub reports_causes: bool,
    /// Whether `ibv_post_send` and `ibv_poll_cq` are faster than their extended forms.
    pub prefers_classic: bool,
}

impl Extensions {
    /// No additions: what rdma-core offers.
    pub const NONE: Self = Self {
        take_last_error: None,
        max_inline_data: None,
        set_served: None,
        reports_causes: false,
        prefers_classic: false,
    };
}
