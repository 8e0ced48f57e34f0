//! One behaviour at a time.

use std::time::Duration;

use anyverbs_proto::cm::*;

use crate::network::{CLIENT, Network, SERVER, manager};

const ENDED: Event = Event::Disconnected { timed_out: false };

/// The client's and the server's IDs for a request that has arrived.
fn requested(net: &mut Network) -> (u32, u32) {
    let client = net.connect(7);
    net.run(1);
    (client, net.arrivals.pop().unwrap().0)
}

fn replied(net: &mut Network) -> (u32, u32) {
    let (client, server) = requested(net);
    net.accept(server, 8).unwrap();
    net.run(1);
    assert!(matches!(answer(net, CLIENT), Message::Reply(Reply { qp_num: 8, .. })));
    (client, server)
}

fn connected(net: &mut Network) -> (u32, u32) {
    let (client, server) = replied(net);
    net.sides[CLIENT].establish(net.now, client).unwrap();
    net.run(1);
    assert_eq!(net.events(SERVER), [Event::Established]);
    (client, server)
}

fn answer(net: &mut Network, side: usize) -> Message {
    match &net.events(side)[..] {
        [Event::Answered(mad)] => mad.message,
        other => panic!("{other:?}"),
    }
}

fn reason(net: &mut Network, side: usize) -> u16 {
    match answer(net, side) {
        Message::Reject(reject) => reject.reason,
        other => panic!("{other:?}"),
    }
}

/// Loses whatever is sent in the next millisecond.
fn lose_next(net: &mut Network) {
    net.loss = 100;
    net.run(1);
    net.loss = 0;
}

#[test]
fn idle_connection_needs_no_timer() {
    let net = &mut Network::new(0);
    connected(net);
    assert_eq!(net.sides.each_ref().map(Manager::next_deadline), [None, None]);
}

#[test]
fn disconnection_is_confirmed_for_a_program_that_ignores_it() {
    let net = &mut Network::new(0);
    let (client, _) = connected(net);
    net.sides[CLIENT].disconnect(net.now, client).unwrap();
    net.run(100);
    assert_eq!((net.events(CLIENT), net.events(SERVER)), (vec![], vec![ENDED]));
    net.run(3000);
    assert_eq!(net.events(CLIENT), [ENDED, Event::TimeWaitOver]);
    assert_eq!(net.events(SERVER), [Event::TimeWaitOver]);
}

#[test]
fn silent_peer_is_given_up_after_sixteen_seconds() {
    let net = &mut Network::new(0);
    let (client, _) = connected(net);
    net.loss = 100;
    net.connect(9);
    net.sides[CLIENT].disconnect(net.now, client).unwrap();
    net.run(15_000);
    assert_eq!(net.events(CLIENT), []);
    net.run(1000);
    let events = net.events(CLIENT);
    assert!(events.contains(&Event::Unreachable), "{events:?}");
    assert!(events.contains(&Event::Disconnected { timed_out: true }), "{events:?}");
}

#[test]
fn closed_port_ends_a_request_only_after_the_grace_for_a_late_server() {
    let net = &mut Network::new(0);
    net.loss = 100;
    let client = net.connect(7);
    for (millis, events) in [(250, vec![]), (50, vec![Event::PortClosed]), (20_000, vec![])] {
        net.run(millis);
        net.sides[CLIENT].port_closed(net.now, client);
        assert_eq!(net.events(CLIENT), events);
    }
}

#[test]
fn closed_port_does_not_end_a_request_that_the_peer_has_taken() {
    let net = &mut Network::new(0);
    let (client, _) = requested(net);
    net.run(300);
    assert!(!net.sides[CLIENT].is_unanswered(client));
    net.sides[CLIENT].port_closed(net.now, client);
    assert_eq!(net.events(CLIENT), []);
}

#[test]
fn slow_program_gets_more_time_but_not_for_ever() {
    let net = &mut Network::new(0);
    requested(net);
    net.run(60_000);
    assert_eq!((net.events(CLIENT), net.arrivals.len()), (vec![], 0));
    net.run(30_000);
    assert_eq!(net.events(CLIENT), [Event::Unreachable]);
    assert_eq!(reason(net, SERVER), Reject::TIMEOUT);
}

/// The client's process does not run for this long, and then sees to its timers.
fn suspend_client(net: &mut Network, seconds: u64) {
    net.now += Duration::from_secs(seconds);
    net.sides[CLIENT].expire(net.now);
}

#[test]
fn own_suspension_does_not_use_up_the_time_to_accept() {
    let net = &mut Network::new(0);
    let (_, server) = requested(net);
    net.run(1000);
    suspend_client(net, 600);
    net.run(60_000);
    net.accept(server, 8).unwrap();
    net.run(1);
    assert!(matches!(answer(net, CLIENT), Message::Reply(_)));
}

#[test]
fn own_suspensions_use_up_no_retries() {
    let net = &mut Network::new(0);
    net.connect(7);
    (0..100).for_each(|_| suspend_client(net, 5));
    assert_eq!(net.events(CLIENT), []);
    net.loss = 100;
    net.run(17_000);
    assert_eq!(net.events(CLIENT), [Event::Unreachable]);
}

#[test]
fn request_waits_for_a_paused_peer_and_is_not_repeated_meanwhile() {
    let net = &mut Network::new(0);
    let (_, server) = requested(net);
    net.run(1000);
    for _ in 0..600 {
        let client = &mut net.sides[CLIENT];
        net.now = client.next_deadline().unwrap();
        client.wait_for_paused(net.now, |_, _| true);
        client.expire(net.now);
        assert_eq!((client.next_message(), client.next_event()), (None, None));
    }
    net.run(60_000);
    net.accept(server, 8).unwrap();
    net.run(1);
    assert!(matches!(answer(net, CLIENT), Message::Reply(_)));
}

#[test]
fn lost_rejection_is_repeated_without_a_second_request() {
    let net = &mut Network::new(0);
    let (_, server) = requested(net);
    let reject = Reject { reason: Reject::CONSUMER, private_data: [5; _], ..<_>::default() };
    net.sides[SERVER].reject(net.now, server, reject).unwrap();
    net.sides[SERVER].close(net.now, server);
    lose_next(net);
    net.run(1000);
    assert!(matches!(answer(net, CLIENT), Message::Reject(it) if it.private_data == [5; _]));
    assert_eq!(net.arrivals, []);
}

#[test]
fn deferred_request_arrives_once_there_is_room() {
    let net = &mut Network::new(0);
    net.admission = Admission::Defer;
    net.connect(7);
    net.run(5000);
    assert_eq!(net.sides[SERVER].footprint(), 0);
    net.admission = Admission::Admit;
    net.run(2000);
    assert_eq!(net.arrivals.len(), 1);
}

#[test]
fn listener_may_be_a_moment_late() {
    let net = &mut Network::new(0);
    net.admission = Admission::Refuse(Reject::NO_LISTENER);
    net.connect(7);
    net.run(260);
    assert_eq!(reason(net, CLIENT), Reject::NO_LISTENER);
    net.connect(7);
    net.run(200);
    net.admission = Admission::Admit;
    net.run(60);
    assert_eq!((net.events(CLIENT), net.arrivals.len()), (vec![], 1));
}

#[test]
fn reply_to_a_withdrawn_request_is_rejected() {
    let net = &mut Network::new(0);
    let (client, server) = requested(net);
    net.sides[CLIENT].close(net.now, client);
    lose_next(net);
    net.accept(server, 8).unwrap();
    net.run(1);
    assert_eq!(reason(net, SERVER), Reject::CONSUMER);
    assert_eq!(net.events(CLIENT), []);
}

#[test]
fn restarted_peer_ends_its_stale_connection() {
    let net = &mut Network::new(0);
    connected(net);
    net.sides[CLIENT] = manager(99);
    net.connect(7);
    net.run(1);
    assert_eq!(reason(net, CLIENT), Reject::STALE);
    assert_eq!(net.events(SERVER), [ENDED]);
    connected(net);
}

#[test]
fn data_stands_in_for_a_lost_confirmation() {
    let net = &mut Network::new(0);
    let (_, server) = replied(net);
    assert_eq!(net.sides[SERVER].notify(net.now, server), Ok(true));
    assert_eq!(net.sides[SERVER].notify(net.now, server), Ok(false));
    assert_eq!(net.events(SERVER), [Event::Established]);
}

#[test]
fn stranger_cannot_end_a_connection() {
    let net = &mut Network::new(0);
    let (local_id, remote_id) = connected(net);
    let real = DisconnectRequest { local_id, remote_id, remote_qp_num: 8 };
    let other_id = DisconnectRequest { local_id: !local_id, ..real };
    let other_qp = DisconnectRequest { remote_qp_num: 9, ..real };
    for (route, request, events) in
        [(5, real, 0), (CLIENT, other_id, 0), (CLIENT, other_qp, 0), (CLIENT, real, 1)]
    {
        let mad = Mad { transaction: 0, modifier: 0, message: request.into() };
        net.sides[SERVER].receive(net.now, route, &mad, || Admission::Admit);
        assert_eq!(net.events(SERVER).len(), events, "{request:?} by {route}");
    }
}

#[test]
fn lookup_survives_a_lost_answer() {
    let net = &mut Network::new(0);
    net.sides[CLIENT].look_up(net.now, SERVER, Lookup::default());
    net.run(1);
    let (server, _) = net.arrivals.pop().unwrap();
    let reply = LookupReply { qp_num: 8, ..<_>::default() };
    net.sides[SERVER].answer(net.now, server, reply).unwrap();
    lose_next(net);
    net.run(1000);
    assert!(matches!(answer(net, CLIENT), Message::LookupReply(LookupReply { qp_num: 8, .. })));
    assert_eq!(net.arrivals, []);
}

#[test]
fn call_in_the_wrong_state_names_the_state() {
    let net = &mut Network::new(0);
    let (_, server) = connected(net);
    assert_eq!(net.accept(server, 8).unwrap_err().to_string(), "it is connected");
}
