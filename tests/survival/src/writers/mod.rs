//! A writer stands still in the middle of a WRITE, while the owner ends its access.
//!
//! The call must not wait for the writer, and no byte may land once the writer goes on.

mod target;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use anyverbs::pools::{HandleType, Location, Pool};
use anyverbs::*;
use anyverbs_support::{Child, Memory, SocketExt, try_wait_until};
use fastrand::Rng;
use target::{Call, Kind, Target};

use crate::Plan;
use crate::halt::Halt;
use crate::role::Role;
use crate::side::{Side, long_timeouts};

/// The writer writes this much at the target's end, again and again.
const SPAN: usize = 4 << 20;
/// What the owner puts there. No WRITE has this byte.
const MARKER: u8 = 0xff;
const SLOWEST: Duration = Duration::from_millis(50);

/// Takes a connection at a time, writes until it fails, and says so on another connection.
pub(crate) const WRITER: Role = Role("writer", |socket| {
    let mut side = Side::open(Memory::Library)?;
    let sources = [side.filled(&vec![2; SPAN])?.share(), side.filled(&vec![3; SPAN])?.share()];
    let mut other = side.builder().build()?.connect_via_with(socket, &long_timeouts())?;
    let short_timeout =
        ConnectOptions::new().timeout(Some(Duration::from_millis(1))).retry_count(0);
    loop {
        let mut qp = match u16::try_from(socket.recv()?)? {
            0 => side.builder().build()?.connect_via_with(socket, &short_timeout)?,
            port => side.builder().build()?.connect_to_with(("127.0.0.1", port), &short_timeout)?,
        };
        let remote = RemoteMemory::read_from(socket)?;
        for source in sources.iter().cycle() {
            qp.post_send(SendRequest::write(source.clone(), remote))?;
            if side.next()?.status() != Status::Success {
                break;
            }
        }
        other.post_send(SendRequest::send(b"refused"))?;
        side.next()?.result()?;
    }
});

struct Owner {
    side: Side,
    rng: Rng,
    listener: Listener,
    writer: Child,
    /// A second connection to the writer, and one within this process. Both must go on working.
    other: QueuePair,
    bystanders: [QueuePair; 2],

    trials: u32,
    /// How many writers stood still with a WRITE half done.
    torn: u32,
    slowest: (Duration, String),
}

impl Owner {
    fn new(rng: Rng) -> Result<Self> {
        let (side, writer) = (Side::open(Memory::Library)?, WRITER.spawn(&[])?);
        let other = side.builder().build()?.connect_via_with(&writer.socket, &long_timeouts())?;
        let (listener, bystanders) =
            (side.pd.device().listen("127.0.0.1:0")?, side.pair(&long_timeouts())?);
        let slowest = Default::default();
        Ok(Self { side, rng, listener, writer, other, bystanders, trials: 0, torn: 0, slowest })
    }

    fn connect(&self, call: Call) -> Result<QueuePair> {
        let (qp, socket) = (self.side.builder().build()?, &self.writer.socket);
        if call == Call::Disconnection {
            socket.send(self.listener.local_addr().port().into())?;
            return Ok(self.listener.accept(qp)?);
        }
        socket.send(0)?;
        Ok(qp.connect_via_with(socket, &long_timeouts())?)
    }

    /// Returns the target, closed again, and how long the call took.
    fn trial(&mut self, mut target: Target, halt: Halt, call: Call) -> Result<(Target, Duration)> {
        let (mut qp, marker) = (self.connect(call)?, vec![MARKER; SPAN]);
        let remote;
        (remote, target) = target.open(call, &mut self.side, &mut qp)?;
        if let (Target::Registration(it), Call::Deregistration) = (&target, call) {
            // The call must not take longer for the pages that the device itself has touched.
            self.bystanders[0].post_send(SendRequest::read(it.range(..), remote))?;
            self.side.next()?.result()?;
        }
        let start = remote.len() as usize - SPAN;
        self.other.post_recv(self.side.buffer(8)?)?;
        self.writer.socket.send_bytes(&remote.slice(start..)?.to_bytes())?;
        try_wait_until(|| target.read(start + SPAN - 1, 1), |last| matches!(last[0], 2 | 3))?;
        thread::sleep(Duration::from_micros(self.rng.u64(..1000)));

        let (target, _qp, took) = halt.during(&self.writer, || {
            self.torn += u32::from(target.read(start, 1)? != target.read(start + SPAN - 1, 1)?);
            let begun = Instant::now();
            let (mut target, qp) = target.end_access(call, &mut self.side, qp)?;
            let took = begun.elapsed();
            target.write(start, &marker)?;
            self.side.check_pair(&mut self.bystanders).context("a bystander is harmed")?;
            Ok((target, qp, took))
        })?;

        self.side.next()?.result().context("the writer's other connection is harmed")?;
        let bytes = target.read(start, SPAN)?;
        let late = || bytes.iter().filter(|&&byte| byte != MARKER).count();
        ensure!(bytes == marker, "{} bytes landed late", late());
        self.trials += 1;
        Ok((target.close()?, took))
    }

    /// Tries each halt against each call, on one target.
    fn run(&mut self, kind: Kind, len: usize, halts: &[Halt]) -> Result<()> {
        let pool = Pool::new(Location::Host, len, HandleType::None)?;
        let mut target = Target::new(kind, len, &self.side, &pool)?;
        for (&halt, call) in halts.iter().flat_map(|halt| kind.calls().map(move |it| (halt, it))) {
            let name = format!("{call:?} of {} MiB of {kind:?} under {halt:?}", len >> 20);
            let took;
            (target, took) = self.trial(target, halt, call).with_context(|| name.clone())?;
            if took > self.slowest.0 {
                self.slowest = (took, name);
            }
        }
        drop(target);
        ensure!(pool.available() == pool.capacity(), "the pool has lost memory");
        Ok(())
    }
}

pub(crate) fn run(plan: Plan) -> Result<String> {
    let (halts, skipped) = Halt::available()?;
    let mut owner = Owner::new(Rng::with_seed(plan.seed))?;
    let sizes: &[_] = if plan.is_quick { &[(SPAN, 1)] } else { &[(SPAN, 12), (1 << 30, 3)] };
    for &(len, rounds) in sizes {
        Kind::ALL.into_iter().try_for_each(|kind| owner.run(kind, len, &halts.repeat(rounds)))?;
    }
    let Owner { trials, torn, slowest: (took, slowest), .. } = &owner;
    ensure!(*torn > 0, "no writer stood still in the middle of a WRITE");
    ensure!(plan.is_quick || *took < SLOWEST, "{slowest} took {took:.1?}");
    Ok(format!(
        "{trials} writers lose access under {halts:?}, {torn} of them in mid-WRITE, no late byte; \
         the slowest call took {took:.1?} ({slowest}){skipped}"
    ))
}
