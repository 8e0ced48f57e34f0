//! Several ports on each side, of which some fail or reach nothing.

use std::time::Duration;

use anyverbs::{Device, Fault, Status};

use crate::harness::*;

const LEN: usize = 8 * MIB;

/// An engine on software devices, whose faults the test controls.
fn engine(way: Way, count: u8, pkeys: impl Fn(u8) -> u16) -> (Engine, Vec<Device>) {
    let options =
        |index| way.options().devices(count).name(format!("soft{index}")).pkeys([pkeys(index)]);
    // A device can fail a request only if it was opened with some fault.
    let never = || [Fault::request(u64::MAX / 2, Status::RetryExceeded)];
    let devices =
        Vec::from_iter((0..count).map(|index| options(index).faults(never()).open().unwrap()));
    let builder = Engine::builder().listen("127.0.0.1:0").devices(devices.clone());
    (builder.rail_timeout(Duration::from_millis(250)).build().unwrap(), devices)
}

fn write(owner: &Engine, holder: &Engine, seed: u8, meanwhile: impl FnOnce()) -> Result<()> {
    let bytes = pattern(LEN, seed);
    let (source, target) = (holding(holder, &bytes), zeroed(owner, LEN));
    let lease = target.lease(0..LEN, Access::WRITE).unwrap();
    holder.connect(&lease.ticket()).wait()?;
    let transfer = holder.write(&source, &lease.ticket());
    meanwhile();
    transfer.wait().map(|()| assert_holds(&target, &bytes))
}

fn rails(holder: &Engine) -> Vec<RailReport> {
    holder.explain().peers.remove(0).rails
}

#[test]
fn rails_that_reach_only_their_opposite_number_are_found_and_share_the_bytes() {
    for way in [Way::Direct, Way::Udp] {
        let [(owner, _), (holder, _)] =
            [(); 2].map(|()| engine(way, 3, |index| 0x8001 + u16::from(index)));
        write(&owner, &holder, 1, || {}).unwrap();
        for (index, rail) in rails(&holder).iter().enumerate() {
            let (ours, theirs) = (index / 3, index % 3);
            assert_eq!(rail.name, format!("soft{ours}:1 -> soft{theirs}:1"));
            assert_eq!(
                (rail.bytes > 0, rail.why_down.is_none()),
                (ours == theirs, ours == theirs),
                "{rail}"
            );
        }
        let text = holder.explain().to_string();
        assert!(
            text.contains("soft0:1 -> soft1:1: 0 bytes in 0 requests") && text.contains("down: "),
            "{text}"
        );
    }
}

#[test]
fn peer_that_no_port_reaches_is_an_error_that_names_a_rail() {
    let ((owner, _), (holder, _)) =
        (engine(Way::Direct, 2, |_| 0x8001), engine(Way::Direct, 1, |_| 0x8002));
    let error = refused(
        write(&owner, &holder, 1, || {}),
        ErrorKind::NoRail,
        "none of the 2 pairs of ports",
    );
    assert_eq!((error.rail(), error.peer()), (Some("soft0:1 -> soft1:1"), owner.local_addr()));
    assert!(std::error::Error::source(&error).is_some());

    // What needs no rail goes on while each further write is refused.
    let (lease, source) =
        (zeroed(&owner, 1).lease(0..1, Access::WRITE).unwrap(), zeroed(&holder, 1));
    let write = holder.write(&source, &lease.ticket());
    while !write.has_ended() {
        holder.notify(&lease.ticket(), "").wait().and_then(|()| soon(lease.notice())).unwrap();
    }
    refused(write.wait(), ErrorKind::NoRail, "cannot write 1 bytes");
}

#[test]
fn rail_that_fails_loses_nothing_and_is_used_again_when_it_returns() {
    for way in [Way::Direct, Way::Udp] {
        let [(owner, _), (holder, devices)] = [(); 2].map(|()| engine(way, 2, |_| 0xffff));
        write(&owner, &holder, 1, || {}).unwrap();
        devices[0].inject(Fault::port_down(1, Duration::ZERO)).unwrap();
        let write_again =
            || write(&owner, &holder, 2, || {}).map(|()| rails(&holder).remove(0)).unwrap();
        wait_until(write_again, |rail| rail.why_down.is_some() && rail.failures > 0);
        let before = rails(&holder).remove(0);
        devices[0].inject(Fault::port_up(1, Duration::ZERO)).unwrap();
        wait_until(write_again, |rail| rail.bytes > before.bytes);
    }
}

#[test]
fn only_rail_is_waited_for() {
    let [(owner, _), (holder, devices)] = [(); 2].map(|()| engine(Way::Udp, 1, |_| 0xffff));
    let outage = || {
        devices[0].inject(Fault::port_down(1, Duration::ZERO)).unwrap();
        devices[0].inject(Fault::port_up(1, Duration::from_secs(1))).unwrap();
    };
    write(&owner, &holder, 1, outage).unwrap();
}

#[test]
fn request_that_fails_is_repeated_unless_it_keeps_being_refused() {
    let [(owner, _), (holder, devices)] = [(); 2].map(|()| engine(Way::Direct, 1, |_| 0xffff));
    let (source, target) = (holding(&holder, b"once"), zeroed(&owner, 4));
    let lease = target.lease(0..4, Access::WRITE).unwrap();
    holder.connect(&lease.ticket()).wait().unwrap();
    devices[0].inject(Fault::request(1, Status::RemoteAccess)).unwrap();
    holder.write(&source, &lease.ticket()).wait().unwrap();
    assert_holds(&target, b"once");

    // A probe comes between two tries.
    for nth in [1, 3, 5] {
        devices[0].inject(Fault::request(nth, Status::RemoteAccess)).unwrap();
    }
    let error =
        refused(holder.write(&source, &lease.ticket()).wait(), ErrorKind::Device, "on the rail");
    assert_eq!(error.rail(), Some("soft0:1 -> soft0:1"));
    holder.write(&source, &lease.ticket()).wait().unwrap();
}

#[test]
fn cancellation_does_not_wait_for_a_dead_rail() {
    let device = Way::Udp.options().name("soft0").open().unwrap();
    let on_soft0 = |device| {
        Engine::builder().listen("127.0.0.1:0").devices([device]).rail_timeout(10 * TIMEOUT)
    };
    let holder = on_soft0(device.clone()).revoke_timeout(SHORT_WAIT).build().unwrap();
    let owner = on_soft0(Way::Udp.options().name("soft0").open().unwrap()).build().unwrap();
    let lease = zeroed(&owner, MIB).lease(0..MIB, Access::READ).unwrap();
    holder.connect(&lease.ticket()).wait().unwrap();
    device.inject(Fault::loss(1.0)).unwrap();
    let read = holder.read(&zeroed(&holder, MIB), &lease.ticket()).timeout(SHORT_WAIT);
    refused(read.wait_timeout(TIMEOUT).unwrap(), ErrorKind::TimedOut, "deadline");
    assert!(rails(&holder)[0].failures > 0);
}
