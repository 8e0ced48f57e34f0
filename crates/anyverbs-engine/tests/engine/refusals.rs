//! Bad layouts and settings are refused before anything moves.

use std::time::Duration;

use ErrorKind::InvalidInput;

use crate::harness::*;

#[test]
fn bad_layout_is_refused_for_a_lease_and_for_a_transfer() {
    let engine = Way::Direct.engine();
    let (ours, theirs) = (holding(&engine, &[1; 1000]), zeroed(&engine, 1000));
    let lease = theirs.lease(0..20, Access::WRITE | Access::READ).unwrap();
    #[allow(clippy::reversed_empty_ranges)]
    let cases = [
        (Layout::range(981..1001), "ends at byte 1001, but the memory has 1000"),
        (Layout::pages(10, [0, 100]), "ends at byte 1010"),
        (Layout::range(30..10), "ends before it starts"),
        (Layout::pages(10, [0, usize::MAX / 5]), "overflows"),
        (Layout::pieces([(usize::MAX - 9, 20)]), "overflows"),
        (Layout::range(0..20).offset(usize::MAX), "overflows"),
        (Layout::range(0..4).repeat(1 << 40, 0).repeat(1 << 40, 0), "overflows"),
        (Layout::pages(10, [3, 3]), "has byte 30 twice"),
        (Layout::pieces([(5, 10), (14, 10)]), "has byte 14 twice"),
        (Layout::range(0..10).repeat(2, 9), "has byte 9 twice"),
    ];
    for (layout, words) in cases {
        refused(theirs.lease(layout.clone(), Access::WRITE), InvalidInput, words);
        refused(
            engine.read(ours.view(layout.clone()), &lease.ticket()).wait(),
            InvalidInput,
            words,
        );
        if !words.contains("twice") {
            refused(engine.write(ours.view(layout), &lease.ticket()).wait(), InvalidInput, words);
        }
    }
    let twice = lease.ticket().part(Layout::pages(5, [1, 1])).unwrap();
    refused(engine.write(ours.view(0..10), &twice).wait(), InvalidInput, "has byte 5 twice");
    refused(lease.ticket().part(10..21), InvalidInput, "ends at byte 21, but the lease has 20");
    refused(
        engine.write(ours.view(0..21), &lease.ticket()).wait(),
        InvalidInput,
        "21 bytes, but the ticket is for 20",
    );
    assert!(engine.explain().peers.is_empty());
    assert_holds(&theirs, &[0; 1000]);
    assert_holds(&ours, &[1; 1000]);
}

#[test]
fn access_and_ownership_are_checked() {
    let (engine, other) = (
        Way::Direct.engine(),
        Engine::builder().devices([Way::Direct.options().open().unwrap()]).build().unwrap(),
    );
    let memory = zeroed(&engine, 8);
    let lease = memory.lease(0..8, Access::READ).unwrap();
    refused(engine.write(&memory, &lease.ticket()).wait(), InvalidInput, "is not for writing");
    refused(other.read(&memory, &lease.ticket()).wait(), InvalidInput, "another engine");
    refused(memory.lease(0..8, Access::all()), InvalidInput, "only READ and WRITE");
    assert_eq!(other.local_addr(), None);
    refused(zeroed(&other, 8).lease(0..8, Access::READ), InvalidInput, "does not listen");
}

#[test]
fn read_only_memory_is_only_a_source() {
    each(|way| {
        let engine = way.engine();
        let bytes = HostBuffer::new(pattern(MIB, 1)).unwrap();
        let ours = engine.register(bytes.as_ref().clone().into_read_only()).unwrap();
        let theirs = zeroed(&engine, MIB);
        let lease = theirs.lease(0..MIB, Access::WRITE | Access::READ).unwrap();
        refused(ours.lease(0..8, Access::WRITE), InvalidInput, "read-only");
        refused(engine.read(&ours, &lease.ticket()).wait(), InvalidInput, "read-only");
        engine.write(&ours, &lease.ticket()).wait().unwrap();
        assert_holds(&theirs, &pattern(MIB, 1));

        let (lease, copy) = (ours.lease(0..MIB, Access::READ).unwrap(), zeroed(&engine, MIB));
        let reading = engine.read(&copy, &lease.ticket());
        block_on(reading.ended()).unwrap();
        assert_holds(&copy, &pattern(MIB, 1));
    });
}

#[test]
fn bad_settings_are_named() {
    let (builder, taken) = (|| Way::Direct.builder(), Way::Direct.engine());
    refused(
        builder().listen("127.0.0.1").build(),
        InvalidInput,
        "\"127.0.0.1\" is not a host and a port",
    );
    refused(builder().advertise("127.0.0.1:99999").build(), InvalidInput, "not a host and a port");
    refused(
        builder().advertise("0.0.0.0:7").build(),
        InvalidInput,
        "no holder can connect to 0.0.0.0:7",
    );
    refused(
        builder().listen(taken.local_addr().unwrap()).build(),
        ErrorKind::System,
        "cannot listen at 127.0.0.1",
    );
    refused(builder().devices([]).build(), InvalidInput, "has 0 ports, but must have 1 to 32");
    refused(
        builder().revoke_timeout(Duration::ZERO).build(),
        InvalidInput,
        "revoke_timeout is 0ns",
    );
    refused(builder().peer_timeout(Duration::MAX).build(), InvalidInput, "must be in 1ms..=3600s");
    refused(Engine::builder().device_names(["soft9"]).build(), ErrorKind::Device, "soft9");
    let advertised = builder().advertise("127.0.0.2:0").build().unwrap();
    let port = advertised.local_addr().unwrap().port();
    assert_eq!(mailbox(&advertised).ticket().address(), ([127, 0, 0, 2], port).into());
    let spaced = builder().listen(" LocalHost:0\r\n").build().unwrap();
    assert!(spaced.local_addr().unwrap().ip().is_loopback());
}
