//! What a program prints and writes when asked: the log, the counters, the trace and its leaks.

use std::{env, fs, mem, process};

use anyverbs::*;
use anyverbs_proto::packet::{Envelope, Header, Operation};

use crate::harness::*;

/// In a child, sends one message and leaks the sender. In the parent, returns the child's stderr.
fn stderr_of_child(variable: &str, value: impl AsRef<std::ffi::OsStr>) -> String {
    if role().is_some() {
        let setup = Setup::on(DeviceOptions::new().name("soft0"), Api::Auto, Way::Direct, false);
        let (mut a, mut b) = setup.pair();
        b.qp.post_recv(setup.buffer(8)).unwrap();
        a.run(SendRequest::send(b"hello")).result().unwrap();
        b.next().result().unwrap();
        mem::forget(a.qp);
        drop((a.cq, b, setup));
        process::exit(0);
    }
    let output = rerun("child").env(variable, value).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{stderr}");
    stderr
}

#[test]
fn log_shows_each_verb_with_its_arguments_and_result() {
    let log = stderr_of_child("ANYVERBS_LOG", "debug");
    let lines = [
        ["ibv_open_device(", "soft0"],
        ["ibv_create_qp", "qp_type=RC"],
        ["ibv_modify_qp(", "{qp_state=ReadyToReceive, qp_access_flags=0x"],
        ["ibv_post_send(", "opcode=SEND"],
        ["ibv_poll_cq(", "a receive: success, byte_len=5}"],
        ["ibv_destroy_qp(", ") = 0"],
    ];
    for words in lines {
        assert!(
            log.lines().any(|line| words.iter().all(|it| line.contains(it))),
            "{words:?}: {log}"
        );
    }
}

#[test]
fn stats_have_a_row_for_each_queue_pair_whether_destroyed_or_not() {
    let stats = stderr_of_child("ANYVERBS_STATS", "1");
    let rows: Vec<Vec<_>> =
        stats.lines().skip(2).map(|it| it.split_whitespace().collect()).collect();
    let [receiver, sender] = &rows[..] else { panic!("{stats}") };
    assert_eq!(
        sender[1..8],
        ["RC", &format!("{}@127.0.0.1", receiver[0]), "shm", "1", "5", "0", "0"]
    );
    assert_eq!(receiver[4..], ["0", "0", "1", "5", "0", "0", "0", "0", "-"]);
}

#[test]
fn strict_mode_reports_what_is_alive_at_the_end() {
    let report = stderr_of_child("ANYVERBS_STRICT", "1");
    assert!(
        report.contains("alive as the program ends: ") && report.contains("1 ibv_qp"),
        "{report}"
    );
}

#[test]
fn trace_holds_each_packet_once_and_no_file_is_overwritten() {
    let folder = env::temp_dir().join(format!("anyverbs-trace-{}", process::id()));
    if role().is_none() {
        fs::create_dir(&folder).unwrap();
    }
    let path = folder.join("trace.pcap");
    assert_eq!(stderr_of_child("ANYVERBS_PCAP", &path), "");
    let trace = fs::read(&path).unwrap();
    assert!(stderr_of_child("ANYVERBS_PCAP", &path).contains("exists, so packets go to"));
    assert_eq!(
        (fs::read(&path).unwrap(), fs::read_dir(&folder).unwrap().count()),
        (trace.clone(), 2)
    );
    fs::remove_dir_all(folder).unwrap();

    let word = |at: usize| u32::from_ne_bytes(trace[at..][..4].try_into().unwrap()) as usize;
    let (mut at, mut packets) = (24, Vec::new());
    while at < trace.len() {
        let (ip, packet) = trace[at + 16..][..word(at + 8)].split_at(28);
        assert_eq!((ip[0], ip[9], &ip[22..24]), (0x45, 17, &4791_u16.to_be_bytes()[..]));
        let address = ([127, 0, 0, 1], anyverbs_support::udp::port()).into();
        assert!(Envelope { source: address, destination: address }.verify(packet, 0).is_some());
        let (header, payload) = Header::decode(packet).unwrap();
        packets.push((header.operation, packet[payload].to_vec()));
        at += 16 + word(at + 8);
    }
    // A slow machine may make it send the message again.
    assert_eq!(packets[0], (Operation::Send, b"hello".to_vec()));
    assert!(packets.iter().any(|(operation, _)| *operation == Operation::Ack));
}
