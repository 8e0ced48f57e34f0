//! Members that join, leave, die and stop as real processes do.

use std::process::Command;
use std::{env, thread};

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::children::{Children, run_member_if_child, this_test};
use super::*;

/// A group whose members have the indices of their places.
fn in_order(local: SocketAddr, count: usize) -> Children {
    let mut children = Children::new(local, 0);
    (0..count).for_each(|_| children.start().wait_until_done());
    children
}

#[test]
fn sixty_four_members_join_at_once_and_half_are_killed() {
    run_member_if_child();
    let mut children = Children::new(free_port(), 64);
    children.assert_all_are_reached("at first");
    children.members.drain(..32);
    children.assert_all_are_reached("after the deaths");
}

#[test]
fn a_member_can_move_to_the_place_that_a_stopped_one_still_claims() {
    run_member_if_child();
    let mut children = in_order(free_port(), 3);
    children.members[2].stop(true);
    children.members.remove(0);
    (0..2).for_each(|_| children.start().wait_until_done());
    children.members.remove(2);
    children.assert_all_are_reached("while one is stopped");
    children.members[1].stop(false);
    children.assert_all_are_reached("once it runs again");
}

#[test]
fn the_end_of_a_child_that_kept_a_dead_members_socket_is_noticed() {
    run_member_if_child();
    let mut children = in_order(free_port(), 2);
    let mut parent = children.members.remove(0);
    parent.fork();
    parent.kill();
    children.start().wait_until_done();
    children.assert_all_are_reached("while the child lives");
    drop(parent);
    children.assert_all_are_reached("after the child");
}

#[test]
fn joins_exits_deaths_and_stops_in_any_order_cut_nobody_off() {
    run_member_if_child();
    let seeds = env::var("TEST_SEEDS").map_or(3, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
        let mut below = |limit: usize| rng.next_u32() as usize % limit;
        let mut children = Children::new(free_port(), 6);
        // Some are stopped on their way out, and stay so.
        let mut leavers = Vec::new();
        for step in 0..48 {
            let victim = below(children.members.len());
            match below(8) {
                _ if children.members.len() < 3 => _ = children.start(),
                0..3 => _ = children.start(),
                3 => drop(children.members.remove(victim)),
                4 => {
                    let mut leaver = children.members.remove(victim);
                    leaver.ask_to_leave();
                    thread::sleep(Duration::from_micros(below(200) as u64));
                    leaver.stop(below(2) == 0);
                    leavers.push(leaver);
                }
                5 => children.members.last_mut().unwrap().stop(true),
                _ => children.members[victim].stop(below(2) == 0),
            }
            // The next change comes while the members are dealing with this one.
            thread::sleep(Duration::from_micros(below(8000) as u64));
            if step % 8 == 7 {
                children.assert_all_are_reached(&format!("after step {step} of seed {seed}"));
            }
        }
        children.members.iter_mut().for_each(|member| member.stop(false));
        children.assert_all_are_reached(&format!("at the end of seed {seed}"));
    }
}

#[test]
#[ignore = "needs `ip`, `unshare` and user namespaces"]
fn members_find_their_places_while_the_loopback_interface_is_down() {
    const INSIDE: &str = "TEST_NAMESPACE";
    run_member_if_child();
    if env::var_os(INSIDE).is_none() {
        let mut unshare = Command::new("unshare");
        unshare.arg("-rn").arg(env::current_exe().unwrap()).args(this_test()).env(INSIDE, "");
        return assert!(unshare.status().unwrap().success());
    }
    let mut children = Children::new((Ipv4Addr::UNSPECIFIED, 4791).into(), 8);
    children.members.remove(0);
    // By then they have given up probing.
    thread::sleep(Duration::from_secs(4));
    assert!(Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
    children.assert_all_are_reached("without a probe");
}
