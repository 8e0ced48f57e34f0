//! Seeded sequences of transfers, cancellations, revocations and faults.
//!
//! Whatever happens, each transfer ends, for a reason that the sequence gave it. One that succeeds
//! has moved its bytes, and a revoked lease's bytes stay as they are.

use std::time::Duration;

use anyverbs::{Fault, Status};
use fastrand::Rng;

use crate::harness::*;
use crate::proxy::Proxy;

const SLOTS: usize = 6;
const LEN: usize = MIB;

/// A part of both memories, with one transfer.
struct Slot {
    lease: Lease,
    transfer: Transfer,
    is_write: bool,
    bytes: Vec<u8>,
    /// The errors that the sequence has given it a reason for.
    excuses: Vec<ErrorKind>,
}

fn run(way: Way, seed: u64) {
    println!("seed {seed}");
    let never = [Fault::request(u64::MAX / 2, Status::RetryExceeded)];
    let devices = [0, 1].map(|it| {
        way.options().devices(2).name(format!("soft{it}")).faults(never.clone()).open().unwrap()
    });
    let builder =
        || Engine::builder().listen("127.0.0.1:0").revoke_timeout(Duration::from_millis(10));
    let holder = builder().devices(devices[..1 + seed as usize % 2].to_vec()).build().unwrap();
    let (owner, proxy) =
        Proxy::before(builder().devices([way.options().name("soft0").open().unwrap()]));
    let (ours, theirs, mut random) =
        (zeroed(&holder, SLOTS * LEN), zeroed(&owner, SLOTS * LEN), Rng::with_seed(seed));
    let part = |memory: &Memory, index: usize| {
        memory.allocation().slice(index * LEN..(index + 1) * LEN).unwrap()
    };
    let finish = |index: usize, slot: Slot| {
        let is_revoked = slot.excuses.contains(&ErrorKind::Revoked);
        match slot.transfer.wait_timeout(TIMEOUT).unwrap_or_else(|| panic!("{}", holder.explain()))
        {
            Err(error) => assert!(slot.excuses.contains(&error.kind()), "{error:?}"),
            Ok(()) if slot.is_write => {
                assert!(is_revoked || part(&theirs, index).to_vec().unwrap() == slot.bytes)
            }
            Ok(()) => assert!(part(&ours, index).to_vec().unwrap() == slot.bytes),
        }
        assert!(
            !is_revoked || part(&theirs, index).to_vec().unwrap() == vec![0; LEN],
            "a byte has landed late"
        );
    };

    let mut slots: [Option<Slot>; SLOTS] = Default::default();
    for _ in 0..120 {
        let index = random.usize(..SLOTS);
        match (random.u8(..12), &mut slots[index]) {
            (_, slot @ None) => {
                let (is_write, bytes, layout) =
                    (random.bool(), pattern(LEN, random.u8(..)), index * LEN..(index + 1) * LEN);
                part(if is_write { &ours } else { &theirs }, index).write_at(0, &bytes).unwrap();
                let lend = if random.bool() { Memory::lease } else { Memory::share };
                let lease = lend(&theirs, layout.clone(), Access::READ | Access::WRITE).unwrap();
                let start = if is_write { Engine::write } else { Engine::read };
                let transfer = start(&holder, ours.view(layout), &lease.ticket());
                *slot = Some(Slot { lease, transfer, is_write, bytes, excuses: Vec::new() });
            }
            (0, Some(slot)) => {
                slot.transfer.cancel();
                slot.excuses.push(ErrorKind::Cancelled);
            }
            (1 | 2, Some(slot)) => {
                slot.lease.revoke().wait().unwrap();
                part(&theirs, index).write_at(0, &vec![0; LEN]).unwrap();
                slot.excuses.push(ErrorKind::Revoked);
            }
            (3, _) => proxy.sever(),
            (4, _) => proxy.hold(random.usize(..2)),
            (5 | 6, _) => {
                let fault = Fault::request(random.u64(1..8), Status::RetryExceeded);
                devices[random.usize(..2)].inject(fault).unwrap();
            }
            (7, Some(slot)) => drop(slot.transfer.wait_timeout(Duration::from_millis(1))),
            (_, slot) => {
                proxy.release();
                finish(index, slot.take().unwrap());
            }
        }
    }
    proxy.release();
    (0..).zip(slots).for_each(|(index, slot)| slot.into_iter().for_each(|it| finish(index, it)));
    assert_eq!(owner.explain().leases, 0);
}

#[test]
fn every_transfer_ends_as_it_should_and_no_byte_is_late() {
    let seeds = std::env::var("TEST_SEEDS").map_or(2, |count| count.parse().unwrap());
    if is_soft() || skip("only soft0 has faults") {
        each(|way| (0..seeds).for_each(|seed| run(way, seed)));
    }
}
