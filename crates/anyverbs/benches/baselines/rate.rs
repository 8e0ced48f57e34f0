//! The message-rate loop, written once for both ways to post and poll.

use std::sync::atomic::Ordering;
use std::time::Instant;

use anyverbs::{
    Access, Api, Buffer, CompletionQueue, DeviceOptions, ExposedBuffer, QueuePair, RemoteMemory,
};

use crate::Result;
use crate::pair::{Pair, Round};

/// How many requests are posted at once. Of sends, only the last is signaled.
pub(crate) const LIST: usize = 16;
/// The most completions that a poll takes, as in the safe API.
pub(crate) const POLL: usize = 32;
const SEND_DEPTH: u64 = 128;
pub(crate) const RECV_DEPTH: usize = 512;
/// The size of a receive's buffer: a cache line.
pub(crate) const SLOT: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Op {
    Send,
    Write,
}

pub(crate) struct Connection {
    pub(crate) qp: QueuePair,
    pub(crate) cq: CompletionQueue,
    pub(crate) remote: RemoteMemory,
}

/// A way to post and poll.
pub(crate) trait Verbs {
    /// `slots` has room for every receive.
    fn new(connection: Connection, slots: Buffer) -> Self;
    /// Is told what the round's lists will be, before it is timed.
    fn prepare_sends(&mut self, _op: Op, _message: &[u8; 8]) -> Result<()> {
        Ok(())
    }
    /// Posts a list of inline requests.
    fn post_sends(&mut self, op: Op, message: &[u8; 8]) -> Result<()>;
    /// Posts a receive for every slot.
    fn post_all_receives(&mut self) -> Result<()>;
    /// Posts again some of the receives that have completed, and says how many.
    fn repost_receives(&mut self) -> Result<u64>;
    /// Polls once, and says how many sends that retired.
    fn poll_sends(&mut self) -> Result<u64>;
    /// Polls once, and says how many messages that brought. At most `reposted` of their receives
    /// are to be posted again.
    fn poll_receives(&mut self, reposted: u64) -> Result<u64>;
    /// Whether every slot holds `message`. No receive may be outstanding.
    fn all_slots_hold(&self, message: &[u8; 8]) -> bool;
}

struct Stream<V> {
    verbs: V,
    op: Op,
    is_sender: bool,
    message: [u8; 8],
    landing: ExposedBuffer,
}

/// Millions of 8-byte messages a second.
pub(crate) fn measure<V: Verbs>(pair: &Pair, op: Op) -> Result<f64> {
    let device = DeviceOptions::new().name("soft0").api(Api::Classic).open()?;
    let pd = device.alloc_pd()?;
    let cq = device.create_cq(SEND_DEPTH as u32 + RECV_DEPTH as u32)?;
    let builder = pd.qp_builder(&cq).max_send_wr(SEND_DEPTH as u32).max_recv_wr(RECV_DEPTH as u32);
    let qp = builder.build()?.connect_via(&pair.socket)?;
    let landing = pd.alloc(8)?.expose(Access::WRITE)?;
    let ours = landing.remote();
    let remote =
        RemoteMemory::new(pair.swap(ours.addr())?, 8, pair.swap(ours.rkey().into())? as u32);
    let verbs = V::new(Connection { qp, cq, remote }, pd.alloc(RECV_DEPTH * SLOT)?);
    let mut stream = Stream { verbs, op, is_sender: pair.is_leader(), message: [0; 8], landing };
    Ok(pair.pace(&mut stream)? / 1e6)
}

impl<V: Verbs> Stream<V> {
    #[inline(never)]
    fn produce(&mut self, count: u64) -> Result<()> {
        let (mut posted, mut retired) = (0, 0);
        while retired < count {
            if posted < count && posted - retired + LIST as u64 <= SEND_DEPTH {
                self.verbs.post_sends(self.op, &self.message)?;
                posted += LIST as u64;
            } else {
                retired += spin(|| self.verbs.poll_sends())?;
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn consume(&mut self, count: u64) -> Result<()> {
        let (mut posted, mut received) = (RECV_DEPTH as u64, 0);
        while received < count {
            let reposted = (count - RECV_DEPTH as u64).saturating_sub(received);
            received += spin(|| self.verbs.poll_receives(reposted))?;
            while posted < count && posted - received <= (RECV_DEPTH - LIST) as u64 {
                posted += self.verbs.repost_receives()?;
            }
        }
        Ok(())
    }
}

impl<V: Verbs> Round for Stream<V> {
    /// Every round uses every slot, and leaves no receive posted.
    const STEP: u64 = RECV_DEPTH as u64;

    fn prepare(&mut self, word: u64) -> Result<()> {
        self.message = word.to_ne_bytes();
        self.verbs.prepare_sends(self.op, &self.message)?;
        if self.op == Op::Send && !self.is_sender {
            self.verbs.post_all_receives()?;
        }
        Ok(())
    }

    fn run(&mut self, count: u64) -> Result<()> {
        match (self.is_sender, self.op) {
            (true, _) => self.produce(count),
            (false, Op::Send) => self.consume(count),
            (false, Op::Write) => Ok(()),
        }
    }

    fn has_received(&self, word: u64) -> bool {
        match self.op {
            Op::Send => self.verbs.all_slots_hold(&word.to_ne_bytes()),
            Op::Write => self.landing.atomic_u64(0).load(Ordering::Acquire) == word,
        }
    }
}

/// Polls until something completes, without hogging a shared core or outliving the peer.
#[inline(always)]
fn spin(mut poll: impl FnMut() -> Result<u64>) -> Result<u64> {
    let mut since = None;
    loop {
        for _ in 0..1024 {
            if let count @ 1.. = poll()? {
                return Ok(count);
            }
        }
        std::thread::yield_now();
        if since.get_or_insert_with(Instant::now).elapsed().as_secs() >= 10 {
            return Err("the other process has not answered for 10 s".into());
        }
    }
}
