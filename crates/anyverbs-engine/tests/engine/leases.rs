//! Revocation. `cargo xtask stress` does this at scale, and with holders that are stopped or killed.

use std::thread;
use std::time::Duration;

use anyverbs::Fault;

use crate::harness::*;
use crate::proxy::{Proxy, TO_HOLDER};

const LEN: usize = MIB;

/// Writes with `ticket` until that fails.
fn flood(holder: &Engine, source: &Memory, ticket: &Ticket) -> Result<()> {
    loop {
        let transfers = [(); 3].map(|()| holder.write(source, ticket));
        transfers.iter().try_for_each(Transfer::wait)?;
    }
}

/// Ends a lease while it is being written, reuses its bytes, and checks that they stay.
fn reuse(owner: &Engine, holder: &Engine, end: impl FnOnce(Lease), then: impl FnOnce()) {
    let (source, target) = (holding(holder, &pattern(LEN, 1)), zeroed(owner, LEN));
    let lease = target.share(0..LEN, Access::WRITE).unwrap();
    let ticket = lease.ticket();
    thread::scope(|scope| {
        let flooding = scope.spawn(|| flood(holder, &source, &ticket));
        wait_until(
            || target.allocation().slice(LEN - 1..).unwrap().to_vec().unwrap(),
            |it| it != &[0],
        );
        end(lease);
        target.allocation().write_at(0, &vec![0; LEN]).unwrap();
        thread::sleep(SHORT_WAIT);
        then();
        refused(flooding.join().unwrap(), ErrorKind::Revoked, "the lease has been revoked");
    });
    assert_holds(&target, &vec![0; LEN]);
}

#[test]
fn holder_that_answers_stops_and_keeps_its_connection() {
    each(|way| {
        let (owner, holder) = (way.engine(), way.engine());
        reuse(&owner, &holder, |lease| lease.revoke().wait().unwrap(), || {});
        reuse(&owner, &holder, |lease| block_on(lease.revoke()).unwrap(), || {});
        reuse(&owner, &holder, drop, || {});
        let report = owner.explain();
        assert_eq!((report.fences, report.leases, report.holders[0].leases), (0, 0, 0));
        assert_eq!(holder.explain().peers[0].connections, 1);
    });
}

#[test]
fn holder_that_does_not_hear_is_cut_off_and_its_other_transfers_finish() {
    each(|way| {
        let (owner, proxy) = Proxy::before(way.builder().revoke_timeout(SHORT_WAIT));
        let (holder, bytes) = (way.engine(), pattern(4 * MIB, 9));
        let (source, target) = (holding(&holder, &bytes), zeroed(&owner, bytes.len()));
        let (other, mut bystander) = (target.lease(0..bytes.len(), Access::WRITE).unwrap(), None);
        holder.connect(&other.ticket()).wait().unwrap();
        let end = |lease: Lease| {
            proxy.hold(TO_HOLDER);
            bystander = Some(holder.write(&source, &other.ticket()));
            lease.revoke();
        };
        reuse(&owner, &holder, end, || proxy.release());
        bystander.unwrap().wait().unwrap();
        soon(other.filled()).unwrap();
        assert_holds(&target, &bytes);
        assert_eq!(owner.explain().fences, 1);
    });
}

#[test]
fn packets_that_are_still_on_their_way_do_not_land() {
    if is_soft() || skip("only soft0 delays packets") {
        let slow =
            Way::Udp.options().faults([Fault::delay(Duration::from_millis(20))]).open().unwrap();
        let holder = Way::Udp.builder().devices([slow]).build().unwrap();
        let owner = Way::Udp.builder().revoke_timeout(Duration::from_millis(2)).build().unwrap();
        reuse(&owner, &holder, drop, || {});
        reuse(&Way::Udp.engine(), &holder, drop, || {});
    }
}

#[test]
fn read_that_succeeds_has_the_bytes_from_before_the_revocation() {
    each(|way| {
        let (owner, proxy) = Proxy::before(way.builder().revoke_timeout(SHORT_WAIT));
        let (holder, bytes) = (way.engine(), pattern(LEN, 1));
        let (source, target) = (holding(&owner, &bytes), zeroed(&holder, LEN));
        let lease = source.share(0..LEN, Access::READ).unwrap();
        let read =
            || holder.read(&target, &lease.ticket()).wait().map(|()| assert_holds(&target, &bytes));
        read().unwrap();
        thread::scope(|scope| {
            let reading = scope.spawn(|| std::iter::repeat_with(read).collect::<Result<()>>());
            proxy.hold(TO_HOLDER);
            lease.revoke();
            source.allocation().write_at(0, &vec![0; LEN]).unwrap();
            thread::sleep(SHORT_WAIT);
            proxy.release();
            refused(reading.join().unwrap(), ErrorKind::Revoked, "cannot read");
        });
    });
}

#[test]
fn waits_end_with_the_lease_and_say_when_they_never_could() {
    let engine = Way::Direct.engine();
    let memory = zeroed(&engine, 8);
    let lease = memory.lease(0..8, Access::WRITE).unwrap();
    refused(soon(lease.fetched()), ErrorKind::InvalidInput, "not for reading");
    refused(
        soon(memory.lease(0..8, Access::READ).unwrap().filled()),
        ErrorKind::InvalidInput,
        "not for writing",
    );
    refused(
        soon(memory.share(0..8, Access::WRITE).unwrap().filled()),
        ErrorKind::InvalidInput,
        "shared",
    );
    let waiting = thread::spawn({
        let filled = lease.filled();
        move || filled.wait()
    });
    thread::sleep(SHORT_WAIT);
    lease.revoke();
    lease.revoke().wait().unwrap();
    refused(waiting.join().unwrap(), ErrorKind::Revoked, "cannot wait for a lease's bytes");
}

#[test]
fn revocation_fails_if_the_device_will_not_stop_the_holder() {
    if is_soft() || skip("only soft0 has faults") {
        let device = Way::Direct.options().open().unwrap();
        let (owner, proxy) = Proxy::before(
            Way::Direct.builder().devices([device.clone()]).revoke_timeout(SHORT_WAIT),
        );
        let (holder, lease) = (Way::Direct.engine(), mailbox(&owner));
        holder.connect(&lease.ticket()).wait().unwrap();
        proxy.hold(TO_HOLDER);
        (1..=3).for_each(|nth| device.inject(Fault::call("ibv_modify_qp", nth, 5)).unwrap());
        refused(lease.revoke().wait(), ErrorKind::Device, "cannot revoke a lease");
    }
}
