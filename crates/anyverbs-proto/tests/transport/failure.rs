//! Which request fails, why, and when.

use std::time::Duration;

use anyverbs_proto::packet::Extra;
use anyverbs_proto::packet::Operation::*;
use anyverbs_proto::{Cause, Psn, timer};

use crate::link::once;
use crate::simulation::{MTU, PARAMS, Simulation, TIMEOUT, TOTAL_TIMEOUT};
use crate::work::ADDRESSES;

#[track_caller]
fn assert_gives_up_on_time(mut simulation: Simulation, cause: Cause) {
    let start = simulation.now;
    assert_eq!(simulation.run(), Err(cause));
    let late = simulation.now.checked_sub(start + TOTAL_TIMEOUT).expect("it gave up early");
    assert!(late < Duration::from_millis(2), "it gave up {late:?} late");
    assert!(simulation.packets() < 1000, "it sent {} packets", simulation.packets());
}

#[test]
fn a_send_survives_exactly_rnr_retry_refusals_a_timer_apart() {
    for rnr_retry in 0..7 {
        for (refusals, result) in [(rnr_retry, Ok(())), (rnr_retry + 1, Err(Cause::NoReceive))] {
            let mut simulation = Simulation::of(&[(Send, 40 * MTU), (Send, 8)]);
            (simulation.params.rnr_retry, simulation.host.unready) = (rnr_retry, refusals.into());
            // A refusal that the network doubles counts once.
            simulation.host.link.faults.doubling = 100;
            assert_eq!(simulation.run(), result);
            let log = simulation.queue.link.log.iter();
            let tries: Vec<_> = log.filter(|(_, it)| it.psn.get() == 0).map(|it| it.0).collect();
            assert_eq!(tries.len(), usize::from(rnr_retry) + 1);
            let pause = timer::rnr_delay(PARAMS.min_rnr_timer);
            assert!(tries.windows(2).all(|two| (pause..2 * pause).contains(&(two[1] - two[0]))));
        }
    }
}

#[test]
fn each_request_has_rnr_retries_of_its_own() {
    let mut simulation = Simulation::of(&[]);
    simulation.params.rnr_retry = 2;
    for _ in 0..3 {
        simulation.host.unready = 2;
        simulation.post(Send, 8);
        simulation.deliver();
    }
}

#[test]
fn rnr_retry_of_seven_outlasts_any_timeout() {
    let mut simulation = Simulation::of(&[(Write, 3 * MTU)]);
    simulation.queue.posted[0].request.extra = Extra::Immediate(1);
    simulation.host.unready = 2000;
    simulation.deliver();
    assert!(simulation.now > 2 * TOTAL_TIMEOUT);
}

#[test]
fn a_cut_link_fails_the_request_on_time() {
    for (operation, cut) in [(Send, 0), (Write, 1), (Read, 0), (Read, 1)] {
        let mut simulation = Simulation::of(&[(Send, 8)]);
        simulation.deliver();
        simulation.post(operation, 100 * MTU);
        simulation.links()[cut].drops = Box::new(|header, _| header.psn.get() > 0);
        assert_gives_up_on_time(simulation, Cause::PeerFellSilent);
    }
}

#[test]
fn a_path_that_loses_only_full_packets_fails_the_request_on_time() {
    for operation in [Send, Read] {
        let mut simulation = Simulation::of(&[(operation, MTU + 1); 3]);
        for link in simulation.links() {
            link.drops = Box::new(|_, len| len == MTU as usize);
        }
        assert_gives_up_on_time(simulation, Cause::PeerFellSilent);
    }
}

#[test]
fn without_a_timeout_a_request_waits_for_the_link_to_return() {
    let mut simulation = Simulation::of(&[(Send, 8)]);
    (simulation.params.total_timeout, simulation.queue.link.faults.loss) = (None, 100);
    while simulation.now < 100 * TOTAL_TIMEOUT {
        assert_eq!(simulation.step(), Ok(true));
    }
    simulation.queue.link.faults.loss = 0;
    simulation.deliver();
    assert!(simulation.now < 100 * TOTAL_TIMEOUT + 2 * TIMEOUT);
}

#[test]
fn a_requester_that_was_stopped_does_not_time_out_early() {
    let mut simulation = Simulation::of(&[(Send, 8)]);
    simulation.queue.link.drops = once(|_| true);
    assert_eq!(simulation.step(), Ok(true));
    simulation.now += 100 * TOTAL_TIMEOUT;
    simulation.deliver();
}

#[test]
fn first_psns_that_differ_are_named_as_the_cause() {
    for expected in [Psn::MAX, Psn::MAX - 1000, 1000] {
        let mut simulation = Simulation::of(&[(Send, 8)]);
        simulation.expect(expected);
        assert_eq!(simulation.run(), Err(Cause::PsnMismatch), "the peer expects {expected}");
    }
}

#[test]
fn an_ack_that_only_announces_credits_does_not_put_the_blame_on_the_psn() {
    let mut simulation = Simulation::of(&[(Send, 8)]);
    simulation.queue.link.faults.loss = 100;
    simulation.responder.as_mut().unwrap().schedule_ack();
    assert_eq!(simulation.run(), Err(Cause::NoAnswer));
    assert_eq!(simulation.host.link.log.len(), 1);
}

#[test]
fn a_denied_request_fails_with_the_exact_cause_after_those_before_it() {
    let part = 2 * u64::from(MTU);
    for (operation, len, allowed) in [
        (Write, 8, 0),
        (FetchAdd, 8, 0),
        (Read, 8, 0),
        (Write, 4 * MTU, part),
        (Read, 4 * MTU, part),
    ] {
        let mut simulation = Simulation::of(&[(Read, 8), (Send, 8), (operation, len), (Send, 8)]);
        simulation.queue.posted[2].request.remote_addr = ADDRESSES - allowed;
        assert_eq!(simulation.run(), Err(Cause::RemoteBounds), "{operation:?} of {len}");
        assert_eq!((simulation.queue.completed.len(), simulation.host.effects.len()), (2, 1));
    }
}

#[test]
fn a_read_whose_response_is_lost_does_not_fail_with_a_later_denial() {
    let mut simulation = Simulation::of(&[(Read, 8), (Write, 8)]);
    simulation.queue.posted[1].request.remote_addr = ADDRESSES;
    simulation.host.link.drops = once(|response| response.operation == ReadResponse);
    assert_gives_up_on_time(simulation, Cause::NoAnswer);
}

#[test]
fn a_local_fault_waits_for_the_requests_before_it() {
    let mut simulation = Simulation::of(&[(Send, 9 * MTU), (Read, 8), (Send, 8), (Send, 8)]);
    simulation.queue.faulty = Some(2);
    simulation.queue.link.drops = once(|request| request.psn.get() == 3);
    assert_eq!(simulation.run(), Err(Cause::LocalKey));
    assert_eq!((simulation.queue.completed.len(), simulation.host.effects.len()), (2, 1));
}
