//! Pools of posted receives, for the queues whose receives do not fit a ring of slots.
//!
//! Those of a shared receive queue are posted and completed on any thread, in any order. A
//! datagram's needs room for a header beside the user's buffers. A receive leaves the pool only by
//! its own `wr_id`, or once the queue has been reset or destroyed.

mod poster;
mod tagged;

use std::mem;
use std::sync::{Arc, LazyLock, Mutex};

pub(crate) use poster::PoolPoster;

use tagged::Progress;
pub(crate) use tagged::Tagged;

use crate::cq::RecvInfo;
use crate::datagram::header;
use crate::qp::Part;
use crate::raw::{Extras, Parent, Report, Wc};
use crate::slots::Slot;
use crate::sys::IBV_WC_WR_FLUSH_ERR;
use crate::wr_id::{Indices, WrId};
use crate::{Buffer, Completion, Device, Operation, ProtectionDomain, RecvRequest, Result, lock};

static INDICES: LazyLock<Mutex<Indices>> = LazyLock::new(Mutex::default);

pub(crate) struct Pool {
    pub(crate) index: usize,
    /// How far an entry's position moves with each use: a power of two, and at least the depth.
    stride: usize,
    /// Its first position. Those below are earlier pools', whose completions may still be unpolled.
    start: u64,
    /// No user's code runs under this lock, so no buffer is dropped under it.
    state: Mutex<State>,
}

struct State {
    entries: Vec<Entry>,
    vacant: Vec<usize>,
    /// The receives that were polled as views, and wait to be reposted.
    kept: Vec<RecvRequest>,
    /// How many receives have been posted.
    posted: u64,
    /// How many [operations](Pool::name_operation) have been named.
    operations: u64,
    /// Beyond every position that has been used.
    end: u64,
    is_closed: bool,
    /// One for each entry in a pool of tagged receives. Other pools leave this empty.
    tagged: Vec<Progress>,
}

struct Entry {
    position: u64,
    /// The receive, and how many were posted before it.
    receive: Option<(Slot, u64)>,
    /// The part of an exposed buffer that the receive offers.
    part: Part,
    /// Where a datagram's GRH lands. The device may write it while the entry has a receive.
    header: Option<Buffer>,
}

/// Frees the pool's memory when it is dropped, so the queue's C object keeps it.
struct MemoryOwner(Arc<Pool>);

impl Drop for MemoryOwner {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        let memory = (mem::take(&mut state.entries), mem::take(&mut state.kept));
        (state.vacant, state.is_closed) = (Vec::new(), true);
        drop(state);
        drop(memory);
    }
}

impl Pool {
    /// Returns the pool, and what must live for as long as the device can use its receives.
    fn new(pd: &ProtectionDomain, depth: u32, has_headers: bool) -> Result<(Arc<Self>, Parent)> {
        Self::with_stride(pd, depth as usize, depth.next_power_of_two() as usize, has_headers)
    }

    fn with_stride(
        pd: &ProtectionDomain,
        depth: usize,
        stride: usize,
        has_headers: bool,
    ) -> Result<(Arc<Self>, Parent)> {
        let mut headers = match has_headers && depth > 0 {
            true => pd.alloc(depth * header::LEN)?.into_chunks(header::LEN).into_iter(),
            false => Default::default(),
        };
        let (index, start) = lock(&INDICES).take();
        let start = start.next_multiple_of(stride as u64);
        let entry =
            |position| Entry { position, receive: None, part: (0, 0), header: headers.next() };
        let state = Mutex::new(State {
            entries: (start..).take(depth).map(entry).collect(),
            vacant: (0..depth).rev().collect(),
            kept: Vec::new(),
            posted: 0,
            operations: 0,
            end: start,
            is_closed: false,
            tagged: Vec::new(),
        });
        let pool = Arc::new(Self { index, stride, start, state });
        Ok((Arc::clone(&pool), Arc::new(MemoryOwner(pool))))
    }

    pub(crate) fn room(&self) -> usize {
        let state = lock(&self.state);
        state.vacant.len().saturating_sub(state.kept.len())
    }

    /// Keeps a completed receive until it is reposted. If the queue is gone, drops it.
    pub(crate) fn keep(&self, request: RecvRequest) {
        let mut state = lock(&self.state);
        if !state.is_closed {
            state.kept.push(request);
        }
    }

    /// Counts the kept receives as in flight without posting them. Their queue has been reset.
    pub(crate) fn requeue(&self) {
        let mut state = lock(&self.state);
        let count = state.kept.len().min(state.vacant.len());
        for RecvRequest { part, held, user_data } in Vec::from_iter(state.kept.drain(..count)) {
            self.insert(&mut state, Slot::new(Operation::Receive, user_data, held), part);
        }
    }

    /// The receives in flight, oldest first.
    pub(crate) fn in_flight(&self) -> Vec<WrId> {
        let named = |entry: &Entry| {
            Some((entry.receive.as_ref()?.1, WrId::pooled(self.index, entry.position)))
        };
        let mut receives: Vec<_> = lock(&self.state).entries.iter().filter_map(named).collect();
        receives.sort_by_key(|(order, _)| *order);
        receives.into_iter().map(|(_, wr_id)| wr_id).collect()
    }

    /// A `wr_id` for a tag-list operation whose completion frees nothing. The pool has no tagged
    /// receives.
    pub(crate) fn name_operation(&self) -> WrId {
        let mut state = lock(&self.state);
        let position = self.start + state.operations % (WrId::POSITIONS - self.start);
        (state.operations, state.end) = (state.operations + 1, state.end.max(position + 1));
        WrId::pooled(self.index, position).to_operation()
    }

    /// Whether its queue is gone.
    pub(crate) fn is_closed(&self) -> bool {
        lock(&self.state).is_closed
    }

    /// Puts a receive in a vacant entry, of which there must be one.
    fn insert<'a>(
        &self,
        state: &'a mut State,
        slot: Slot,
        offered: Part,
    ) -> (WrId, &'a Slot, Option<&'a Buffer>) {
        let Entry { position, receive, part, header } =
            &mut state.entries[state.vacant.pop().expect("there is room")];
        let stride = self.stride as u64;
        *part = offered;
        *position += stride;
        if *position >= WrId::POSITIONS {
            *position = self.start + *position % stride;
        }
        (state.posted, state.end) = (state.posted + 1, state.end.max(*position + stride));
        let (slot, _) = receive.insert((slot, state.posted));
        (WrId::pooled(self.index, *position), slot, header.as_ref())
    }

    /// The entry of the receive that `wr_id` names, if it is in flight.
    fn find(&self, state: &State, wr_id: WrId) -> Option<usize> {
        let at = wr_id.place(self.stride);
        let entry = state.entries.get(at)?;
        (entry.receive.is_some() && WrId::pooled(self.index, entry.position) == wr_id).then_some(at)
    }

    /// Takes that receive out.
    fn remove<'a>(&self, state: &'a mut State, wr_id: WrId) -> Option<(Slot, Option<&'a Buffer>)> {
        let at = self.find(state, wr_id)?;
        let entry = &mut state.entries[at];
        let (slot, _) = entry.receive.take()?;
        state.vacant.push(at);
        Some((slot, entry.header.as_ref()))
    }

    /// Takes out the receive that `wc` completes, unless that is stale or invented, or the device
    /// is not done with it. For a datagram it leaves the header out of `wc`'s length.
    ///
    /// Returns too the part that reposting it needs, except for a tagged receive.
    pub(crate) fn take(
        &self,
        wc: &mut Wc,
        extras: &[Extras],
        device: &Device,
    ) -> Option<(Slot, RecvInfo, Option<Part>)> {
        let mut state = lock(&self.state);
        let tagging = wc.extras(extras).and_then(|extras| extras.tagging);
        if !state.tagged.is_empty() {
            let (slot, recv_info) = self.take_tagged(&mut state, wc, tagging)?;
            return Some((slot, recv_info, None));
        }
        let part = state.entries.get(wc.wr_id().place(self.stride))?.part;
        let (mut slot, header) = self.remove(&mut state, wc.wr_id())?;
        if let Some(unexpected) = tagging.filter(|tagging| tagging.has_tag) {
            (slot.operation, slot.len) = (Operation::ReceiveUnexpected, unexpected.len);
            slot.held.fill(unexpected.len as usize);
        }
        let header_fields = header.and_then(|header| header::strip(header, wc, device));
        Some((slot, header_fields.map_or(RecvInfo::Plain, RecvInfo::Datagram), Some(part)))
    }

    /// Flushes every receive, oldest first. Their queue has been destroyed.
    pub(crate) fn flush(&self, device: &Device) -> Vec<Completion> {
        let mut state = lock(&self.state);
        let mut receives: Vec<_> =
            state.entries.iter_mut().flat_map(|it| it.receive.take()).collect();
        state.vacant = (0..state.entries.len()).rev().collect();
        receives.sort_by_key(|(_, order)| *order);
        let flushed = Report::bare(IBV_WC_WR_FLUSH_ERR);
        let kept =
            state.kept.drain(..).map(|it| Slot::new(Operation::Receive, it.user_data, it.held));
        let slots = receives.into_iter().map(|(slot, _)| slot).chain(kept);
        slots.map(|slot| Completion::new(slot, flushed, 0, device)).collect()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let end = lock(&self.state).end;
        lock(&INDICES).give_back(self.index, end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Held;

    fn post(pool: &Pool, user_data: u64) -> WrId {
        pool.insert(
            &mut lock(&pool.state),
            Slot::new(Operation::Receive, user_data, Held::Nothing),
            (0, 0),
        )
        .0
    }

    fn take(pool: &Pool, wr_id: WrId) -> Option<u64> {
        pool.remove(&mut lock(&pool.state), wr_id).map(|(slot, _)| slot.user_data)
    }

    #[test]
    fn only_its_own_completion_frees_a_receive() {
        let pd = Device::open("soft0").unwrap().alloc_pd().unwrap();
        let (pool, memory_owner) = Pool::new(&pd, 3, false).unwrap();
        let ids = [0, 1, 2].map(|user_data| post(&pool, user_data));
        assert_eq!(take(&pool, ids[1]), Some(1), "one out of order");
        assert_eq!(take(&pool, ids[1]), None, "a repeated one");
        let again = post(&pool, 3);
        assert_eq!(take(&pool, ids[1]), None, "a stale one, whose entry is in use again");
        assert_eq!(take(&pool, WrId::pooled(pool.index, 3)), None, "one beyond the entries");
        assert_eq!([take(&pool, again), take(&pool, ids[0])], [Some(3), Some(0)]);

        drop((pool, memory_owner));
        let (pool, _memory_owner) = Pool::new(&pd, 3, false).unwrap();
        let fresh = [4, 5, 6].map(|user_data| post(&pool, user_data));
        assert!(ids.iter().all(|id| !fresh.contains(id)), "those of an earlier pool");
    }

    #[test]
    fn names_of_operations_never_repeat_in_later_pools() {
        let pd = Device::open("soft0").unwrap().alloc_pd().unwrap();
        let mut names = std::collections::HashSet::new();
        for _ in 0..20 {
            let (pool, _memory_owner) = Pool::new(&pd, 4, false).unwrap();
            assert!((0..9).all(|_| names.insert(pool.name_operation())));
        }
    }

    #[test]
    fn positions_wrap_without_reaching_those_of_an_earlier_pool() {
        let pd = Device::open("soft0").unwrap().alloc_pd().unwrap();
        let (pool, _memory_owner) = Pool::new(&pd, 1, false).unwrap();
        lock(&pool.state).entries[0].position = WrId::POSITIONS - 1;
        assert_eq!(post(&pool, 0), WrId::pooled(pool.index, pool.start));

        let mut indices = Indices::default();
        let (index, _) = indices.take();
        indices.give_back(index, WrId::POSITIONS - 1);
        assert_ne!(indices.take().0, index, "an index with too few positions left");
    }
}
