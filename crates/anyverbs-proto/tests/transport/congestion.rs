//! What delivery costs, in packets and in virtual time.

use std::time::Duration;

use anyverbs_proto::packet::Header;
use anyverbs_proto::packet::Operation::{self, *};

use crate::link::Faults;
use crate::simulation::{MTU, PARAMS, STANDARD, Simulation, WINDOW};

/// How many packets a transfer's data takes.
const PACKETS: u32 = 8000;

fn transfer(operation: Operation) -> Simulation {
    Simulation::of(&[(operation, PACKETS / 8 * MTU); 8])
}

/// Delivers what is posted. Returns the packets sent for each that was needed, and the share of the
/// link's rate that was reached.
fn cost(mut simulation: Simulation) -> (f64, f64) {
    simulation.deliver();
    let needed = simulation.requester.psn().get();
    let rate = (simulation.queue.link.packet_time * needed).div_duration_f64(simulation.now);
    (simulation.packets() as f64 / f64::from(needed), rate)
}

/// Delivers one more WRITE, and returns the most packets that were in flight in its second half.
fn window_during(simulation: &mut Simulation, packets: u32) -> u32 {
    // A short message shows the least round trip.
    simulation.post(Send, 8);
    simulation.deliver();
    let (start, mut most) = (simulation.requester.psn(), 0);
    simulation.post(Write, packets * MTU);
    while simulation.step().unwrap() {
        let arrived = simulation.responder.as_ref().unwrap().psn();
        if arrived.since(start) > packets / 2 {
            most = most.max(simulation.requester.psn().since(arrived));
        }
    }
    most
}

#[test]
fn a_clean_link_is_kept_full_and_nothing_is_sent_twice() {
    for operation in [Send, Write, Read] {
        let (packets, rate) = cost(transfer(operation));
        assert!(packets < 1.15 && rate > 0.95, "{operation:?}: {packets} at {rate}");
    }
}

#[test]
fn a_short_queue_on_the_path_is_not_flooded() {
    for operation in [Write, Read] {
        for (params, buffer) in [(PARAMS, 20), (PARAMS, 40), (PARAMS, 100), (STANDARD, 40)] {
            let mut simulation = Simulation { params, ..transfer(operation) };
            simulation.links().into_iter().for_each(|link| link.buffer = buffer);
            let (packets, rate) = cost(simulation);
            assert!(packets < 1.7 && rate > 0.1, "{operation:?}, {buffer}: {packets} at {rate}");
        }
    }
}

#[test]
fn a_round_trip_longer_than_the_first_wait_is_learnt() {
    for operation in [Write, Read] {
        let mut simulation = transfer(operation);
        simulation.links().into_iter().for_each(|link| link.delay = Duration::from_millis(25));
        let (packets, _) = cost(simulation);
        assert!(packets < 1.5, "{operation:?}: {packets}");
    }
}

#[test]
fn the_window_backs_off_under_loss_and_recovers() {
    let simulation = &mut Simulation::of(&[]);
    let [before, during, after] = [(0, 2000), (5, 2000), (0, 10_000)].map(|(loss, packets)| {
        simulation.queue.link.faults.loss = loss;
        window_during(simulation, packets)
    });
    // The socket's budget, and what the path holds.
    assert!((WINDOW..=WINDOW * 7 / 4).contains(&before), "{before}");
    assert!(during < WINDOW / 2, "{during}");
    assert!((WINDOW..=WINDOW * 7 / 4).contains(&after), "{after} after {before}");
}

#[test]
fn a_burst_of_cnps_shrinks_the_window_once_and_nothing_is_sent_twice() {
    let simulation = &mut Simulation::of(&[]);
    let before = window_during(simulation, 2000);
    simulation.post(Write, WINDOW * MTU);
    assert_eq!(simulation.step(), Ok(true));
    for _ in 0..5 {
        simulation.host.link.send(&Header { operation: Cnp, ..Header::default() }, &[]);
    }
    simulation.deliver();
    let shrunk = window_during(simulation, 600);
    assert!((before * 3 / 5..before * 4 / 5).contains(&shrunk), "{shrunk} after {before}");
    assert_eq!(simulation.queue.link.log.len() as u32, simulation.requester.psn().get());
}

#[test]
fn messages_that_arrive_together_share_one_acknowledgement() {
    let mut simulation = Simulation::of(&[(Send, 8); 50]);
    simulation.queue.link.poll = 1000;
    simulation.deliver();
    let acks = simulation.host.link.log.iter().map(|(_, ack)| (ack.psn.get(), ack.msn));
    assert_eq!(acks.collect::<Vec<_>>(), [(49, 50)]);
}

#[test]
fn a_response_acknowledges_the_messages_before_it() {
    let mut simulation = Simulation::of(&[(Send, 8), (Write, 8), (Read, 8)]);
    simulation.queue.link.poll = 1000;
    simulation.deliver();
    assert_eq!(simulation.host.link.log.len(), 1);
}

#[test]
fn faults_cost_a_bounded_number_of_packets_and_a_bounded_time() {
    for ([loss, doubling, reordering], bounds) in [
        ([1, 0, 0], [(1.3, 0.25), (2.0, 0.2)]),
        ([10, 0, 0], [(1.7, 0.025), (4.0, 0.015)]),
        ([0, 10, 0], [(1.2, 0.85), (1.2, 0.85)]),
        ([0, 0, 10], [(1.5, 0.12), (6.5, 0.08)]),
        ([10, 10, 10], [(2.0, 0.02), (11.0, 0.03)]),
    ] {
        let faults = Faults { loss, doubling, reordering };
        for (params, (most, slowest)) in [PARAMS, STANDARD].into_iter().zip(bounds) {
            for operation in [Write, Read] {
                let mut simulation = Simulation { params, ..transfer(operation) };
                simulation.set_faults(faults);
                let (packets, rate) = cost(simulation);
                assert!(
                    packets < most && rate > slowest,
                    "{operation:?}, {faults:?}: {packets} at {rate}"
                );
            }
        }
    }
}

/// How often the packets that carry the data, of whichever end, were sent.
fn data_packets(simulation: &Simulation) -> usize {
    let all = simulation.queue.link.log.iter().chain(&simulation.host.link.log);
    all.filter(|(_, it)| matches!(it.operation, Write | ReadResponse)).count()
}

#[test]
fn only_the_packets_that_were_lost_are_sent_again_and_without_a_timeout() {
    for (operation, direction) in [(Write, 0), (Read, 1)] {
        let mut simulation = Simulation::of(&[(operation, 200 * MTU)]);
        let mut lost: Vec<_> = [10, 12].into_iter().chain(50..90).collect();
        simulation.links()[direction].drops = Box::new(move |header, len| {
            len > 0 && lost.extract_if(.., |it| *it == header.psn.get()).count() > 0
        });
        simulation.deliver();
        assert_eq!(data_packets(&simulation), 200 + 42, "{operation:?}");
        assert!(simulation.now < Duration::from_millis(1));
    }
}

#[test]
fn one_timeout_repairs_a_lost_tail() {
    for (operation, direction) in [(Write, 0), (Read, 1)] {
        let mut simulation = Simulation::of(&[(operation, 100 * MTU)]);
        simulation.deliver();
        simulation.post(operation, 100 * MTU);
        let mut lost: Vec<_> = (150..200).collect();
        simulation.links()[direction].drops = Box::new(move |header, len| {
            len > 0 && lost.extract_if(.., |it| *it == header.psn.get()).count() > 0
        });
        simulation.deliver();
        // The first probe may be a packet that has arrived.
        assert!((250..=251).contains(&data_packets(&simulation)), "{operation:?}");
        assert!(simulation.now < Duration::from_millis(2), "{:?}", simulation.now);
    }
}

#[test]
fn a_peer_that_waits_for_a_core_costs_only_probes() {
    let simulation = &mut Simulation::of(&[]);
    let before = window_during(simulation, 2000);
    simulation.queue.link.poll = 30_000;
    simulation.post(Write, WINDOW * MTU);
    simulation.deliver();
    let again = simulation.queue.link.log.len() as u32 - simulation.requester.psn().get();
    assert!((2..=10).contains(&again), "{again}");
    simulation.queue.link.poll = 4;
    assert!(window_during(simulation, 1000) >= before * 3 / 4);
}

#[test]
fn a_long_path_is_filled_beyond_the_sockets_budget_though_it_swaps_packets() {
    for (operation, swaps) in [(Write, 0), (Write, 10), (Read, 10)] {
        let mut simulation = Simulation::of(&[(operation, 1000 * MTU); 30]);
        for link in simulation.links() {
            (link.delay, link.swaps) = (Duration::from_millis(5), swaps);
            link.packet_time = Duration::from_micros(10);
        }
        // The path holds four times the budget.
        let (packets, rate) = cost(simulation);
        assert!(packets < 1.1 && rate > 0.85, "{operation:?}, {swaps}: {packets} at {rate}");
    }
}

#[test]
fn packets_that_keep_coming_late_are_soon_not_taken_for_lost() {
    let mut simulation = transfer(Write);
    simulation.links().into_iter().for_each(|link| link.delay = Duration::from_millis(1));
    simulation.post(Send, 8);
    while simulation.step().unwrap() {
        // Each burst is overtaken by the next, or is not.
        let link = &mut simulation.queue.link;
        link.delay = Duration::from_micros(if link.rng.percent(10) { 1020 } else { 1000 });
    }
    simulation.check();
    let again = data_packets(&simulation) as u32 - PACKETS;
    assert!(again < PACKETS / 50, "{again}");
}

#[test]
fn a_long_path_is_filled_even_if_the_answers_come_in_bursts() {
    let simulation = &mut Simulation::of(&[]);
    simulation.links().into_iter().for_each(|link| link.delay = Duration::from_millis(20));
    assert!(window_during(simulation, 30_000) > 8 * WINDOW);
}

#[test]
fn loss_without_a_queue_leaves_a_long_path_much_of_its_window() {
    let mut simulation = Simulation::of(&[(Write, 1000 * MTU); 30]);
    for link in simulation.links() {
        (link.delay, link.packet_time) = (Duration::from_millis(2), Duration::from_micros(10));
    }
    let mut count = 0;
    simulation.queue.link.drops = Box::new(move |_, _| {
        count += 1;
        count % 1000 == 0
    });
    let (_, rate) = cost(simulation);
    assert!(rate > 0.38, "{rate}");
}
