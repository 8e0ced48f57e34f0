//! The least that telling another process costs: by a cache line, and by waking it.

use std::hint;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use anyverbs::pools::{Handle, HandleType, Location, Pool};
use anyverbs::{Device, Operation, SendRequest};
use rustix::event::{EventfdFlags, eventfd};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::Result;
use crate::pair::{Pair, Round};

/// Latency depends on which lines are used, so the trips go round this many pairs.
const PAIRS: usize = 64;
const WORDS_APART: usize = 16;
const WORDS_PER_PAIR: usize = 66 * WORDS_APART;

/// A word that goes back and forth. `step` is given one to pass on, or else awaits one.
struct PingPong<F> {
    step: F,
    is_leader: bool,
    word: u64,
    is_intact: bool,
}

impl<F: FnMut(Option<u64>) -> Result<u64>> Round for PingPong<F> {
    const STEP: u64 = 1;

    fn prepare(&mut self, word: u64) -> Result<()> {
        // An eventfd takes neither zero nor the greatest value.
        self.word = word >> 1;
        Ok(())
    }

    fn run(&mut self, count: u64) -> Result<()> {
        for word in (self.word + 1..).take(count as usize) {
            if self.is_leader {
                (self.step)(Some(word))?;
            }
            self.is_intact &= (self.step)(None)? == word;
            if !self.is_leader {
                (self.step)(Some(word))?;
            }
        }
        Ok(())
    }

    fn has_received(&self, _: u64) -> bool {
        self.is_intact
    }
}

/// Nanoseconds for half a round trip.
fn ping_pong(pair: &Pair, step: impl FnMut(Option<u64>) -> Result<u64>) -> Result<f64> {
    let mut ping_pong = PingPong { step, is_leader: pair.is_leader(), word: 0, is_intact: true };
    Ok(0.5e9 / pair.pace(&mut ping_pong)?)
}

pub(crate) fn cache_line(pair: &Pair) -> Result<f64> {
    let len = PAIRS * WORDS_PER_PAIR;
    let memory = if pair.is_leader() {
        let pool = Pool::new(Location::Host, 8 * len, HandleType::PosixFileDescriptor)?;
        let memory = pool.alloc(8 * len)?;
        memory.export()?.send(&pair.socket)?;
        memory
    } else {
        Handle::recv(&pair.socket)?.import()?
    };
    // SAFETY: the allocation is aligned and outlives the slice, and both sides use only atomics.
    let words = unsafe { std::slice::from_raw_parts(memory.as_ptr().cast::<AtomicU64>(), len) };
    let (side, mut steps, mut seen) = (usize::from(pair.is_leader()), 0, [0; PAIRS]);
    ping_pong(pair, |word| {
        let place = steps / 2 % PAIRS;
        let line = |side: usize| &words[place * WORDS_PER_PAIR + side * WORDS_APART];
        steps += 1;
        if let Some(word) = word {
            line(side).store(word, Release);
            return Ok(word);
        }
        let (theirs, before) = (line(1 - side), seen[place]);
        while seen[place] == before {
            seen[place] = hint::black_box(theirs).load(Acquire);
        }
        Ok(seen[place])
    })
}

pub(crate) fn eventfds(pair: &Pair) -> Result<f64> {
    let ours = eventfd(0, EventfdFlags::CLOEXEC)?;
    let pid = Pid::from_raw(pair.swap(std::process::id().into())?.try_into()?).ok_or("no pid")?;
    let fd = pair.swap(ours.as_raw_fd().try_into()?)?.try_into()?;
    let theirs: OwnedFd =
        pidfd_getfd(pidfd_open(pid, PidfdFlags::empty())?, fd, PidfdGetfdFlags::empty())?;
    ping_pong(pair, |word| {
        let mut bytes = word.unwrap_or(0).to_ne_bytes();
        match word {
            Some(_) => rustix::io::write(&theirs, &bytes)?,
            None => rustix::io::read(&ours, &mut bytes)?,
        };
        Ok(u64::from_ne_bytes(bytes))
    })
}

/// SENDs between sides that never spin: each sleeps until its channel has an event.
pub(crate) fn completion_events(pair: &Pair) -> Result<f64> {
    let device = Device::open("soft0")?;
    let (pd, mut cq) = (device.alloc_pd()?, device.create_cq(256)?);
    let mut qp = pd.qp_builder(&cq).max_send_wr(128).build()?.connect_via(&pair.socket)?;
    qp.post_recvs([pd.alloc(8)?, pd.alloc(8)?])?;
    let (channel, mut sent) = (cq.channel(), 0);
    cq.arm()?;
    ping_pong(pair, |word| {
        if let Some(word) = word {
            sent += 1;
            qp.post_send(SendRequest::send(word.to_ne_bytes()).quiet(sent % 64 != 0))?;
            return Ok(word);
        }
        loop {
            match cq.poll()? {
                Some(completion) if completion.operation() == Operation::Receive => {
                    let buffer = completion.into_buffer()?;
                    let word = u64::from_ne_bytes(buffer[..].try_into()?);
                    qp.post_recv(buffer)?;
                    return Ok(word);
                }
                Some(completion) => drop(completion.result()?),
                None => {
                    channel.next_event(Duration::from_secs(10))?.ok_or("no event in 10 s")?;
                    cq.arm()?;
                }
            }
        }
    })
}
