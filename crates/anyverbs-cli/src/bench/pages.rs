//! `--op pages`: the transfer engine writes scattered pages, as when a KV cache is moved.
//!
//! Each transfer has a lease of its own. Its time runs from building the sender's layout, through
//! showing the ticket, until the receiver has confirmed the report.

use std::iter;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use anyverbs_engine::pools::{HandleType, HostBuffer, Location, Pool};
use anyverbs_engine::{Access, Engine, EngineBuilder, Layout, Lease, Ticket};

use super::case::{Case, Memory};
use super::control::Control;
use super::rig::{Role, Timing};

/// Each side's memory has this many times as many pages as are moved.
const SPREAD: usize = 4;
/// How many leases exist at a time.
const BATCH: u64 = 16;

pub(super) struct Pages {
    engine: Engine,
    memory: anyverbs_engine::Memory,
    role: Role,
    size: usize,
    pages: Vec<usize>,
    rounds: u64,
}

impl Pages {
    pub(super) fn new(engine: &EngineBuilder, case: Case, role: Role) -> Result<Self> {
        let (engine, slots) = (engine.clone().build()?, SPREAD * case.pages);
        let len = slots * case.size;
        let memory = match case.memory.gpu().unwrap_or(Location::Host) {
            _ if case.memory == Memory::Private => {
                // On a page boundary, as a pool's memory is.
                let whole = HostBuffer::new(vec![0_u8; len + 4096])?;
                let start = whole.allocation().as_ptr().align_offset(4096);
                whole.allocation().slice(start..start + len)?
            }
            location => Pool::new(location, len, HandleType::PosixFileDescriptor)?.alloc(len)?,
        };
        let mut pages = Vec::from_iter(0..slots);
        fastrand::Rng::with_seed(role as u64).shuffle(&mut pages);
        pages.truncate(case.pages);
        Ok(Self {
            memory: engine.register(memory)?,
            engine,
            role,
            size: case.size,
            pages,
            rounds: 0,
        })
    }

    fn layout(&self) -> Layout {
        Layout::pages(self.size, self.pages.iter().copied())
    }

    pub(super) fn round(&mut self, control: &mut Control, count: u64) -> Result<Timing> {
        self.rounds += 1;
        let mut bytes = vec![0; self.layout().len()];
        fastrand::Rng::with_seed(self.rounds).fill(&mut bytes);
        let (memory, mut elapsed) = (self.memory.allocation(), Duration::ZERO);
        let contents =
            || self.pages.iter().map(|page| page * self.size).zip(bytes.chunks(self.size));
        if self.role == Role::Leader {
            contents().try_for_each(|(offset, page)| memory.write_at(offset, page))?;
        }
        for batch in (0..count).step_by(BATCH as usize).map(|done| BATCH.min(count - done) as usize)
        {
            match self.role {
                Role::Leader => elapsed += self.send(control, batch)?,
                Role::Follower => self.receive(control, batch)?,
            }
        }
        let mut landed = vec![0; self.size];
        for (offset, page) in contents() {
            memory.read_at(offset, &mut landed)?;
            ensure!(landed == page, "the page at byte {offset} is wrong");
        }
        control.meet()?;
        Ok(Timing { count, elapsed, trips: Vec::new(), legs: 1 })
    }

    fn send(&self, control: &mut Control, count: usize) -> Result<Duration> {
        let receive = || Ok(control.receive_text()?.parse()?);
        let tickets: Vec<Ticket> = iter::repeat_with(receive).take(count).collect::<Result<_>>()?;
        let start = Instant::now();
        for ticket in &tickets {
            self.engine.write(self.memory.view(self.layout()), ticket).wait()?;
        }
        let elapsed = start.elapsed();
        control.meet().map(|()| elapsed)
    }

    fn receive(&self, control: &mut Control, count: usize) -> Result<()> {
        let lend = || self.memory.lease(self.layout(), Access::WRITE);
        let leases: Vec<Lease> = iter::repeat_with(lend).take(count).collect::<Result<_, _>>()?;
        leases.iter().try_for_each(|lease| control.send_text(&lease.ticket().to_string()))?;
        control.meet()?;
        let is_filled =
            |lease: &Lease| matches!(lease.filled().wait_timeout(Duration::ZERO), Some(Ok(())));
        ensure!(leases.iter().all(is_filled), "a lease has not been filled");
        Ok(())
    }
}
