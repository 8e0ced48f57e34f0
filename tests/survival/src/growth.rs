//! Very many queue pairs and regions in one process: what they cost, and what they cost a busy one.

use anyhow::{Result, ensure};
use anyverbs::*;
use anyverbs_support::{Child, Memory, SocketExt};

use crate::Plan;
use crate::role::Role;
use crate::side::{Side, long_timeouts};
use crate::usage::{MIB, Usage, cpu_nanoseconds};

const REGIONS_EACH: u64 = 10;
/// Ten times the size may cost this many times as much. Caches make time a little worse.
pub(crate) const MOST_TIME: f64 = 20.0;
pub(crate) const MOST_MEMORY: f64 = 13.0;
const LEAST_RATE: f64 = 0.8;

/// Connects `count` queue pairs in pairs, and has each pair carry a message and write to regions.
fn grow(side: &mut Side, count: u64) -> Result<impl Sized + use<>> {
    let (mut pairs, mut regions) = (Vec::new(), Vec::new());
    for _ in 0..count / 2 {
        let mut pair = side.pair(&long_timeouts())?;
        side.check_pair(&mut pair)?;
        for _ in 0..2 * REGIONS_EACH {
            let region = side.pd.register(vec![0_u8; 8])?.expose(Access::WRITE)?;
            let number = (regions.len() as u64 + 1).to_ne_bytes();
            pair[0].post_send(SendRequest::write(number, region.remote()))?;
            side.next()?.result()?;
            regions.push(region);
        }
        pairs.push(pair);
    }
    for (number, region) in (1_u64..).zip(&regions) {
        let mut bytes = [0; 8];
        region.read_at(0, &mut bytes);
        ensure!(bytes == number.to_ne_bytes(), "region {number} holds another's bytes");
    }
    Ok((pairs, regions))
}

/// Grows and says what that took. Then times a busy pair on the same completion queue on request,
/// and at last says what the teardown took.
pub(crate) const GROWER: Role = Role("grower", |socket| {
    let mut side = Side::open(Memory::Private)?;
    let ([mut from, mut to], mut spare) = (side.pair(&long_timeouts())?, Some(side.buffer(8)?));
    let (count, before, start) = (socket.recv()?, Usage::now()?, cpu_nanoseconds());
    let idle = grow(&mut side, count)?;
    socket.send(cpu_nanoseconds() - start)?;
    socket.send(Usage::now()?.bytes().saturating_sub(before.bytes()))?;

    while let messages @ 1.. = socket.recv()? {
        let start = cpu_nanoseconds();
        for number in (0..messages).map(u64::to_ne_bytes) {
            to.post_recvs(spare.take())?;
            from.post_send(SendRequest::send(number))?;
            for completion in [side.next()?, side.next()?] {
                completion.result()?;
                if completion.operation() != Operation::Send {
                    spare = Some(completion.into_buffer()?);
                }
            }
            ensure!(spare.as_deref() == Some(&number), "the message is wrong");
        }
        socket.send(cpu_nanoseconds() - start)?;
    }
    let start = cpu_nanoseconds();
    drop(idle);
    socket.send(cpu_nanoseconds() - start)
});

pub(crate) fn run(plan: Plan) -> Result<String> {
    let grown = |count| -> Result<_> {
        let grower = GROWER.spawn(&[count])?;
        let [time, bytes] = grower.socket.recv_array()?;
        Ok((grower, time, bytes))
    };
    let count = if plan.is_quick { 4000 } else { 10_000 };
    let (alone, ..) = grown(0)?;
    let (small, small_time, small_bytes) = grown(count / 10)?;
    let (large, time, bytes) = grown(count)?;
    let ask =
        |grower: &Child, messages| grower.socket.send(messages).and_then(|()| grower.socket.recv());

    let (slices, messages) = if plan.is_quick { (11, 3000) } else { (41, 100_000) };
    let rate = |_| Ok(ask(&alone, messages)? as f64 / ask(&large, messages)? as f64);
    let mut rates = (0..slices).map(rate).collect::<Result<Vec<_>>>()?;
    rates.sort_by(f64::total_cmp);
    let rate = rates[slices / 2];

    let (time, small_time) = (time + ask(&large, 0)?, small_time + ask(&small, 0)?);
    let (slower, larger) = (time as f64 / small_time as f64, bytes as f64 / small_bytes as f64);
    let figures = format!(
        "{count} queue pairs and {} regions take {:.2} s of CPU and {} MiB, which is \
         {slower:.1} and {larger:.1} times what a tenth takes; a busy pair keeps {rate:.2} of its rate",
        count * REGIONS_EACH,
        time as f64 / 1e9,
        bytes / MIB,
    );
    ensure!(larger <= MOST_MEMORY, "{figures}");
    ensure!(plan.is_quick || (slower <= MOST_TIME && rate >= LEAST_RATE), "{figures}");
    Ok(figures)
}
