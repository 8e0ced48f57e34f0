//! Leases that are revoked while a sender writes to them, and whose pages are used again at once.

use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use anyverbs_engine::{Access, Engine, ErrorKind, Layout, Memory};
use anyverbs_support::{Child, SocketExt};
use fastrand::Rng;
use rustix::process::Signal;

use super::{PAGE, Way, expect_filled, fill, holds, recv_ticket, send_ticket};
use crate::Plan;
use crate::role::Role;

const BOUND: Duration = Duration::from_millis(20);
/// Of one lease.
const PAGES: usize = 16;
/// A trial's pages are watched for this many more trials.
const WATCHED: usize = 8;
/// What a sender writes to a lease that will be revoked.
const LATE: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Runs,
    Stopped,
    Killed,
}

/// For each word and ticket, writes the word once. For `LATE` it writes until the lease is revoked.
/// It answers with the word once that has ended.
pub(crate) const SENDER: Role = Role("sender", |socket| {
    let way = Way::ALL[socket.recv()? as usize];
    let engine = way.builder().build()?;
    let (memory, halves) = (
        way.memory(&engine, 2 * PAGES)?,
        [0, 1].map(|it| Layout::range(0..PAGES * PAGE).offset(it * PAGES * PAGE)),
    );
    fill(&memory, &halves[1], LATE)?;
    let write = |word, ticket| -> Result<()> {
        if word != LATE {
            fill(&memory, &halves[0], word)?;
            return Ok(engine.write(memory.view(halves[0].clone()), &ticket).wait()?);
        }
        loop {
            let transfers = [(); 2].map(|()| engine.write(memory.view(halves[1].clone()), &ticket));
            match transfers.iter().try_for_each(|transfer| transfer.wait()) {
                Err(error) if error.kind() == ErrorKind::Revoked => return Ok(()),
                result => result?,
            }
        }
    };
    thread::scope(|scope| {
        loop {
            let (word, ticket) = (socket.recv()?, recv_ticket(socket)?);
            scope.spawn(move || write(word, ticket).and_then(|()| socket.send(word)).unwrap());
        }
    })
});

struct Receiver {
    way: Way,
    engine: Engine,
    memory: Memory,
    /// The one that is disturbed, and a bystander.
    senders: [Child; 2],
    free: Vec<usize>,
    /// The pages of earlier trials, with what they were filled with afterwards.
    reused: VecDeque<(Vec<usize>, u64)>,
    random: Rng,
}

impl Receiver {
    fn new(way: Way, seed: u64) -> Result<Self> {
        let (engine, slots) = (way.builder().revoke_timeout(BOUND).build()?, (WATCHED + 4) * PAGES);
        let senders = [SENDER.spawn(&[way as u64])?, SENDER.spawn(&[way as u64])?];
        let (memory, free) = (way.memory(&engine, slots)?, (0..slots).collect());
        Ok(Self {
            way,
            engine,
            memory,
            senders,
            free,
            reused: VecDeque::new(),
            random: Rng::with_seed(seed),
        })
    }

    /// Returns how long the revocation took.
    fn trial(&mut self, word: u64, fate: Fate) -> Result<Duration> {
        self.random.shuffle(&mut self.free);
        let pages = [(); 3].map(|()| self.free.split_off(self.free.len() - PAGES));
        let layouts = pages.each_ref().map(|pages| Layout::pages(PAGE, pages.iter().copied()));
        let lend = |index: usize, sender: &Child, word| {
            // Half of the aborted ones are shared, whose transfers never pause for a report.
            let lend = if index == 0 && word % 2 == 0 { Memory::share } else { Memory::lease };
            let lease = lend(&self.memory, layouts[index].clone(), Access::WRITE)?;
            sender.socket.send(if index == 0 { LATE } else { word })?;
            send_ticket(&sender.socket, &lease.ticket()).map(|()| lease)
        };
        let [victim, other] = &self.senders;
        let aborted = lend(0, victim, word)?;
        // Most wait until bytes land. The others strike while the sender connects or opens the lease.
        let (first, start) =
            (self.memory.allocation().slice(pages[0][0] * PAGE..)?.slice(..8)?, Instant::now());
        while !word.is_multiple_of(7) && first.to_vec()? != LATE.to_ne_bytes() {
            ensure!(start.elapsed() < anyverbs_support::TIMEOUT, "no byte lands");
            thread::sleep(Duration::from_micros(50));
        }
        let bystanders = [lend(1, victim, word)?, lend(2, other, word)?];
        thread::sleep(Duration::from_micros(self.random.u64(..300)));
        match fate {
            Fate::Runs => {}
            Fate::Stopped => victim.signal(Signal::STOP)?,
            Fate::Killed => victim.signal(Signal::KILL)?,
        }

        let start = Instant::now();
        aborted.revoke().wait()?;
        let took = start.elapsed();
        fill(&self.memory, &layouts[0], !word)?;

        expect_filled(&bystanders[1], &self.memory, &layouts[2], word)
            .context("of another sender")?;
        other.socket.recv()?;
        if fate == Fate::Killed {
            self.senders[0] = SENDER.spawn(&[self.way as u64])?;
        } else {
            victim.signal(Signal::CONT)?;
            expect_filled(&bystanders[0], &self.memory, &layouts[1], word)
                .context("of the same sender")?;
            victim.socket.recv_array::<2>()?;
        }
        drop(bystanders);
        let [aborted, rest @ ..] = pages;
        self.free.extend(rest.concat());
        self.reused.push_back((aborted, !word));
        self.check(WATCHED).map(|()| took)
    }

    /// Checks all reused pages, and frees all but the last `kept` trials'.
    fn check(&mut self, kept: usize) -> Result<()> {
        for (pages, word) in &self.reused {
            if !holds(&self.memory, &Layout::pages(PAGE, pages.iter().copied()), *word)? {
                bail!("bytes have landed after the revocation of trial {}", !word);
            }
        }
        let old = self.reused.len().saturating_sub(kept);
        self.free.extend(self.reused.drain(..old).flat_map(|(pages, _)| pages));
        Ok(())
    }
}

pub(crate) fn run(plan: Plan) -> Result<String> {
    let (each, mut times, mut fences) = (if plan.is_quick { 30 } else { 1700 }, Vec::new(), 0);
    for way in Way::ALL {
        let mut receiver = Receiver::new(way, plan.seed)?;
        for (word, fate) in
            (1..=each).zip([Fate::Runs, Fate::Stopped, Fate::Killed].into_iter().cycle())
        {
            times.push(
                receiver
                    .trial(word, fate)
                    .with_context(|| format!("trial {word}: {way:?}, {fate:?}"))?,
            );
        }
        thread::sleep(Duration::from_millis(50));
        receiver.check(0)?;
        fences += receiver.engine.explain().fences;
    }
    times.sort_unstable();
    let [median, nearly_all, most] =
        [50, 99, 100].map(|percent| times[(times.len() - 1) * percent / 100]);
    let figures = format!(
        "{} aborts, {fences} holders cut off, no late byte; revoking took {median:.1?}, \
         {nearly_all:.1?} for 99% and {most:.1?} at most, with a bound of {BOUND:?}",
        times.len()
    );
    ensure!(plan.is_quick || nearly_all <= BOUND, "{figures}");
    Ok(figures)
}
