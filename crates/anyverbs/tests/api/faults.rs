//! Faults on demand, and the counters that show them.

use std::time::{Duration, Instant};

use anyverbs::marker::{Uc, Ud};
use anyverbs::*;

use crate::harness::*;

const NOW: Duration = Duration::ZERO;

/// A `soft0` with `faults`, whose peers use shared memory unless they are asked not to.
fn faulty(faults: &[&str], seed: u64) -> Setup {
    let faults = faults.iter().map(|fault| fault.parse().unwrap());
    let options = DeviceOptions::new().name("soft0").faults(faults).seed(seed);
    Setup::on(options, Api::Auto, Way::Direct, false)
}

fn each_soft(test: impl Fn(&Setup)) {
    if !is_card("it has no faults") {
        each_transport(test);
    }
}

/// A queue pair on a device with `faults`, and its peer on one without.
fn pair_across<T: marker::PointToPoint>(
    faults: &[&str],
    seed: u64,
) -> ([Setup; 2], Side<T>, Side<T>) {
    let setups = [faulty(faults, seed), faulty(&[], 0)];
    let cqs = setups.each_ref().map(Setup::cq);
    let build = |end: usize| setups[end].pd.qp_builder_for(&cqs[end]).max_recv_wr(128).build();
    let (a, b) = join([0, 1].map(|end| build(end).unwrap()), cqs, options());
    (setups, a, b)
}

#[test]
fn reliable_messages_survive_each_packet_fault_and_a_plain_peer_follows_to_udp() {
    for fault in ["loss=20%", "duplicate=20%", "reorder=20%", "corrupt=20%"] {
        let ([ours, theirs], mut a, mut b) = pair_across::<marker::Rc>(&[fault], 1);
        for seed in 0..20 {
            let bytes = pattern(20_000, seed);
            b.qp.post_recv(theirs.buffer(bytes.len())).unwrap();
            a.run(SendRequest::send(ours.filled(&bytes))).result().unwrap();
            assert_bytes(&b.next().into_buffer().unwrap(), &bytes);
        }
        b.assert_reaches(&mut a);
        let (sender, receiver) = (a.qp.counters().unwrap(), b.qp.counters().unwrap());
        assert!(sender.faults > 0 && receiver.faults == 0 && receiver.uses_udp, "{fault}");
        assert_eq!((sender.sent_messages, receiver.received_bytes), (20, 400_000), "{fault}");
        // The receiver keeps the packets that come early, so a late one need cost nothing.
        match fault {
            "duplicate=20%" => assert!(receiver.drops > 0),
            "reorder=20%" => {}
            _ => assert!(sender.retransmissions > 0, "{fault}"),
        }
    }
}

/// The numbers of the unreliable messages that arrive, of 60. Loss is ended for a last one.
fn survivors(faults: &[&str], seed: u64) -> Vec<u32> {
    let ([ours, _], mut a, mut b) = pair_across::<Uc>(faults, seed);
    eventually(|| b.qp.counters().unwrap().uses_udp.then_some(()));
    (0..61).for_each(|_| b.qp.post_recv(RecvRequest::empty()).unwrap());
    for number in 0..=60 {
        if number == 60 {
            ours.device.inject(Fault::loss(0.0)).unwrap();
        }
        a.run(SendRequest::send_with_imm(b"", number)).result().unwrap();
    }
    let numbers = std::iter::repeat_with(|| b.next().result().unwrap().imm.unwrap());
    numbers.take_while(|&number| number != 60).collect()
}

#[test]
fn seed_gives_the_same_losses_again() {
    let first = survivors(&["loss=50%"], 1);
    assert!((15..45).contains(&first.len()), "{first:?}");
    assert_eq!(survivors(&["loss=50%"], 1), first);
    assert_ne!(survivors(&["loss=50%"], 2), first);
}

#[test]
fn delay_makes_a_round_trip_that_much_longer() {
    let (_setups, mut a, mut b) = pair_across::<marker::Rc>(&["delay=80ms"], 0);
    let start = Instant::now();
    a.assert_reaches(&mut b);
    assert!(start.elapsed() >= Duration::from_millis(80));
}

#[test]
fn datagrams_are_doubled_on_their_way_to_a_plain_receiver() {
    let setups = [faulty(&["duplicate=100%"], 0), faulty(&[], 0)];
    let [mut a, mut b] = setups.each_ref().map(|setup| {
        let cq = setup.cq();
        Side::<Ud> { qp: setup.pd.qp_builder_for(&cq).build().unwrap(), cq }
    });
    (0..3).for_each(|_| b.qp.post_recv(setups[1].buffer(8)).unwrap());
    let handle = setups[0].pd.create_ah(&b.qp.address()).unwrap();
    a.run(SendRequest::send_to(b"twice", &handle)).result().unwrap();
    for _ in 0..2 {
        assert_eq!(&b.next().into_buffer().unwrap()[..], b"twice");
    }
    b.assert_quiet();
}

#[test]
fn requests_wait_out_a_port_that_is_down_for_a_while() {
    each_soft(|setup| {
        let (mut a, mut b) = setup.pair();
        a.assert_reaches(&mut b);
        let target = setup.exposed(8);
        setup.device.inject(Fault::port_down(1, NOW)).unwrap();
        assert_eq!(setup.event(EventKind::PortDown).port, Some(1));
        assert_eq!(setup.port(1).state, PortState::Down);
        a.qp.post_send(SendRequest::write(b"8 bytes.", target.remote())).unwrap();
        a.assert_quiet();
        assert_eq!(contents(&target), [0; 8]);

        setup.device.inject(Fault::port_up(1, Duration::from_millis(5))).unwrap();
        assert_eq!(setup.event(EventKind::PortActive).port, Some(1));
        a.next().result().unwrap();
        assert_eq!(contents(&target), b"8 bytes.");
    });
}

#[test]
fn port_that_stays_down_exhausts_the_retries() {
    each_soft(|setup| {
        let (mut a, _b) = setup.pair_with(hasty(), |it| it);
        setup.device.inject(Fault::port_down(1, NOW)).unwrap();
        let retries = ErrorKind::Completion(Status::RetryExceeded);
        assert_refused(a.run(SendRequest::send(b"")).result(), retries, &["is down"]);
        assert!(a.qp.counters().unwrap().last_error.unwrap().contains("is down"));
    });
}

#[test]
fn port_that_stays_down_exhausts_the_retries_of_two_sides_that_both_send() {
    each_soft(|setup| {
        let (mut a, mut b) = setup.pair_with(hasty().retry_count(7), |it| it);
        a.assert_reaches(&mut b);
        b.assert_reaches(&mut a);
        setup.device.inject(Fault::port_down(1, NOW)).unwrap();
        b.qp.post_send(SendRequest::send(b"")).unwrap();
        let statuses = [a.run(SendRequest::send(b"")).status(), b.next().status()];
        assert_eq!(statuses, [Status::RetryExceeded; 2]);
    });
}

#[test]
fn nth_request_fails_after_those_before_it_and_flushes_the_rest() {
    each_soft(|setup| {
        let (mut a, mut b) = setup.pair();
        a.assert_reaches(&mut b);
        setup.device.inject(Fault::request(3, Status::RemoteAccess)).unwrap();
        for _ in 0..4 {
            b.qp.post_recv(RecvRequest::empty()).unwrap();
            a.qp.post_send(SendRequest::send(b"")).unwrap();
        }
        let statuses = [(); 4].map(|()| a.next().status());
        assert_eq!(
            statuses,
            [Status::Success, Status::Success, Status::RemoteAccess, Status::Flushed]
        );
        assert_eq!(a.query().state, QpState::Error);
        (0..2).for_each(|_| assert_eq!(b.next().status(), Status::Success));
        b.assert_quiet();
    });
}

#[test]
fn nth_call_fails_with_its_errno_and_no_other_does() {
    for api in [Api::Classic, Api::Extended] {
        let faults =
            [Fault::call("ibv_post_send", 2, libc::ENOMEM), "ibv_poll_cq=1:EIO".parse().unwrap()];
        let setup =
            Setup::on(DeviceOptions::new().name("soft0").faults(faults), api, Way::Direct, false);
        let (mut a, mut b) = setup.pair();
        assert_eq!(a.cq.poll().unwrap_err().raw_os_error(), Some(libc::EIO));
        a.assert_reaches(&mut b);
        let refusal = Error::from(a.qp.post_send(SendRequest::send(b"lost")).unwrap_err());
        assert!(
            refusal.raw_os_error() == Some(libc::ENOMEM) && refusal.to_string().contains("a fault")
        );
        a.assert_reaches(&mut b);

        setup.device.inject(Fault::call("ibv_reg_mr", 2, libc::EFAULT)).unwrap();
        let errnos = [(); 3].map(|()| setup.pd.register(vec![0_u8; 8]).map_err(Error::from).err());
        assert_eq!(errnos.map(|error| error?.raw_os_error()), [None, Some(libc::EFAULT), None]);
    }
}

#[test]
fn fatal_error_flushes_everything_and_leaves_only_teardown() {
    each_soft(|setup| {
        let (mut a, _b) = setup.pair();
        a.qp.post_recv(setup.buffer(8)).unwrap();
        setup.device.inject(Fault::fatal(Duration::from_millis(1))).unwrap();
        setup.event(EventKind::DeviceFatal);
        let flushed = a.next();
        assert_eq!((flushed.status(), flushed.into_buffers().len()), (Status::Flushed, 1));
        assert_eq!(setup.device.create_cq(1).unwrap_err().raw_os_error(), Some(libc::EIO));
    });
}

#[test]
fn faults_that_cannot_be_are_refused_with_the_way_out() {
    let device = faulty(&[], 0).device;
    let refusals = [
        (Fault::loss(1.5), "from 0 to 1"),
        (Fault::port_down(2, NOW), "at most 1"),
        (Fault::request(1, Status::Success), "RETRY_EXC_ERR"),
        (Fault::call("loss=1%;ibv_reg_mr", 1, libc::EIO), "The forms are"),
        (Fault::call("ibv_post_recv", 1, libc::EIO), "opened with a fault"),
    ];
    for (fault, words) in refusals {
        assert_refused(device.inject(fault), ErrorKind::InvalidInput, &[words]);
    }
    let options = DeviceOptions::new().faults([Fault::loss(0.1)]);
    assert_refused(options.clone().name("mlx5_0").open(), ErrorKind::Unsupported, &["soft0"]);
    let on_infiniband = options.name("soft0").link(LinkLayer::InfiniBand).open();
    assert_refused(on_infiniband, ErrorKind::InvalidInput, &["infiniband"]);
}

#[test]
fn counters_tell_of_the_peer_the_traffic_and_missing_receives() {
    each_soft(|setup| {
        let (mut a, mut b) = setup.pair();
        a.qp.post_send(SendRequest::send(b"early")).unwrap();
        eventually(|| (a.qp.counters().unwrap().rnrs > 0).then_some(()));
        b.qp.post_recv(setup.buffer(8)).unwrap();
        drop((a.next(), b.next()));
        let target = setup.exposed(100);
        a.run(SendRequest::write(setup.buffer(100), target.remote())).result().unwrap();
        a.assert_reaches(&mut b);
        let (ours, theirs) = (a.qp.counters().unwrap(), b.qp.counters().unwrap());
        assert_eq!(ours.peer, Some((setup.device.gid().gid, b.qp.qp_num())));
        assert_eq!((ours.uses_udp, ours.last_error), (setup.way == Way::Udp, None));
        assert_eq!((ours.sent_messages, ours.sent_bytes, ours.received_messages), (3, 105, 0));
        assert_eq!((theirs.received_messages, theirs.received_bytes), (2, 5));
        assert!(theirs.rnrs > 0);
    });
}
