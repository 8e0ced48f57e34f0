//! Members that join, leave, die and stop as real processes do.

use std::process::Command;
use std::{env, thread};

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::crowd::{Crowd, play_member, this_test};
use super::*;

/// A crowd whose members have the indices of their places.
fn in_order(local: SocketAddr, count: usize) -> Crowd {
    let mut crowd = Crowd::new(local, 0);
    (0..count).for_each(|_| crowd.start().wait_until_done());
    crowd
}

#[test]
fn sixty_four_members_join_at_once_and_half_are_killed() {
    play_member();
    let mut crowd = Crowd::new(free_port(), 64);
    crowd.assert_all_are_reached("at first");
    crowd.members.drain(..32);
    crowd.assert_all_are_reached("after the deaths");
}

#[test]
fn a_member_can_move_to_the_place_that_a_stopped_one_still_claims() {
    play_member();
    let mut crowd = in_order(free_port(), 3);
    crowd.members[2].stop(true);
    crowd.members.remove(0);
    (0..2).for_each(|_| crowd.start().wait_until_done());
    crowd.members.remove(2);
    crowd.assert_all_are_reached("while one is stopped");
    crowd.members[1].stop(false);
    crowd.assert_all_are_reached("once it runs again");
}

#[test]
fn the_end_of_a_child_that_kept_a_dead_members_socket_is_noticed() {
    play_member();
    let mut crowd = in_order(free_port(), 2);
    let mut parent = crowd.members.remove(0);
    parent.fork();
    parent.kill();
    crowd.start().wait_until_done();
    crowd.assert_all_are_reached("while the child lives");
    drop(parent);
    crowd.assert_all_are_reached("after the child");
}

#[test]
fn joins_exits_deaths_and_stops_in_any_order_cut_nobody_off() {
    play_member();
    let seeds = env::var("ANYVERBS_TEST_SEEDS").map_or(3, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
        let mut below = |limit: usize| rng.next_u32() as usize % limit;
        let mut crowd = Crowd::new(free_port(), 6);
        // Some are stopped on their way out, and stay so.
        let mut leavers = Vec::new();
        for step in 0..48 {
            let victim = below(crowd.members.len());
            match below(8) {
                _ if crowd.members.len() < 3 => _ = crowd.start(),
                0..3 => _ = crowd.start(),
                3 => drop(crowd.members.remove(victim)),
                4 => {
                    let mut leaver = crowd.members.remove(victim);
                    leaver.ask_to_leave();
                    thread::sleep(Duration::from_micros(below(200) as u64));
                    leaver.stop(below(2) == 0);
                    leavers.push(leaver);
                }
                5 => crowd.members.last_mut().unwrap().stop(true),
                _ => crowd.members[victim].stop(below(2) == 0),
            }
            // The next blow falls while the members are dealing with this one.
            thread::sleep(Duration::from_micros(below(8000) as u64));
            if step % 8 == 7 {
                crowd.assert_all_are_reached(&format!("after step {step} of seed {seed}"));
            }
        }
        crowd.members.iter_mut().for_each(|member| member.stop(false));
        crowd.assert_all_are_reached(&format!("at the end of seed {seed}"));
    }
}

#[test]
#[ignore = "needs `ip`, `unshare` and user namespaces"]
fn members_find_their_places_while_the_loopback_interface_is_down() {
    const INSIDE: &str = "ANYVERBS_TEST_NAMESPACE";
    play_member();
    if env::var_os(INSIDE).is_none() {
        let mut unshare = Command::new("unshare");
        unshare.arg("-rn").arg(env::current_exe().unwrap()).args(this_test()).env(INSIDE, "");
        return assert!(unshare.status().unwrap().success());
    }
    let mut crowd = Crowd::new((Ipv4Addr::UNSPECIFIED, 4791).into(), 8);
    crowd.members.remove(0);
    // By then they have given up probing.
    thread::sleep(Duration::from_secs(4));
    assert!(Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
    crowd.assert_all_are_reached("without a probe");
}
