//! One message at a time.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::Result;
use anyverbs::{Operation, SendRequest};

use super::case::Op;
use super::rig::{Patience, RECV_DEPTH, Rig, Role, SEND_DEPTH};

/// One trip in this many is timed by itself, since reading the clock costs a good part of one.
pub(super) const SAMPLING: u64 = 16;

/// Times trips from post to post, reading the clock while the message is under way.
struct Stopwatch<'a> {
    trips: std::slice::IterMut<'a, Duration>,
    last: Instant,
}

impl Stopwatch<'_> {
    #[inline(always)]
    fn lap(&mut self, trip: u64) {
        if trip % SAMPLING < 2 && self.trips.len() > 0 {
            self.read(trip);
        }
    }

    #[inline(never)]
    fn read(&mut self, trip: u64) {
        let now = Instant::now();
        if trip % SAMPLING == 1
            && let Some(time) = self.trips.next()
        {
            *time = now - self.last;
        }
        self.last = now;
    }
}

impl Rig {
    pub(super) fn latency(&mut self, count: u64, trips: &mut [Duration]) -> Result<()> {
        let mut watch = Stopwatch { trips: trips.iter_mut(), last: Instant::now() };
        match (self.case.op, self.role) {
            (Op::Send, _) => self.send_ping_pong(count, &mut watch)?,
            (Op::Write, _) => self.write_ping_pong(count, &mut watch)?,
            (_, Role::Leader) => self.fetch_singly(count, &mut watch)?,
            (_, Role::Follower) => {}
        }
        watch.lap(count);
        Ok(())
    }

    #[inline(never)]
    fn send_ping_pong(&mut self, count: u64, watch: &mut Stopwatch) -> Result<()> {
        let mut unposted = count.saturating_sub(RECV_DEPTH as u64);
        for trip in 0..count {
            if self.role == Role::Follower {
                self.await_message()?;
            }
            if self.is_inline {
                self.qp.post_send(SendRequest::send(&self.message[..]))?;
            } else {
                self.qp.post_send(SendRequest::send(self.source.range(..)))?;
            }
            if trip > 0 {
                watch.lap(trip);
                self.replenish(&mut unposted)?;
            }
            if self.role == Role::Leader {
                self.await_message()?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn await_message(&mut self) -> Result<()> {
        loop {
            let completion = self.next()?;
            let is_message = completion.operation() == Operation::Receive;
            self.recycle(completion, is_message && self.receives_into_spares())?;
            if is_message {
                return Ok(());
            }
        }
    }

    /// Each side watches the last byte of its memory, which the other changes with every WRITE.
    #[inline(never)]
    fn write_ping_pong(&mut self, count: u64, watch: &mut Stopwatch) -> Result<()> {
        let last = self.case.size - 1;
        for trip in 0..count {
            let mark = (trip % 255) as u8 + 1;
            self.message[last] = mark;
            if self.role == Role::Follower {
                self.await_mark(mark)?;
            }
            if self.is_inline {
                self.qp.post_send(SendRequest::write(&self.message[..], self.remote))?;
            } else {
                self.source.write_at(last, &[mark]);
                self.qp.post_send(SendRequest::write(self.source.range(..), self.remote))?;
            }
            if trip > 0 {
                watch.lap(trip);
            }
            if let Some(completion) = self.cq.poll()? {
                completion.result()?;
            }
            while self.qp.send_room() < SEND_DEPTH / 2 {
                self.next()?.result()?;
            }
            if self.role == Role::Leader {
                self.await_mark(mark)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn await_mark(&self, mark: u8) -> Result<()> {
        let (word, mut patience) =
            (self.landing.atomic_u64(self.landing.len() - 8), Patience::default());
        while word.load(Ordering::Acquire).to_ne_bytes()[7] != mark {
            patience.spend()?;
        }
        Ok(())
    }

    #[inline(never)]
    fn fetch_singly(&mut self, count: u64, watch: &mut Stopwatch) -> Result<()> {
        for trip in 0..count {
            self.post_batch(1)?;
            if trip > 0 {
                watch.lap(trip);
            }
            let completion = self.next()?;
            self.recycle(completion, self.case.op == Op::Atomic)?;
        }
        Ok(())
    }
}
