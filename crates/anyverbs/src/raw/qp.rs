//! Queue pairs.

use std::mem;
use std::sync::Arc;

use anyverbs_memory::internal::retry_later;
use anyverbs_proto::transition;
use anyverbs_soft::extensions::Counters;
use anyverbs_sys::*;

use super::error_handle::{ErrorGuard, QpErrorHandle};
use super::post::missing_function;
use super::{Context, Cq, Flow, FlowSpecs, Handle, Owned, Parent, Pd, Provider, Srq, Xrcd};
use crate::{Error, ErrorKind, FlowId, Gid, Result};

pub(crate) struct Qp {
    pub(crate) provider: Provider,
    /// These two are dropped before the object.
    error_guard: Option<ErrorGuard>,
    flows: Vec<(FlowId, Flow)>,
    object: Owned<ibv_qp>,
    pub(super) extended: Option<Handle<ibv_qp_ex>>,
    qp_type: ibv_qp_type,
    pub(crate) qp_num: u32,
    /// The sizes that were granted.
    pub(crate) cap: ibv_qp_cap,
    /// The multicast groups that it is attached to, by GID and LID.
    groups: Vec<(Gid, u16)>,
    /// Absent for the receiving end of an XRC connection.
    recipe: Option<Arc<Recipe>>,
}

/// The arguments that a queue pair was created with.
struct Recipe {
    context: Arc<Context>,
    attr: ibv_qp_init_attr_ex,
    mlx5: Option<&'static Mlx5Verbs>,
}

// SAFETY: the pointers are to C objects, which any thread may use.
unsafe impl Send for Recipe {}
// SAFETY: it is never changed.
unsafe impl Sync for Recipe {}

/// What a queue pair with a send queue is made from.
pub(crate) struct QpParts<'a> {
    pub(crate) qp_type: ibv_qp_type,
    pub(crate) pd: &'a Arc<Pd>,
    pub(crate) send_cq: &'a Arc<Cq>,
    pub(crate) recv_cq: Option<&'a Arc<Cq>>,
    pub(crate) srq: Option<&'a Arc<Srq>>,
    pub(crate) create_flags: ibv_qp_create_flags,
    /// Set to turn scatter-to-CQE off.
    pub(crate) mlx5: Option<&'static Mlx5Verbs>,
}

impl Qp {
    pub(crate) const CREATE: &str = "create queue pair";

    pub(crate) fn counters(&self) -> Option<Counters> {
        // SAFETY: the queue pair is live.
        unsafe { (self.provider.extensions?.query_counters)(self.as_ptr()) }
    }

    /// Has `soft0` free the pages of the posted receives, whose bytes are the device's to change.
    #[cfg(feature = "tokio")]
    pub(crate) fn trim_receives(&self) {
        // SAFETY: the queue pair is live.
        self.provider.extensions.inspect(|soft| unsafe { (soft.trim_receives)(self.as_ptr()) });
    }

    /// Creates a queue pair: for extended posting of `operations`, if there are any.
    pub(crate) fn new(
        &QpParts { qp_type, pd, send_cq, recv_cq, srq, create_flags, mlx5 }: &QpParts,
        cap: ibv_qp_cap,
        operations: ibv_qp_create_send_ops_flags,
    ) -> Result<Self> {
        let cqs = || recv_cq.into_iter().chain([send_cq]);
        if cqs().any(|cq| !Arc::ptr_eq(&cq.context, &pd.context)) {
            let reason =
                "the completion queue and the protection domain are from different `Device`s";
            return Err(Error::invalid(Self::CREATE, reason));
        }
        if srq.is_some_and(|srq| !Arc::ptr_eq(&srq.pd, pd)) {
            let reason = "the shared receive queue is from another protection domain";
            return Err(Error::invalid(Self::CREATE, reason));
        }
        let mut parents: Vec<Parent> = vec![pd.clone()];
        parents.extend(cqs().map(|cq| cq.clone() as Parent));
        parents.extend(srq.map(|srq| srq.clone() as Parent));
        let comp_mask = IBV_QP_INIT_ATTR_PD
            | if operations != 0 { IBV_QP_INIT_ATTR_SEND_OPS_FLAGS } else { 0 }
            | if create_flags != 0 { IBV_QP_INIT_ATTR_CREATE_FLAGS } else { 0 };
        let attr = ibv_qp_init_attr_ex {
            send_cq: send_cq.handle.get(),
            recv_cq: recv_cq.map(|cq| cq.handle.get()).unwrap_or_default(),
            srq: srq.map(|srq| srq.as_ptr()).unwrap_or_default(),
            cap,
            qp_type,
            comp_mask,
            create_flags,
            pd: pd.handle.get(),
            send_ops_flags: operations.into(),
            ..Default::default()
        };
        let recipe = Arc::new(Recipe { context: Arc::clone(&pd.context), attr, mlx5 });
        // SAFETY: the parents are the objects that the attributes name, and share a context.
        unsafe { Self::create(recipe, parents) }
    }

    /// # Safety
    /// `parents` keep each object that the recipe names, and those are all of its context.
    unsafe fn create(recipe: Arc<Recipe>, parents: Vec<Parent>) -> Result<Self> {
        let Recipe { ref context, mut attr, mlx5 } = *recipe;
        let (provider, context) = (context.provider, context.handle.get());
        let operations = attr.send_ops_flags as ibv_qp_create_send_ops_flags;
        // SAFETY: the objects live, and the classic attributes begin the extended.
        let verb = || unsafe {
            match (mlx5, attr.comp_mask) {
                (Some(mlx5), _) => {
                    let mut own = mlx5dv_qp_init_attr {
                        comp_mask: MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
                        create_flags: MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
                        ..Default::default()
                    };
                    (mlx5.mlx5dv_create_qp)(context, &mut attr, &mut own)
                }
                (None, IBV_QP_INIT_ATTR_PD) => {
                    (provider.verbs.ibv_create_qp)(attr.pd, (&raw mut attr).cast())
                }
                (None, _) => ibv_create_qp_ex(context, &mut attr),
            }
        };
        let handle = provider.create(Self::CREATE, verb).map_err(|error| {
            if provider.extensions.is_some() {
                return error;
            }
            let ibv_qp_cap { max_send_wr, max_send_sge, max_inline_data, .. } = recipe.attr.cap;
            let sizes = match error.kind() {
                ErrorKind::Unsupported => String::new(),
                ErrorKind::InvalidInput => format!(
                    ", or room for {max_send_wr} sends of {max_send_sge} buffers or \
                     {max_inline_data} inline bytes"
                ),
                _ => return error,
            };
            let advice = "the card may lack this transport";
            Error::os(error.raw_os_error(), format!("{error}; {advice}{sizes}"))
        })?;
        // SAFETY: the handle is new, and from the context's provider.
        let mut qp = unsafe { Self::adopt(provider, handle, attr.qp_type, parents) };
        (qp.cap, qp.recipe) = (attr.cap, Some(recipe));
        if operations != 0 {
            // SAFETY: the queue pair lives.
            let verb = || unsafe { (provider.verbs.ibv_qp_to_qp_ex)(qp.as_ptr()) };
            let extended = provider.create(Self::CREATE, verb)?;
            // SAFETY: it is the same queue pair, which nothing else uses yet.
            if let Some(name) = missing_function(unsafe { &*extended.get() }, operations) {
                let reason = format_args!("the driver lacks ibv_{name}");
                return Err(Error::new(ErrorKind::Unsupported, Self::CREATE, reason));
            }
            qp.extended = Some(extended);
        }
        Ok(qp)
    }

    /// Destroys the queue pair, and puts a new one in its place: in Reset, with another number, and
    /// in the same multicast groups. If that cannot be made, the old one stays.
    pub(crate) fn replace(&mut self, action: &str) -> Result<()> {
        let recipe = self.recipe.clone().filter(|_| self.flows.is_empty()).ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, action, "the driver cannot move it to Reset")
        })?;
        // SAFETY: these are the parents that the recipe was first used with.
        let mut new = unsafe { Self::create(recipe, self.object.parents.clone()) }?;
        self.groups.iter().try_for_each(|&(gid, lid)| new.attach(gid, lid))?;
        if !self.destroy() {
            let reason = "the driver can neither move it to Reset nor destroy it";
            return Err(Error::new(ErrorKind::Busy, action, reason));
        }
        *self = new;
        Ok(())
    }

    /// Creates the receiving end of an XRC connection.
    pub(crate) fn in_domain(xrcd: &Arc<Xrcd>) -> Result<Self> {
        let mut attr = ibv_qp_init_attr_ex {
            qp_type: IBV_QPT_XRC_RECV,
            comp_mask: IBV_QP_INIT_ATTR_XRCD,
            xrcd: xrcd.as_ptr(),
            ..Default::default()
        };
        let provider = xrcd.context.provider;
        // SAFETY: the domain lives, and the handle is new.
        unsafe {
            let verb = || ibv_create_qp_ex(xrcd.context.handle.get(), &mut attr);
            let handle = provider.create(Self::CREATE, verb)?;
            Ok(Self::adopt(provider, handle, IBV_QPT_XRC_RECV, vec![xrcd.clone()]))
        }
    }

    /// Opens another handle to such an end.
    pub(crate) fn open(xrcd: &Arc<Xrcd>, qp_num: u32) -> Result<Self> {
        let mut attr = ibv_qp_open_attr {
            comp_mask: IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
            qp_num,
            xrcd: xrcd.as_ptr(),
            qp_type: IBV_QPT_XRC_RECV,
            ..Default::default()
        };
        let provider = xrcd.context.provider;
        // SAFETY: the domain lives, and the handle is new.
        unsafe {
            let verb = || ibv_open_qp(xrcd.context.handle.get(), &mut attr);
            let handle = provider.create(format_args!("open queue pair {qp_num:#x}"), verb)?;
            Ok(Self::adopt(provider, handle, IBV_QPT_XRC_RECV, vec![xrcd.clone()]))
        }
    }

    /// # Safety
    /// The handle is new, and from `provider`.
    unsafe fn adopt(
        provider: Provider,
        handle: Handle<ibv_qp>,
        qp_type: ibv_qp_type,
        parents: Vec<Parent>,
    ) -> Self {
        // SAFETY: the handle is a new queue pair of this provider, so it is readable and has no
        // owner.
        let (qp_num, object) = unsafe {
            ((*handle.get()).qp_num, Owned::new(handle, provider.verbs.ibv_destroy_qp, parents))
        };
        let (cap, groups, flows) = Default::default();
        Self {
            provider,
            error_guard: None,
            flows,
            object,
            extended: None,
            qp_type,
            qp_num,
            cap,
            groups,
            recipe: None,
        }
    }

    /// Keeps `memory` for as long as the device may use the queue pair.
    pub(crate) fn keep(&mut self, memory: Parent) {
        self.object.parents.push(memory);
    }

    /// Makes any earlier handle do nothing.
    pub(crate) fn error_handle(&mut self) -> QpErrorHandle {
        // SAFETY: querying and modifying hold the guard's lock, and it is dropped before the
        // object.
        let (error_guard, error_handle) = unsafe { ErrorGuard::new(self.provider, self.as_ptr()) };
        self.error_guard = Some(error_guard);
        error_handle
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut ibv_qp {
        self.object.get()
    }

    #[inline]
    pub(crate) fn is_extended(&self) -> bool {
        self.extended.is_some()
    }

    /// Takes `&mut` because libibverbs notes the state in the queue pair without a lock.
    pub(crate) fn query(&mut self, mask: ibv_qp_attr_mask) -> Result<ibv_qp_attr> {
        let (mut attr, mut init) = (ibv_qp_attr::default(), Default::default());
        let mask = mask.cast_signed();
        let _locked = self.error_guard.as_ref().map(ErrorGuard::lock);
        // SAFETY: the queue pair lives, and both structures are writable.
        let result = unsafe {
            (self.provider.verbs.ibv_query_qp)(self.as_ptr(), &mut attr, mask, &mut init)
        };
        self.provider.check("query queue pair", result).map(|()| attr)
    }

    pub(crate) fn state(&mut self) -> Result<ibv_qp_state> {
        Ok(self.query(IBV_QP_STATE)?.qp_state)
    }

    /// Moves to `attr.qp_state`.
    pub(crate) fn modify(&mut self, attr: ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        if attr.qp_state == IBV_QPS_RESET {
            // A move to Error that is still being retried must not hit the next connection.
            self.error_guard = None;
        }
        self.change(attr, mask | IBV_QP_STATE)
    }

    /// Applies what `mask` selects. The rules are checked here, since a card says only `EINVAL`.
    pub(crate) fn change(&mut self, mut attr: ibv_qp_attr, mask: ibv_qp_attr_mask) -> Result<()> {
        let from = self.state()?;
        let to = if mask & IBV_QP_STATE != 0 { attr.qp_state } else { from };
        let action = transition::describe(self.qp_num, from, to);
        // A device that can resize has its own rules for when.
        transition::check(self.qp_type, from, to, mask & !IBV_QP_CAP)
            .map_err(|reason| Error::invalid(&action, reason))?;
        let _locked = self.error_guard.as_ref().map(ErrorGuard::lock);
        // SAFETY: the queue pair lives.
        let result = unsafe {
            (self.provider.verbs.ibv_modify_qp)(self.as_ptr(), &mut attr, mask.cast_signed())
        };
        self.provider.check(action, result)
    }

    pub(crate) fn limit_rate(
        &mut self,
        action: &str,
        mut attr: ibv_qp_rate_limit_attr,
    ) -> Result<()> {
        let _locked = self.error_guard.as_ref().map(ErrorGuard::lock);
        // SAFETY: the queue pair lives.
        self.provider.check(action, unsafe { ibv_modify_qp_rate_limit(self.as_ptr(), &mut attr) })
    }

    pub(crate) fn create_flow(&mut self, specs: FlowSpecs) -> Result<FlowId> {
        let (id, flow) = (FlowId::unique(), Flow::new(self, specs)?);
        self.flows.push((id, flow));
        Ok(id)
    }

    pub(crate) fn destroy_flow(&mut self, id: FlowId) -> Result<()> {
        const ACTION: &str = "destroy a flow";
        let place = self.flows.iter().position(|(other, _)| *other == id);
        let place =
            place.ok_or_else(|| Error::invalid(ACTION, "the queue pair has no such flow"))?;
        self.provider.check(ACTION, self.flows[place].1.destroy())?;
        self.flows.swap_remove(place);
        Ok(())
    }

    /// Attaches to a multicast group, unless it is attached.
    pub(crate) fn attach(&mut self, gid: Gid, lid: u16) -> Result<()> {
        if !self.groups.contains(&(gid, lid)) {
            let raw = ibv_gid { raw: gid.octets() };
            // SAFETY: the queue pair lives.
            let result =
                unsafe { (self.provider.verbs.ibv_attach_mcast)(self.as_ptr(), &raw, lid) };
            self.provider.check(format_args!("attach to the multicast group {gid}"), result)?;
            self.groups.push((gid, lid));
        }
        Ok(())
    }

    pub(crate) fn detach(&mut self, gid: Gid, lid: u16) -> Result<()> {
        let action = format!("detach from the multicast group {gid}");
        let place = self.groups.iter().position(|group| *group == (gid, lid));
        let place =
            place.ok_or_else(|| Error::invalid(&action, "the queue pair is not attached"))?;
        let raw = ibv_gid { raw: gid.octets() };
        // SAFETY: the queue pair lives.
        let result = unsafe { (self.provider.verbs.ibv_detach_mcast)(self.as_ptr(), &raw, lid) };
        self.provider.check(action, result)?;
        self.groups.swap_remove(place);
        Ok(())
    }

    /// Returns whether the device is done with the memory of every request. Only another try or
    /// the drop may follow.
    pub(crate) fn destroy(&mut self) -> bool {
        // A device refuses to destroy a queue pair that is attached.
        for (gid, lid) in self.groups.clone() {
            let _ = self.detach(gid, lid);
        }
        self.flows.retain_mut(|(_, flow)| flow.destroy() != 0);
        self.error_guard = None;
        let is_destroyed = self.flows.is_empty() && self.object.destroy() == 0;
        if is_destroyed {
            self.groups.clear();
        } else {
            // Its peer must not reach memory through it meanwhile.
            let _ = self.modify(ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, 0);
        }
        is_destroyed
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        if !self.destroy() {
            let (flows, groups) = (mem::take(&mut self.flows), mem::take(&mut self.groups));
            let object = self.object.take();
            let mut refused = Self {
                error_guard: None,
                flows,
                object,
                extended: None,
                groups,
                recipe: None,
                ..*self
            };
            retry_later(move || refused.destroy());
        }
    }
}
