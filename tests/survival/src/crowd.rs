//! Many processes on two cores, each connected to every other.

use anyhow::{Context, Result, ensure};
use anyverbs::*;
use anyverbs_support::{Child, Memory, SocketExt};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::Plan;
use crate::growth::{MOST_MEMORY, MOST_TIME};
use crate::role::Role;
use crate::side::{Side, long_timeouts};
use crate::usage::{MIB, Usage, cpu_nanoseconds};

const MEMBERS: u64 = 64;
/// They have a tenth as many connections, nearly.
const FEW: u64 = 21;
const LEN: usize = 2048;

fn message(from: u64, to: u64, round: u64) -> Vec<u8> {
    (from << 32 | to << 16 | round).to_be_bytes().repeat(LEN / 8)
}

/// Swaps messages with all the others, and says what that took.
pub(crate) const MEMBER: Role = Role("member", |socket| {
    let [memory, count, own, rounds] = socket.recv_array()?;
    let mut side = Side::open(Memory::nth(memory))?;
    let (before, start) = (Usage::now()?, cpu_nanoseconds());
    let others = (0..count).filter(|&other| other != own);
    let pending = others.clone().map(|_| side.builder().build()).collect::<Result<Vec<_>, _>>()?;
    pending.iter().try_for_each(|qp| socket.send_bytes(&qp.endpoint().to_bytes()))?;
    let connect = |qp: QueuePair<_, _>| -> Result<QueuePair> {
        Ok(qp.connect_with(&Endpoint::read_from(socket)?, &long_timeouts())?)
    };
    let mut qps = pending.into_iter().map(connect).collect::<Result<Vec<_>>>()?;
    socket.barrier()?;

    for round in 0..rounds {
        for (other, qp) in others.clone().zip(&mut qps) {
            qp.post_recv(RecvRequest::new(side.buffer(LEN)?).user_data(other))?;
            qp.post_send(SendRequest::send(side.filled(&message(own, other, round))?))?;
        }
        for _ in 0..2 * qps.len() {
            let completion = side.next()?;
            completion.result()?;
            if completion.operation() != Operation::Send {
                let expected = message(completion.user_data(), own, round);
                ensure!(completion.into_buffer()?[..] == expected, "a message is wrong");
            }
        }
    }
    let (time, after) = (cpu_nanoseconds() - start, Usage::now()?);
    socket.send(time)?;
    socket.send(after.bytes().saturating_sub(before.bytes()))?;
    socket.send(after.descriptors as u64)?;
    socket.recv().map(drop)
});

/// Returns the CPU time and the bytes of all members, and the most descriptors of any.
fn gather(memory: Memory, count: u64, rounds: u64) -> Result<[u64; 3]> {
    let spawn = |own| MEMBER.spawn(&[memory as u64, count, own, rounds]);
    let members = (0..count).map(spawn).collect::<Result<Vec<_>>>()?;
    for (own, member) in members.iter().enumerate() {
        for (_, other) in members.iter().enumerate().filter(|&(other, _)| other != own) {
            other.socket.send_bytes(&Endpoint::read_from(&member.socket)?.to_bytes())?;
        }
    }
    members.iter().try_for_each(|member| member.socket.recv().map(drop))?;
    members.iter().try_for_each(|member| member.socket.send(0))?;
    let mut totals = [0; 3];
    for member in &members {
        let [time, bytes, descriptors] = member.socket.recv_array()?;
        totals = [totals[0] + time, totals[1] + bytes, totals[2].max(descriptors)];
    }
    members.iter().try_for_each(|member| member.socket.send(0))?;
    members.into_iter().try_for_each(Child::join)?;
    Ok(totals)
}

fn keep_to_two_cores() -> Result<()> {
    let (allowed, mut two) = (sched_getaffinity(None)?, CpuSet::new());
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).take(2).for_each(|cpu| two.set(cpu));
    Ok(sched_setaffinity(None, &two)?)
}

pub(crate) fn run(plan: Plan) -> Result<String> {
    keep_to_two_cores()?;
    let rounds = if plan.is_quick { 2 } else { 10 };
    let [few_time, few_bytes, _] = gather(Memory::Private, FEW, rounds)?;
    let [time, bytes, descriptors] = gather(Memory::Private, MEMBERS, rounds)?;
    let (slower, larger) = (time as f64 / few_time as f64, bytes as f64 / few_bytes as f64);
    let mut figures = format!(
        "{MEMBERS} processes all-to-all take {:.2} s of CPU and {} MiB, which is {slower:.1} and \
         {larger:.1} times what a tenth of the connections takes; {descriptors} descriptors each",
        time as f64 / 1e9,
        bytes / MIB,
    );
    // Idle rings give their pages back after a time, so load changes the memory too.
    if !plan.is_quick {
        ensure!(slower <= MOST_TIME && larger <= MOST_MEMORY, "{figures}");
        for memory in [Memory::Library, Memory::Served, Memory::Udp] {
            let [time, ..] = gather(memory, MEMBERS, rounds).context(format!("{memory:?}"))?;
            figures += &format!("; {memory:?} {:.2} s", time as f64 / 1e9);
        }
    }
    Ok(figures)
}
