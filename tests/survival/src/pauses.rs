//! Peers stand still for far longer than the timeouts, with requests in flight both ways.
//!
//! Neither side may give up on the other, and no message may be lost.

use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use anyverbs::marker::{Uc, Ud};
use anyverbs::*;
use anyverbs_support::{Memory, SocketExt, TIMEOUT};
use fastrand::Rng;
use rustix::process::Signal;

use crate::Plan;
use crate::halt::Halt;
use crate::role::Role;
use crate::side::{LONGEST, Side, Stream, TEXT};

/// How many RC messages each side sends in a round.
const ROUND: u32 = 60;
/// How many UC messages, and how many datagrams. It is more than a ring has slots.
const FLOOD: u32 = 500;
const SHORT: usize = 200;

/// In shared memory, what C programs commonly choose: retries for 0.54 s. Over UDP, the defaults.
fn options(memory: Memory) -> ConnectOptions {
    match memory {
        Memory::Udp => ConnectOptions::new(),
        _ => ConnectOptions::new().timeout(Some(Duration::from_millis(67))).retry_count(7),
    }
}

/// Over UDP a paused receiver keeps only what its socket holds.
fn flood_len(memory: Memory) -> u32 {
    if memory == Memory::Udp { 0 } else { FLOOD }
}

/// One process's queue pairs.
struct End {
    side: Side,
    stream: Stream,
    text: SharedBuffer,
    /// For the two unreliable queue pairs.
    flood_cq: CompletionQueue,
    uc: QueuePair<Uc>,
    ud: QueuePair<Ud>,
    ud_peer: AddressHandle,
}

impl End {
    fn connect(memory: Memory, socket: &UnixStream) -> Result<Self> {
        let (side, options) = (Side::open(memory)?, options(memory));
        let (mut rc, flood_cq) = (side.builder().build()?, side.pd.device().create_cq(2 * FLOOD)?);
        rc.post_recvs(side.buffer(4 * LONGEST)?.into_chunks(LONGEST))?;
        let stream = Stream::new(rc.connect_via_with(socket, &options)?);
        let uc = side.pd.qp_builder_for::<Uc>(&flood_cq).max_recv_wr(FLOOD).build()?;
        let uc = uc.connect_via_with(socket, &options)?;
        let ud = side.pd.qp_builder_for::<Ud>(&flood_cq).max_recv_wr(FLOOD).build()?;
        socket.send_bytes(&ud.address().to_bytes())?;
        let ud_peer = side.pd.create_ah(&Address::read_from(socket)?)?;
        let text = side.filled(&TEXT)?.share();
        Ok(Self { side, stream, text, flood_cq, uc, ud, ud_peer })
    }

    /// Keeps the send queue full for a round, until `goal` messages have come.
    fn converse(&mut self, goal: u32) -> Result<()> {
        let depth = self.stream.qp.capacity().max_send_wr as usize;
        loop {
            while self.stream.sent < ROUND && self.stream.qp.send_room() > 0 {
                self.stream.send(&self.text)?;
            }
            if self.stream.received >= goal && (goal < ROUND || self.stream.qp.send_room() == depth)
            {
                return Ok(());
            }
            let completion = self.side.next()?;
            completion.result()?;
            if completion.operation() != Operation::Send {
                let buffer = self.stream.receive(completion)?;
                self.stream.qp.post_recv(buffer)?;
            }
        }
    }

    fn next_of_flood(&mut self) -> Result<Completion> {
        self.flood_cq.wait_timeout(TIMEOUT)?.context("a message is lost or held up")
    }

    /// The sends complete although nobody takes them yet.
    fn send_flood(&mut self) -> Result<()> {
        for number in 0..flood_len(self.side.memory) {
            let bytes = || self.text.slice(number as usize..number as usize + SHORT);
            self.uc.post_send(SendRequest::send_with_imm(bytes(), number))?;
            self.ud.post_send(SendRequest::send_to_with_imm(bytes(), &self.ud_peer, number))?;
            self.next_of_flood()?.result()?;
            self.next_of_flood()?.result()?;
        }
        Ok(())
    }

    fn check_flood(&mut self) -> Result<()> {
        let mut counts = [0; 2];
        while counts != [flood_len(self.side.memory); 2] {
            let completion = self.next_of_flood()?;
            let number = &mut counts[usize::from(completion.qp_num() == self.ud.qp_num())];
            let imm = completion.result()?.imm;
            ensure!(imm == Some(*number), "message {imm:?} came in place of {number}");
            let is_whole = completion.into_buffer()?[..] == TEXT[*number as usize..][..SHORT];
            ensure!(is_whole, "message {number} has changed");
            *number += 1;
        }
        Ok(())
    }
}

pub(crate) const SLEEPER: Role = Role("sleeper", |socket| {
    let mut end = End::connect(Memory::nth(socket.recv()?), socket)?;
    let receives = || end.side.buffer(FLOOD as usize * SHORT).map(|all| all.into_chunks(SHORT));
    end.uc.post_recvs(receives()?)?;
    end.ud.post_recvs(receives()?)?;
    socket.barrier()?;
    end.converse(ROUND)?;
    end.check_flood()?;
    socket.send(0)?;
    socket.recv().map(drop)
});

/// Returns how soon a request failed once the peer was killed, where that can be known.
fn trial(memory: Memory, halt: Halt, pause: Duration, moment: u32) -> Result<Duration> {
    let peer = SLEEPER.spawn(&[memory as u64])?;
    let mut end = End::connect(memory, &peer.socket)?;
    peer.socket.barrier()?;
    end.converse(moment)?;
    halt.during(&peer, || {
        let start = Instant::now();
        end.send_flood()?;
        thread::sleep(pause.saturating_sub(start.elapsed()));
        Ok(())
    })?;
    end.converse(ROUND)?;
    peer.socket.recv()?;
    if memory == Memory::Udp {
        return Ok(Duration::ZERO);
    }

    peer.stop()?;
    end.stream.send(&end.text)?;
    let start = Instant::now();
    peer.signal(Signal::KILL)?;
    let status = end.side.next()?.status();
    ensure!(status == Status::RetryExceeded, "a send to a dead peer ended with {status:?}");
    Ok(start.elapsed())
}

pub(crate) fn run(plan: Plan) -> Result<String> {
    let ((halts, skipped), mut rng) = (Halt::available()?, Rng::with_seed(plan.seed));
    let pause = Duration::from_secs(if plan.is_quick { 1 } else { 10 });
    let (rounds, mut slowest) = (if plan.is_quick { 1 } else { halts.len() }, Duration::ZERO);
    for round in 0..rounds {
        // The trials of a round run side by side, since they mostly sleep.
        let deaths = thread::scope(|scope| {
            let trials = Memory::ALL.map(|memory| {
                let halt = halts[(plan.seed as usize + round + memory as usize) % halts.len()];
                let moment = rng.u32(..ROUND / 2);
                scope.spawn(move || {
                    trial(memory, halt, pause, moment)
                        .with_context(|| format!("{memory:?} memory under {halt:?}"))
                })
            });
            trials.map(|trial| trial.join().expect("a panic ends the process"))
        });
        for death in deaths {
            slowest = slowest.max(death?);
        }
    }
    Ok(format!(
        "{} peers paused for {pause:?} under {halts:?}, no request failed and no message lost; \
         a death was noticed within {slowest:.1?}{skipped}",
        rounds * Memory::ALL.len()
    ))
}
