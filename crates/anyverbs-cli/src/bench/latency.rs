//! One message at a time, on the queue pairs in turn.

use anyhow::Result;
use anyverbs::SendRequest;

use super::case::Op;
use super::rig::{Rig, Role};
use super::spin::Spin;

/// Times each trip where `ucx_perftest` does, so that the two compare: both sides read the
/// processor's counter once a trip, and the leader does so between the reply and its next post.
pub(super) struct Stopwatch {
    clock: quanta::Clock,
    last: u64,
    /// The latest trips' lengths, in ticks.
    trips: Vec<u64>,
    next: usize,
}

impl Stopwatch {
    pub(super) fn new(trips: u64) -> Self {
        // Not zeros, which would leave the page faults to the timed loop.
        let trips = vec![u64::MAX; trips.min(1 << 22) as usize];
        Self { clock: quanta::Clock::new(), last: 0, trips, next: 0 }
    }

    #[inline(always)]
    fn lap(&mut self) {
        let now = self.clock.raw();
        self.trips[self.next] = now.wrapping_sub(std::mem::replace(&mut self.last, now));
        self.next = if self.next + 1 < self.trips.len() { self.next + 1 } else { 0 };
    }

    pub(super) fn into_trips(self) -> Vec<std::time::Duration> {
        self.trips.iter().map(|&ticks| self.clock.delta(0, ticks)).collect()
    }
}

impl Rig {
    pub(super) fn latency(&mut self, count: u64, watch: &mut Stopwatch) -> Result<()> {
        watch.last = watch.clock.raw();
        match (self.case.op, self.role) {
            (Op::Send, _) => self.send_ping_pong(count, watch),
            (Op::Write | Op::Pages, _) => self.write_ping_pong(count, watch),
            (Op::Read, Role::Leader) => self.read_singly(count, watch),
            (Op::Atomic, Role::Leader) => self.add_singly(count, watch),
            (_, Role::Follower) => Ok(()),
        }
    }

    /// For each trip, how many are left with it, and its queue pair.
    fn trips(&self, count: u64) -> impl Iterator<Item = (u64, usize)> + use<> {
        (0..count).rev().map(|after| after + 1).zip((0..self.qps.len()).cycle())
    }

    #[inline(never)]
    fn send_ping_pong(&mut self, count: u64, watch: &mut Stopwatch) -> Result<()> {
        let is_leader = self.role == Role::Leader;
        for (left, index) in self.trips(count) {
            if !is_leader {
                self.await_message(left)?;
            }
            // Each queue pair's last request is reported, so that the round knows when it is over.
            let is_quiet = left > self.qps.len() as u64;
            let qp = &mut self.qps[index];
            if self.is_inline {
                qp.post_send(SendRequest::send(&self.message[..]).quiet(is_quiet))?;
            } else {
                qp.post_send(SendRequest::send(self.source.range(0..)))?;
            }
            if !is_leader {
                watch.lap();
            }
            qp.repost_recvs()?;
            if self.recv_cq.is_some() {
                self.poll_sends()?;
                self.await_room(index, 1)?;
            }
            if is_leader {
                self.await_message(left)?;
                watch.lap();
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn await_message(&mut self, left: u64) -> Result<()> {
        let mut spin = Spin::default();
        while self.poll_messages(left)? == 0 {
            spin.again()?;
        }
        Ok(())
    }

    /// Each side watches the last byte of its memory, which the other changes with every WRITE.
    #[inline(never)]
    fn write_ping_pong(&mut self, count: u64, watch: &mut Stopwatch) -> Result<()> {
        let (last, is_leader) = (self.case.size - 1, self.role == Role::Leader);
        let mark_of = |left: u64| (left % 255) as u8 + 1;
        self.message[last] = mark_of(count);
        for (left, index) in self.trips(count) {
            let mark = self.message[last];
            if !is_leader {
                self.await_mark(mark)?;
            }
            let is_quiet = left > self.qps.len() as u64;
            let qp = &mut self.qps[index];
            if self.is_inline {
                qp.post_send(SendRequest::write(&self.message[..], self.remote).quiet(is_quiet))?;
            } else {
                self.source.write(last, &[mark])?;
                qp.post_send(SendRequest::write(self.source.range(0..), self.remote))?;
            }
            if !is_leader {
                watch.lap();
            }
            if left > 1 {
                self.message[last] = mark_of(left - 1);
            }
            self.await_room(index, self.send_depth / 4)?;
            if is_leader {
                self.await_mark(mark)?;
                watch.lap();
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn await_mark(&mut self, mark: u8) -> Result<()> {
        let (word, mut spin) = (self.landing.last_word(), Spin::default());
        while word.load()?.to_ne_bytes()[7] != mark {
            if self.is_networked {
                self.cq.poll()?.map(|completion| completion.result()).transpose()?;
            }
            spin.again()?;
        }
        Ok(())
    }

    #[inline(never)]
    fn read_singly(&mut self, count: u64, watch: &mut Stopwatch) -> Result<()> {
        for (_, index) in self.trips(count) {
            let request = SendRequest::read(self.landing_range(), self.remote);
            self.qps[index].post_send(request)?;
            self.next()?.result()?;
            watch.lap();
        }
        Ok(())
    }

    #[inline(never)]
    fn add_singly(&mut self, count: u64, watch: &mut Stopwatch) -> Result<()> {
        let mut result = self.results.pop().expect("a round begins with every buffer at hand");
        for (_, index) in self.trips(count) {
            self.qps[index].post_send(SendRequest::fetch_add(result, self.remote, 1))?;
            result = self.next()?.into_buffer()?;
            watch.lap();
        }
        self.results.push(result);
        Ok(())
    }
}
