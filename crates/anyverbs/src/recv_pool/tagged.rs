//! Pools of tagged receives, which a device may report twice: when a message matches, and when its
//! payload is there. Only the last report releases the buffers, and the program sees only that.
//!
//! A receive is added once and deleted at most once, so both operations are named after it. The
//! stride is doubled for this: a deletion has the receive's position plus half of the stride.

use std::sync::Arc;

use super::{Pool, State};
use crate::cq::RecvInfo;
use crate::memory::Held;
use crate::raw::{Parent, Tagging, Wc};
use crate::slots::Slot;
use crate::sys::*;
use crate::wr_id::WrId;
use crate::{ProtectionDomain, Result, TagInfo, lock};

/// What the first report said, which the second does not repeat.
#[derive(Clone, Copy)]
pub(super) struct Match {
    info: TagInfo,
    status: ibv_wc_status,
}

/// What the polled completions have said of a receive.
#[derive(Clone, Copy)]
pub(super) enum Progress {
    Listed,
    /// Its deletion has been posted.
    Deleting,
    /// Its deletion has failed, so a message has it.
    Taken,
    Matched(Match),
}

/// Tells a receive from every other of its pool. A program can keep this for any time, and a
/// `wr_id` alone wraps in the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tagged {
    pub(crate) wr_id: WrId,
    order: u64,
}

impl Pool {
    /// Like `new`, for at least one tagged receive.
    pub(crate) fn tagged(pd: &ProtectionDomain, depth: u32) -> Result<(Arc<Self>, Parent)> {
        let depth = depth as usize;
        let (pool, memory_owner) =
            Self::with_stride(pd, depth, 2 * depth.next_power_of_two(), false)?;
        lock(&pool.state).tagged = vec![Progress::Listed; depth];
        Ok((pool, memory_owner))
    }

    /// Gives the receive back if there is no room.
    pub(crate) fn put(&self, slot: Slot) -> Result<Tagged, Slot> {
        let mut state = lock(&self.state);
        if state.vacant.is_empty() {
            return Err(slot);
        }
        let wr_id = self.insert(&mut state, slot, (0, 0)).0;
        state.tagged[wr_id.place(self.stride)] = Progress::Listed;
        Ok(Tagged { wr_id, order: state.posted })
    }

    /// The name of the operation that deletes this receive.
    pub(crate) fn deletion(&self, receive: WrId) -> WrId {
        receive.toggle(self.stride / 2).to_operation()
    }

    /// Gives nothing unless the receive is in flight and no message is known to have it. Otherwise
    /// says whether its deletion has been posted.
    pub(crate) fn is_deleting(&self, Tagged { wr_id, order }: Tagged) -> Option<bool> {
        let state = lock(&self.state);
        let at = self.find(&state, wr_id)?;
        state.entries[at].receive.as_ref().filter(|(_, its)| *its == order)?;
        match state.tagged[at] {
            Progress::Listed => Some(false),
            Progress::Deleting => Some(true),
            Progress::Taken | Progress::Matched(_) => None,
        }
    }

    /// The receive's deletion has been posted.
    pub(crate) fn mark_deleting(&self, wr_id: WrId) {
        lock(&self.state).tagged[wr_id.place(self.stride)] = Progress::Deleting;
    }

    /// Takes out a receive that the device has deleted, or never took.
    pub(crate) fn withdraw(&self, wr_id: WrId) -> Option<Held> {
        Some(self.remove(&mut lock(&self.state), wr_id)?.0.held)
    }

    /// If a cancellation gave up before its deletion completed, the receive completes as flushed.
    fn take_deleted(&self, state: &mut State, wc: &mut Wc) -> Option<(Slot, RecvInfo)> {
        let wr_id = wc.wr_id().toggle(self.stride / 2).to_receive();
        let at = self.find(state, wr_id)?;
        let Progress::Deleting = state.tagged[at] else { return None };
        if wc.status() != IBV_WC_SUCCESS {
            state.tagged[at] = Progress::Taken;
            return None;
        }
        *wc = Wc::of(wr_id, IBV_WC_WR_FLUSH_ERR, 0);
        Some((self.remove(state, wr_id)?.0, RecvInfo::Plain))
    }

    pub(super) fn take_tagged(
        &self,
        state: &mut State,
        wc: &mut Wc,
        tagging: Option<Tagging>,
    ) -> Option<(Slot, RecvInfo)> {
        if wc.wr_id().place(self.stride) >= self.stride / 2 {
            return self.take_deleted(state, wc);
        }
        // The operation that adds a receive ends it only by failing.
        if !wc.wr_id().is_receive() && wc.status() == IBV_WC_SUCCESS {
            return None;
        }
        let wr_id = wc.wr_id().to_receive();
        let at = self.find(state, wr_id)?;
        let found = match state.tagged[at] {
            Progress::Matched(first) => Some(first),
            _ => tagging.and_then(|it| it.matched).map(|info| Match { info, status: wc.status() }),
        };
        if tagging.is_some_and(|tagging| !tagging.has_data) {
            state.tagged[at] = found.map_or(Progress::Taken, Progress::Matched);
            return None;
        }
        let (mut slot, _) = self.remove(state, wr_id)?;
        slot.len = tagging.map_or(0, |tagging| tagging.len);
        slot.held.fill(slot.len as usize);
        let statuses = [Some(wc.status()), found.map(|found| found.status)];
        if tagging.is_some() && statuses.contains(&Some(IBV_WC_TM_RNDV_INCOMPLETE)) {
            wc.fail(IBV_WC_TM_RNDV_INCOMPLETE);
        }
        Some((slot, found.map_or(RecvInfo::Plain, |found| RecvInfo::Tagged(found.info))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::raw::Extras;
    use crate::{Device, Operation};

    #[test]
    fn only_the_last_report_frees_a_receive_and_it_tells_what_the_first_did() {
        let device = Device::open("soft0").unwrap();
        let (pool, _memory_owner) = Pool::tagged(&device.alloc_pd().unwrap(), 1).unwrap();
        let report = |wr_id, status, matched, has_data| {
            let tagging = Some(Tagging { has_tag: true, matched, has_data, len: 32 });
            let (mut wc, extras) =
                (Wc::of(wr_id, status, 0), Extras { tagging, ..Extras::default() });
            let (slot, recv_info, _) = pool.take(&mut wc, &[extras], &device)?;
            let RecvInfo::Tagged(info) = recv_info else { panic!("{recv_info:?}") };
            Some((wc.status(), slot.len, info))
        };
        // A card can say in the first report that it will not fetch the payload, and then goes on
        // to write the request there.
        for (status, tag) in [(IBV_WC_TM_RNDV_INCOMPLETE, 1), (IBV_WC_SUCCESS, 2)] {
            let slot = Slot::new(Operation::TaggedReceive, 0, Held::Nothing);
            let (receive, info) = (pool.put(slot).ok().unwrap(), TagInfo { tag, context: 3 });
            let wr_id = receive.wr_id;
            assert_eq!(report(wr_id.to_operation(), IBV_WC_SUCCESS, None, true), None);
            assert_eq!(pool.is_deleting(receive), Some(false));
            assert_eq!(report(wr_id, status, Some(info), false), None);
            assert_eq!((pool.is_deleting(receive), pool.room()), (None, 0));
            assert_eq!(report(wr_id, IBV_WC_SUCCESS, None, true), Some((status, 32, info)));
            assert_eq!(report(wr_id, IBV_WC_SUCCESS, None, true), None);
        }
    }

    #[test]
    fn old_handle_does_not_name_a_receive_that_has_its_wr_id_again() {
        let pd = Device::open("soft0").unwrap().alloc_pd().unwrap();
        let (pool, _memory_owner) = Pool::tagged(&pd, 1).unwrap();
        let put = || pool.put(Slot::new(Operation::TaggedReceive, 0, Held::Nothing)).ok().unwrap();
        let old = put();
        pool.withdraw(old.wr_id).unwrap();
        lock(&pool.state).entries[0].position = pool.start;
        let new = put();
        assert_eq!(new.wr_id, old.wr_id);
        assert_eq!([old, new].map(|it| pool.is_deleting(it)), [None, Some(false)]);
    }
}
