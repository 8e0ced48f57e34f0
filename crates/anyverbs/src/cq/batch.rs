//! Polling a batch of completions as views, which leave receives in their slots.
#![allow(unsafe_code)]

use std::mem::{self, ManuallyDrop};
use std::ops::Deref;
use std::time::Duration;
use std::{fmt, ptr};

use super::{Completion, CompletionQueue, Metadata};
use crate::memory::{Binds, Held};
use crate::qp::Part;
use crate::raw::{Readers, Report, Wc};
use crate::slots::{Reader, Slot};
use crate::wr_id::WrId;
use crate::{Operation, RecvRequest, Result};

impl CompletionQueue {
    /// Takes the completions that the device has now, up to 32, to be read in place. This never
    /// blocks.
    ///
    /// It is the fast way to receive. A receive stays in its work queue with its buffers, and
    /// [`repost_recvs`](crate::QueuePair::repost_recvs) posts it again.
    ///
    /// ```
    /// # use anyverbs::*;
    /// # let device = Device::open_best()?;
    /// # let pd = device.alloc_pd()?;
    /// # let (client_cq, mut cq) = (device.create_cq(32)?, device.create_cq(32)?);
    /// # let (client, qp) = (pd.create_qp(&client_cq)?, pd.create_qp(&cq)?);
    /// # let (to_client, to_server) = (client.endpoint(), qp.endpoint());
    /// # let (mut client, mut qp) = (client.connect(&to_server)?, qp.connect(&to_client)?);
    /// qp.post_recvs(pd.alloc(16 * 256)?.into_chunks(256))?;
    /// client.post_sends([b"one", b"two"].map(SendRequest::send))?;
    ///
    /// let mut text = Vec::new();
    /// while text != b"onetwo" {
    ///     let mut batch = cq.poll_batch()?;
    ///     while let Some(completion) = batch.next() {
    ///         text.extend_from_slice(completion.bytes()?);
    ///     }
    ///     drop(batch);
    ///     qp.repost_recvs()?;
    /// }
    /// # Ok::<(), Error>(())
    /// ```
    #[inline(always)]
    #[doc(alias("ibv_poll_cq", "ibv_start_poll", "ibv_end_poll"))]
    pub fn poll_batch(&mut self) -> Result<CompletionBatch<'_>> {
        self.has_fetched()?;
        Ok(CompletionBatch::new(self))
    }

    /// Like [`poll_batch`](Self::poll_batch), but first [waits](Self::wait) up to `timeout` for the
    /// device to report something. The batch can be empty before then, since the success of a
    /// [quiet](crate::SendRequest::quiet) request is not shown.
    #[inline]
    pub fn wait_batch(&mut self, timeout: Duration) -> Result<CompletionBatch<'_>> {
        self.wait_for(timeout, |cq| Ok(cq.has_fetched()?.then_some(())))?;
        Ok(CompletionBatch::new(self))
    }
}

/// The completions of one [poll](CompletionQueue::poll_batch). Those that are not read stay in the
/// queue.
///
/// Drop it before [reposting](crate::QueuePair::repost_recvs) the receives that it has shown. If it
/// is leaked instead, the next poll may show some of them again.
#[must_use = "completions that are not read stay in the queue"]
pub struct CompletionBatch<'cq> {
    cq: &'cq mut CompletionQueue,
    run: Run,
}

/// Fetched CQEs that are read for as long as they name consecutive receives of one ring, from its
/// oldest on.
///
/// Reading them changes only this value. The ring and the queue learn of it in `finish`, when no
/// view is left, so that a receive cannot be reposted while its bytes are borrowed.
struct Run {
    /// Both are null if there is no run.
    next: *const Wc,
    /// There are enough CQEs, and enough receives in flight, to go on until here.
    end: *const Wc,
    /// The receive that `next` must name.
    wr_id: WrId,
    slots: Reader,
    qp_num: u32,
}

/// What the queue holds for the latest view. So a view needs no destructor, and stays in registers.
#[derive(Default)]
pub(super) struct Viewed {
    /// The memory of a request that is not in a run.
    memory: Option<Held>,
    /// For a pooled receive that can be reposted: the pool's index, its part and its `user_data`.
    pool: Option<(usize, Part, u64)>,
    /// Those of a run. They are empty unless the queue has extras.
    metadata: Metadata,
}

impl Run {
    const NONE: Self = Self {
        next: ptr::null(),
        end: ptr::null(),
        wr_id: WrId(0),
        slots: Reader::NONE,
        qp_num: 0,
    };

    /// Starts at the queue's next CQE, whose `wr_id` is `first`, if that is its ring's oldest.
    #[inline(always)]
    fn start(cq: &mut CompletionQueue, first: WrId) -> Option<Self> {
        let (slots, qp_num) = cq.queues.ring(first.ring())?;
        let (slots, mut most) = slots.read_from(first)?;
        let fetched = &cq.fetched[cq.taken..];
        if cq.queues.readers.has_extras {
            (cq.viewed.metadata, most) = (cq.queues.metadata(&fetched[0], &cq.device), 1);
        }
        let next = fetched.as_ptr();
        Some(Self {
            next,
            end: next.wrapping_add(most.min(fetched.len())),
            wr_id: first,
            slots,
            qp_num,
        })
    }

    /// Whether it goes on with a receive that succeeded and invalidated no key.
    #[inline(always)]
    fn has_plain(&self, readers: Readers) -> bool {
        // SAFETY: the CQEs before `end` are fetched, and the batch that has this run borrows them.
        self.next != self.end && unsafe { &*self.next }.is_plain_receive(self.wr_id, readers)
    }

    /// Passes the next receive, and describes it as `report` says.
    ///
    /// # Safety
    /// The next CQE names `wr_id`, and lies before `end`.
    #[inline(always)]
    unsafe fn view(&mut self, report: Report, cq: &CompletionQueue) -> ManuallyDrop<Completion> {
        // SAFETY: the receive is in flight until `finish`, and its slot owns the memory until then.
        // A view never drops this copy or lends it mutably.
        let (user_data, held) = unsafe {
            let slot = self.slots.slot(self.wr_id);
            (slot.user_data, ptr::read(&slot.held))
        };
        (self.next, self.wr_id) = (self.next.wrapping_add(1), self.wr_id.plus(1));
        let slot = Slot::new(Operation::Receive, user_data, held);
        ManuallyDrop::new(
            Completion::describe(slot, report, self.qp_num, &cq.device).with(cq.viewed.metadata),
        )
    }
}

/// Puts away what has been viewed: the current run's receives before `next`, or else one request.
///
/// # Safety
/// `next` is null, or lies in the current run or at its end. No view is left.
#[inline(always)]
unsafe fn finish(cq: &mut CompletionQueue, next: *const Wc) {
    if next.is_null() {
        if cq.viewed.memory.is_some() {
            release(cq);
        }
        return;
    }
    // SAFETY: the run begins at the CQE `taken`, and names receives that are in flight in an
    // adopted ring, with which the device is done.
    unsafe {
        let first = cq.fetched.as_ptr().add(cq.taken);
        let count = next.offset_from_unsigned(first);
        cq.queues.ring((*first).wr_id().ring()).unwrap_unchecked().0.keep(count);
        cq.taken += count;
    }
}

/// The same as one call, which keeps the batch's destructor small enough to be inlined everywhere.
#[inline(never)]
unsafe fn finish_batch(cq: &mut CompletionQueue, next: *const Wc) {
    // SAFETY: this function has the same conditions.
    unsafe { finish(cq, next) }
}

/// Drops the memory of the latest view, or gives it to its pool.
#[inline(never)]
fn release(cq: &mut CompletionQueue) {
    if let (Some(held), Some((pool, part, user_data))) =
        (cq.viewed.memory.take(), cq.viewed.pool.take())
        && let Some(pool) = cq.queues.pool(pool)
    {
        pool.keep(RecvRequest { part, held, user_data });
    }
}

/// Takes the receive that the next CQE names out of its pool, to be completed next. Returns the
/// pool's index and the receive's part, if it can be reposted. If the CQE frees no receive, skips
/// it.
#[inline(never)]
fn unpool(cq: &mut CompletionQueue) -> Option<Option<(usize, Part)>> {
    let wc = &mut cq.fetched[cq.taken];
    let pool = wc.wr_id().pool();
    let part = cq.queues.unpool(wc, &cq.device);
    cq.taken += usize::from(part.is_none());
    Some(pool.zip(part?))
}

impl<'cq> CompletionBatch<'cq> {
    #[inline(always)]
    pub(crate) fn new(cq: &'cq mut CompletionQueue) -> Self {
        Self { cq, run: Run::NONE }
    }

    /// The next completion. It borrows the batch, so this is not an `Iterator`.
    #[inline(always)]
    #[allow(clippy::should_implement_trait)]
    #[doc(alias = "ibv_next_poll")]
    pub fn next(&mut self) -> Option<CompletionRef<'_>> {
        let (cq, run) = (&mut *self.cq, &mut self.run);
        if !run.has_plain(cq.queues.readers) {
            // SAFETY: `next` is the run's, and every view borrowed the batch.
            unsafe { finish(cq, mem::replace(run, Run::NONE).next) };
            loop {
                let wr_id = cq.fetched.get(cq.taken)?.wr_id();
                if wr_id.is_receive()
                    && let Some(started) = Run::start(cq, wr_id)
                {
                    *run = started;
                    if run.has_plain(cq.queues.readers) {
                        break;
                    }
                    crate::cold_path();
                    let report = cq.fetched[cq.taken].report(cq.queues.readers);
                    if let Some(rkey) = report.invalidated {
                        Binds::invalidated(&cq.device, rkey);
                    }
                    // SAFETY: a new run has at least the CQE that it was started for.
                    let completion = unsafe { run.view(report, cq) };
                    return Some(CompletionRef { completion, cq, run });
                }
                let Some(pool) = (if wr_id.is_pooled() { unpool(cq) } else { Some(None) }) else {
                    continue;
                };
                let Some(completion) = cq.complete_next() else { continue };
                let completion = ManuallyDrop::new(completion);
                if !matches!(completion.held(), Held::Nothing) || pool.is_some() {
                    cq.viewed.pool = pool.map(|(pool, part)| (pool, part, completion.user_data()));
                    // SAFETY: the queue owns the memory from here on, and the view only borrows it.
                    // `finish` left nothing here to drop.
                    unsafe {
                        ptr::write(&mut cq.viewed.memory, Some(ptr::read(completion.held())))
                    };
                }
                return Some(CompletionRef { completion, cq, run });
            }
        }
        // SAFETY: `has_plain` has checked the next CQE.
        let completion = unsafe { run.view((*run.next).received(), cq) };
        Some(CompletionRef { completion, cq, run })
    }
}

impl Drop for CompletionBatch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: `next` is the run's, and every view borrowed the batch.
        unsafe { finish_batch(self.cq, self.run.next) }
    }
}

impl fmt::Debug for CompletionBatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionBatch").field("cq", &self.cq).finish_non_exhaustive()
    }
}

/// A view of a finished request. It dereferences to a [`Completion`], whose
/// [`bytes`](Completion::bytes) are a receive's message.
///
/// Afterwards a receive waits in its queue to be [reposted](crate::QueuePair::repost_recvs), even
/// one that failed. The buffers of a send request or a tagged receive are dropped.
/// [`into_owned`](Self::into_owned) takes the buffers instead.
#[must_use = "the request may have failed"]
pub struct CompletionRef<'batch> {
    /// Its memory is a copy of what the run's slot or [`Viewed`] owns.
    completion: ManuallyDrop<Completion>,
    cq: &'batch mut CompletionQueue,
    run: &'batch mut Run,
}

impl CompletionRef<'_> {
    /// Takes the request out of its queue with its buffers, as [`poll`](CompletionQueue::poll)
    /// would have. It will not be reposted.
    #[inline(always)]
    pub fn into_owned(self) -> Completion {
        let Self { mut completion, cq, run } = self;
        let next = mem::replace(run, Run::NONE).next;
        let held = if next.is_null() {
            cq.viewed.memory.take().unwrap_or(Held::Nothing)
        } else {
            // SAFETY: this view's CQE is the one before `next`, and the earlier views are gone.
            unsafe { finish(cq, next.sub(1)) };
            let wr_id = cq.fetched[cq.taken].wr_id();
            cq.taken += 1;
            let slot =
                cq.queues.ring(wr_id.ring()).and_then(|(slots, _)| slots.take_through(wr_id));
            slot.expect("a viewed receive is in flight").0.held
        };
        completion.adopt(held);
        ManuallyDrop::into_inner(completion)
    }
}

impl Deref for CompletionRef<'_> {
    type Target = Completion;

    #[inline(always)]
    fn deref(&self) -> &Completion {
        &self.completion
    }
}

impl fmt::Debug for CompletionRef<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Completion::fmt(self, f)
    }
}
