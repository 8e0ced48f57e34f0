//! What arrives: everything, once, in order and unchanged.

use anyverbs_proto::Psn;
use anyverbs_proto::packet::Operation::*;
use anyverbs_proto::packet::{Extra, Service};
use anyverbs_proto::transport::TransportParams;

use crate::link::{Faults, once};
use crate::simulation::{MTU, PARAMS, Simulation};
use crate::work::{Random, mixture};

pub(crate) fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("TEST_SEEDS").map_or(100, |seeds| seeds.parse().unwrap())
}

/// A connection whose parameters, work and faults all follow from `seed`. Its PSNs soon wrap.
pub(crate) fn anything(service: Service, seed: u64) -> Simulation {
    println!("seed {seed}");
    let rng = &mut Random::new(seed);
    let params = TransportParams {
        service,
        mtu: rng.pick(&[256, 1024, 4096]),
        max_rd_atomic: rng.pick(&[1, 2, 16, 255]),
        offers_extensions: rng.percent(70),
        // With this much loss, any limit on retries is reached now and then.
        total_timeout: None,
        ..PARAMS
    };
    let mut simulation = Simulation::new(params, Psn::new(Psn::MAX - rng.below(200)), seed);
    simulation.queue.posted = mixture(rng, service, params.mtu, 80);
    let [loss, doubling, reordering] = [(); 3].map(|()| rng.pick(&[0, 1, 10, 25]));
    simulation.set_faults(Faults { loss, doubling, reordering });
    simulation.host.unready = rng.pick(&[0, 0, 5]);
    simulation.host.busy_percent = rng.pick(&[0, 0, 10]);
    simulation
}

#[test]
fn rc_delivers_every_operation_whatever_the_network_does() {
    seeds().for_each(|seed| anything(Service::Rc, seed).deliver());
}

#[test]
fn xrc_delivers_every_operation_whatever_the_network_does() {
    seeds().for_each(|seed| anything(Service::Xrc, seed).deliver());
}

#[test]
fn a_tenth_of_all_packets_lost_exhausts_no_retries() {
    for seed in seeds() {
        let mut simulation = anything(Service::Rc, seed);
        (simulation.params.total_timeout, simulation.host.busy_percent) = (PARAMS.total_timeout, 0);
        simulation.set_faults(Faults { loss: 10, ..Faults::default() });
        simulation.deliver();
    }
}

#[test]
fn a_request_that_is_put_off_counts_as_one_message() {
    let mut simulation = Simulation::of(&[(FetchAdd, 8), (Read, 8), (Send, 8)].repeat(10));
    simulation.host.busy_percent = 30;
    simulation.deliver();
    assert_eq!(simulation.host.link.log.iter().map(|(_, it)| it.msn).max(), Some(30));
}

#[test]
fn atomics_whose_answers_are_lost_are_carried_out_once() {
    let mut simulation = Simulation::of(&[(FetchAdd, 8); 600]);
    simulation.queue.posted.iter_mut().for_each(|work| work.request.word = 1);
    (simulation.params.max_rd_atomic, simulation.host.link.faults.loss) = (255, 20);
    simulation.deliver();
    assert!(simulation.queue.link.log.len() > 600);
}

#[test]
fn an_acknowledgement_does_not_complete_a_read_whose_response_was_lost() {
    let mut simulation = Simulation::of(&[(Read, 8), (Send, 8)]);
    simulation.host.link.drops = once(|response| response.operation == ReadResponse);
    simulation.deliver();
}

#[test]
fn a_fenced_write_is_not_seen_by_a_read_that_is_repeated() {
    let mut simulation = Simulation::of(&[(Read, 4 * MTU), (Write, 4 * MTU)]);
    simulation.queue.posted[1].request.is_fenced = true;
    simulation.host.link.drops = once(|response| response.is_last);
    simulation.deliver();
}

#[test]
fn no_more_reads_are_in_flight_than_max_rd_atomic() {
    let mut simulation = Simulation::of(&[(Read, 8); 20]);
    simulation.params.max_rd_atomic = 3;
    let mut most = 0;
    while simulation.step().unwrap() {
        most = most.max(simulation.queue.link.log.len() - simulation.queue.completed.len());
    }
    assert_eq!((most, simulation.queue.completed.len()), (3, 20));
}

#[test]
fn only_a_message_that_takes_a_receive_is_solicited() {
    let mut simulation = Simulation::of(&[(Send, 8), (Write, 8), (Write, 8), (Read, 8)]);
    let extras = [Extra::None, Extra::Immediate(1), Extra::None, Extra::None];
    for (work, extra) in simulation.queue.posted.iter_mut().zip(extras) {
        (work.request.solicited, work.request.extra) = (true, extra);
    }
    assert_eq!(simulation.run(), Ok(()));
    let bits = simulation.queue.link.log.iter().map(|(_, header)| header.solicited);
    assert_eq!(bits.collect::<Vec<_>>(), [true, true, false, false]);
}

#[test]
fn a_message_is_acknowledged_though_the_responder_ends_in_the_middle_of_the_next() {
    for operation in [Send, Write] {
        let mut simulation = Simulation::of(&[(Send, 8)]);
        simulation.deliver();
        simulation.post(operation, 8);
        simulation.post(operation, 100 * MTU);
        while simulation.host.effects.len() < 2 {
            assert_eq!(simulation.step(), Ok(true));
        }
        // A SEND's ACK has left already, in case the process is killed.
        let last = simulation.responder.take().unwrap().take_last_ack(&PARAMS);
        assert_eq!(last.is_some(), operation == Write);
        last.into_iter().for_each(|ack| simulation.host.link.send(&ack.header, &ack.payload));
        assert!(simulation.run().is_err() && simulation.queue.completed.len() == 2);
    }
}
