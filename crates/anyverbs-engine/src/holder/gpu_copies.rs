//! Copies between two GPUs on one host, which take no rail.
//!
//! The side that receives the bytes imports the other's pool and copies, so nothing lands in a
//! memory but by its own process's doing. Whatever prevents that leaves the bytes to the rails.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, OnceLock, Weak};

use anyverbs::pools::Allocation;
use tokio::runtime;
use tokio::sync::Notify;

use super::job::{Returns, Slice, Unposted};
use crate::control::message::{Direction, JobId, Offer, Request};
use crate::control::{Wire, handles};
use crate::region::{Importer, Region};
use crate::ticket::Proof;
use crate::{Error, Result};

/// A slice is short, as the owner answers nobody else while it copies.
const MAX_SLICE: usize = 64 << 20;
const MAX_SEGMENTS: usize = 256;
const MAX_IN_FLIGHT: usize = 2;

/// Unset while the import is under way.
type Import<T> = Arc<OnceLock<Result<T, String>>>;

pub(super) struct GpuCopies {
    runtime: runtime::Handle,
    task: Arc<Notify>,
    /// Our memories that the owner has been offered.
    offered: HashMap<u64, (Weak<Region>, Import<()>)>,
    /// The owner's memories, each with the ticket by which it was asked for until it is offered.
    imported: HashMap<u64, (Option<Proof>, Import<Allocation>)>,
    /// What the owner is copying, and from which memory.
    in_flight: VecDeque<(Slice, u64)>,
    pub(super) bytes: u64,
    pub(super) why_not: Option<String>,
}

pub(super) enum Copied {
    /// A slice has been taken that ends here.
    Until(usize),
    Later,
    Never,
}

impl GpuCopies {
    pub(super) fn new(runtime: &runtime::Handle, task: &Arc<Notify>) -> Self {
        Self {
            runtime: runtime.clone(),
            task: task.clone(),
            offered: HashMap::new(),
            imported: HashMap::new(),
            in_flight: VecDeque::new(),
            bytes: 0,
            why_not: None,
        }
    }

    pub(super) fn post(
        &mut self,
        unposted: &Unposted,
        wire: &Arc<Wire>,
        returns: &mut Returns,
    ) -> Copied {
        let copied = match unposted.direction {
            _ if !(unposted.region.is_on_gpu() && unposted.grant.is_on_gpu) => {
                return Copied::Never;
            }
            Direction::Write => self.write(unposted, wire),
            Direction::Read => self.read(unposted, wire, returns),
        };
        copied.unwrap_or_else(|why| {
            if self.why_not.as_ref() != Some(&why) {
                tracing::info!(why, "bytes between two GPUs go on the rails");
                self.why_not = Some(why);
            }
            Copied::Never
        })
    }

    fn write(&mut self, unposted: &Unposted, wire: &Arc<Wire>) -> Result<Copied, String> {
        let region = unposted.region;
        let Some((_, import)) = self.offered.get(&region.id) else {
            self.offered.retain(|_, (region, _)| region.strong_count() > 0);
            self.offered.insert(region.id, (Arc::downgrade(region), Import::default()));
            wire.send(&Request::Offer(region.offer(&self.runtime, wire, Importer::Owner)));
            return Ok(Copied::Later);
        };
        if import.get().cloned().transpose()?.is_none() || self.in_flight.len() == MAX_IN_FLIGHT {
            return Ok(Copied::Later);
        }
        let (slice, pieces) = next_slice(unposted);
        let end = slice.range.end;
        wire.send(&Request::Copy { proof: slice.job.proof, source: region.id, pieces });
        self.in_flight.push_back((slice, region.id));
        Ok(Copied::Until(end))
    }

    fn read(
        &mut self,
        unposted: &Unposted,
        wire: &Wire,
        returns: &mut Returns,
    ) -> Result<Copied, String> {
        let (_, import) = self.imported.entry(unposted.grant.memory).or_insert_with(|| {
            wire.send(&Request::Export(unposted.job.proof));
            (Some(unposted.job.proof), Import::default())
        });
        let Some(source) = import.get() else { return Ok(Copied::Later) };
        let (source, (slice, pieces)) =
            (source.as_ref().map_err(String::clone)?, next_slice(unposted));
        if let Err(error) = unposted.region.allocation.copy_from(source, &pieces) {
            let failed = Arc::new(Err(error.to_string()).into());
            handles::release(&self.runtime, std::mem::replace(import, failed));
            return Err(error.to_string());
        }
        let end = slice.range.end;
        self.bytes += slice.range.len() as u64;
        returns.push((slice, Ok(())));
        Ok(Copied::Until(end))
    }

    pub(super) fn on_imported(&mut self, memory: u64, result: Result<(), String>) {
        self.offered.get(&memory).map(|(_, import)| import.set(result));
    }

    pub(super) fn on_copied(
        &mut self,
        result: Result<(), String>,
        returns: &mut Returns,
    ) -> Result<()> {
        let (slice, source) = self
            .in_flight
            .pop_front()
            .ok_or_else(|| Error::protocol("the peer has copied unasked"))?;
        self.bytes += if result.is_ok() { slice.range.len() as u64 } else { 0 };
        returns.push((slice, result.as_ref().copied().map_err(|_| None)));
        if result.is_err() {
            self.offered.entry(source).and_modify(|(_, import)| *import = Arc::new(result.into()));
        }
        Ok(())
    }

    pub(super) fn on_offer(&mut self, offer: Offer) {
        if let Some((asked @ Some(_), import)) = self.imported.get_mut(&offer.memory) {
            let (import, task) = (import.clone(), self.task.clone());
            *asked = None;
            self.runtime.spawn(async move {
                let _ = import.set(handles::import(offer).await);
                task.notify_one();
            });
        }
    }

    /// No offer comes for a ticket after its revocation, so another job must ask again.
    pub(super) fn on_revoke(&mut self, proof: Proof) {
        self.imported.retain(|_, (asked, _)| *asked != Some(proof));
    }

    pub(super) fn on_forget(&mut self, memory: u64) {
        handles::release(&self.runtime, self.imported.remove(&memory));
    }

    pub(super) fn has_slices(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub(super) fn has_slice_of(&self, job: JobId) -> bool {
        self.in_flight.iter().any(|(slice, _)| slice.job == job)
    }

    pub(super) fn reset(&mut self, returns: &mut Returns) {
        returns.extend(self.in_flight.drain(..).map(|(slice, _)| (slice, Err(None))));
        self.offered.clear();
        if !self.imported.is_empty() {
            handles::release(&self.runtime, std::mem::take(&mut self.imported));
        }
    }
}

/// With its pieces, as the offset of the source, that of the target, and the length.
fn next_slice(unposted: &Unposted) -> (Slice, Vec<(usize, usize, usize)>) {
    let (no_boundaries, mut segments) = ([1 << (usize::BITS - 1); 2], Vec::new());
    let slice = unposted.slice((MAX_SLICE, MAX_SEGMENTS), no_boundaries, &mut segments);
    let pieces = segments.into_iter().map(|it| match unposted.direction {
        Direction::Write => (it.local, it.remote, it.len),
        Direction::Read => (it.remote, it.local, it.len),
    });
    (slice, pieces.collect())
}
