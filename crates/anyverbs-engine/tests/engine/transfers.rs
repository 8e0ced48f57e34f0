//! Moving bytes between layouts, waiting for that, and giving it up.

use std::thread;
use std::time::{Duration, Instant};

use crate::harness::*;
use crate::proxy::{Proxy, TO_HOLDER};

/// Pairs of the same length within 4 MiB.
fn layouts() -> [[Layout; 2]; 5] {
    let scattered = |step: usize| (0..300).map(move |page| page * step % 1024);
    let heads =
        Layout::range(512..768).repeat(4, 1024).gather(4096, [9, 3, 4, 60]).repeat(8, 64 * 4096);
    [
        [Layout::range(5..3 * MIB + 6), Layout::range(MIB - 1..4 * MIB)],
        [Layout::pages(PAGE, scattered(389)), Layout::pages(PAGE, scattered(907))],
        [heads, Layout::pages(8192, [7, 1, 2, 500])],
        [
            Layout::pieces([(9000, 1), (3, 70), (100_000, 2929)]),
            Layout::range(0..3).repeat(1000, 7).offset(11),
        ],
        [Layout::range(7..7), Layout::pages(PAGE, [])],
    ]
}

#[test]
fn bytes_go_from_any_layout_to_any_other() {
    each(|way| {
        let (owner, holder, bytes) = (way.engine(), way.engine(), pattern(4 * MIB, 1));
        for [from, to] in layouts() {
            let expected = placed(&bytes, &from, &to, bytes.len());
            let (source, target) = (holding(&holder, &bytes), zeroed(&owner, bytes.len()));
            let lease = target.lease(to.clone(), Access::WRITE).unwrap();
            holder.write(source.view(from.clone()), &lease.ticket()).wait().unwrap();
            lease.filled().wait_timeout(Duration::ZERO).unwrap().unwrap();
            assert_holds(&target, &expected);

            let (source, target) = (holding(&owner, &bytes), zeroed(&holder, bytes.len()));
            let lease = source.lease(from, Access::READ).unwrap();
            holder.read(target.view(to), &lease.ticket()).wait().unwrap();
            soon(lease.fetched()).unwrap();
            assert_holds(&target, &expected);
        }
        let (peer, total) =
            (&holder.explain().peers[0], layouts().iter().map(|it| it[0].len() as u64).sum());
        assert_eq!(
            (peer.succeeded, peer.failed, peer.bytes_written, peer.bytes_read),
            (10, 0, total, total)
        );
        assert_eq!(owner.explain().holders[0].bytes_written, total);
    });
}

#[test]
fn vector_is_registered_and_given_back() {
    each(|way| {
        let engine = way.engine();
        let (source, target) = (
            HostBuffer::new(vec![1.5_f32; 1000]).unwrap(),
            HostBuffer::new(vec![0_f32; 1000]).unwrap(),
        );
        let memory = engine.register(&target).unwrap();
        let lease = memory.lease(4..4000, Access::WRITE).unwrap();
        engine
            .write(engine.register(source).unwrap().view(0..3996), &lease.ticket())
            .wait()
            .unwrap();
        drop(memory);
        let (error, target) = target.into_memory().unwrap_err().into_parts();
        assert_eq!(error.kind(), anyverbs::ErrorKind::Busy);
        drop(lease);
        let floats = target.into_memory().unwrap();
        assert!(floats[0] == 0.0 && floats[1..] == [1.5; 999]);
    });
}

#[test]
fn neighbours_on_both_sides_travel_as_one_request() {
    let (owner, holder) = (Way::Direct.engine(), Way::Direct.engine());
    let (source, target) = (holding(&holder, &pattern(1000, 1)), zeroed(&owner, 1000));
    let lease = target.lease(Layout::pages(10, [4, 5, 6, 7, 1, 2]), Access::WRITE).unwrap();
    holder
        .write(source.view(Layout::pages(5, (0..4).chain(50..58))), &lease.ticket())
        .wait()
        .unwrap();
    let rail = &holder.explain().peers[0].rails[0];
    assert_eq!((rail.requests, rail.bytes), (3, 60));
}

#[test]
fn lease_is_filled_only_once_its_parts_cover_it() {
    each(|way| {
        let (owner, first, second, bytes) =
            (way.engine(), way.engine(), way.engine(), pattern(40_000, 3));
        let target = zeroed(&owner, 10 * PAGE + 40_000);
        let layout = Layout::pages(10_000, [3, 0, 7, 4]);
        let lease = target.lease(layout.clone(), Access::WRITE).unwrap();
        // Each sender has every other pair of bytes, which takes more than one report.
        let half = |offset| Layout::range(0..2).repeat(10_000, 4).offset(offset);
        let write = |engine: &Engine, offset| {
            let part = lease.ticket().part(half(offset)).unwrap().to_string().parse().unwrap();
            engine.write(holding(engine, &bytes).view(half(offset)), &part).wait().unwrap();
        };
        write(&first, 0);
        write(&first, 0);
        assert!(lease.filled().wait_timeout(SHORT_WAIT).is_none());
        write(&second, 2);
        soon(lease.filled()).unwrap();
        assert_holds(
            &target,
            &placed(&bytes, &(0..40_000).into(), &layout, target.allocation().len()),
        );
    });
}

#[test]
fn futures_need_no_runtime_and_work_within_one() {
    each(|way| {
        let run = || async move {
            let (owner, holder, bytes) = (way.engine(), way.engine(), pattern(4 * MIB, 2));
            let (source, target) = (holding(&holder, &bytes), zeroed(&owner, bytes.len()));
            let lease = target.lease(0..bytes.len(), Access::WRITE).unwrap();
            let transfer = holder.write(&source, &lease.ticket());
            lease.filled().await.unwrap();
            transfer.await.unwrap();
            lease.revoke().await.unwrap();
            assert_holds(&target, &bytes);
        };
        block_on(run());
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(runtime.spawn(run())).unwrap();
    });
}

#[test]
fn threads_share_an_engine_and_a_peer() {
    each(|way| {
        let (owner, holder) = (way.engine(), way.engine());
        let work = |seed: u8| {
            let (source, target) = (zeroed(&holder, 64 * PAGE), zeroed(&owner, 64 * PAGE));
            for round in 1..20 {
                let bytes = pattern(64 * PAGE, seed * 20 + round);
                source.allocation().write_at(0, &bytes).unwrap();
                let lease = target.lease(0..bytes.len(), Access::WRITE).unwrap();
                holder.write(&source, &lease.ticket()).wait().unwrap();
                assert_holds(&target, &bytes);
            }
        };
        thread::scope(|scope| (0..6).for_each(|seed| _ = scope.spawn(move || work(seed))));
        assert_eq!(holder.explain().peers[0].connections, 1);
    });
}

#[test]
fn transfer_to_a_silent_peer_ends_by_its_deadline_its_cancellation_or_the_engines_timeout() {
    let (owner, proxy) = Proxy::before(Way::Direct.builder());
    let holder = Way::Direct.builder().peer_timeout(Duration::from_secs(2)).build().unwrap();
    let (source, target) = (holding(&holder, b"late"), zeroed(&owner, 4));
    let lease = target.lease(0..4, Access::WRITE).unwrap();
    proxy.hold(TO_HOLDER);
    let (write, start) = (|| holder.write(&source, &lease.ticket()), Instant::now());
    let [timed, cancelled, dropped, patient] =
        [write().timeout(SHORT_WAIT), write(), write(), write().timeout(Duration::MAX)];
    cancelled.cancel();
    drop(dropped);
    refused(cancelled.wait(), ErrorKind::Cancelled, "cannot write 4 bytes to 127.0.0.1");
    let error = refused(block_on(timed), ErrorKind::TimedOut, "its deadline has passed");
    assert!(start.elapsed() >= SHORT_WAIT && error.peer() == Some(lease.ticket().address()));
    refused(patient.wait(), ErrorKind::TimedOut, "no progress for 2s");
    proxy.release();
    holder.connect(&lease.ticket()).wait().unwrap();
    assert_holds(&target, &[0; 4]);
}

#[test]
fn nothing_lands_after_a_cancelled_read_has_ended() {
    each(|way| {
        let (owner, holder, bytes) = (way.engine(), way.engine(), pattern(PAGE, 1));
        let (source, target) = (holding(&owner, &bytes), zeroed(&holder, 16 * MIB));
        let lease = source.share(Layout::range(0..PAGE).repeat(4096, 0), Access::READ).unwrap();
        holder.connect(&lease.ticket()).wait().unwrap();
        drop(holder.read(&target, &lease.ticket()));
        let after = target.allocation().to_vec().unwrap();
        thread::sleep(SHORT_WAIT);
        assert_holds(&target, &after);
        holder.read(&target, &lease.ticket()).wait().unwrap();
        assert_holds(&target, &bytes.repeat(4096));
    });
}

#[test]
fn closing_fails_transfers_and_revokes_leases() {
    let (owner, proxy) = Proxy::before(Way::Direct.builder());
    let (holder, lease) = (Way::Direct.engine(), mailbox(&owner));
    let memory = zeroed(&owner, 1);
    holder.connect(&lease.ticket()).wait().unwrap();
    proxy.hold(TO_HOLDER);
    let waiting = holder.notify(&lease.ticket(), "unanswered");
    assert_eq!(soon(lease.notice()).unwrap(), b"unanswered");
    holder.close();
    owner.close();
    refused(waiting.wait(), ErrorKind::Closed, "the engine is closed");
    refused(holder.notify(&lease.ticket(), "").wait(), ErrorKind::Closed, "cannot send a notice");
    refused(soon(lease.notice()), ErrorKind::Revoked, "revoked");
    refused(memory.lease(0..1, Access::READ), ErrorKind::Closed, "cannot lend memory");
    refused(owner.register(memory.allocation()), ErrorKind::Closed, "cannot register");
}

#[test]
fn thousands_of_transfers_can_wait_each_with_its_own_lease() {
    const COUNT: usize = 5000;
    let (owner, holder, bytes) = (Way::Direct.engine(), Way::Direct.engine(), pattern(COUNT, 1));
    let (source, target) = (holding(&holder, &bytes), zeroed(&owner, COUNT));
    let leases =
        Vec::from_iter((0..COUNT).map(|it| target.lease(it..it + 1, Access::WRITE).unwrap()));
    let write =
        |(it, lease): (usize, &Lease)| holder.write(source.view(it..it + 1), &lease.ticket());
    Vec::from_iter(leases.iter().enumerate().map(write))
        .iter()
        .try_for_each(Transfer::wait)
        .unwrap();
    assert_holds(&target, &bytes);
    drop(Vec::from_iter(leases.iter().map(Lease::revoke)));
    assert_eq!(owner.explain().holders[0].leases, 0);
}
