//! The classic BPF program that reads a UDP payload and answers with a socket's index.
//!
//! The kernel gives a datagram that is too short for a load to index 0, and hashes the addresses
//! if the answer is no socket's index.

use libc::{
    BPF_A, BPF_ABS, BPF_ALU, BPF_AND, BPF_H, BPF_JA, BPF_JEQ, BPF_JMP, BPF_LD, BPF_MOD, BPF_RET,
    BPF_RSH, BPF_W, SKF_AD_OFF, SKF_AD_RANDOM, sock_filter,
};

use super::probe;
use crate::limits::MAX_QP;

/// The word whose low 24 bits are the destination queue pair.
const DESTINATION: u32 = 4;
const MAD: u32 = 20;
const ATTRIBUTE: u32 = MAD + 16;
const REQUEST_ID: u32 = MAD + 24;
const REMOTE_COMMUNICATION_ID: u32 = MAD + 28;

const CM_QP: u32 = 1;
const REQ: u32 = 0x10;
const SIDR_REQ: u32 = 0x17;
const SIDR_REP: u32 = 0x18;

const QP_SHIFT: u32 = MAX_QP.ilog2();
/// An ID is 8 bits longer than a queue pair number, and begins with a range too.
const ID_SHIFT: u32 = QP_SHIFT + 8;

fn step(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: u32) -> sock_filter {
    step(BPF_LD | BPF_W | BPF_ABS, offset)
}

/// Runs `then` if the accumulator holds `value`.
fn when(value: u32, then: &[sock_filter]) -> Vec<sock_filter> {
    let test = sock_filter { jf: then.len() as u8, ..step(BPF_JMP | BPF_JEQ, value) };
    [&[test], then].concat()
}

/// Steers each range of `claims` to its index, and connection requests to any of `members`.
pub(super) fn build(claims: impl Iterator<Item = (u32, u32)>, members: u32) -> Vec<sock_filter> {
    let answer = step(BPF_RET | BPF_A, 0);
    let anyone =
        [load((SKF_AD_OFF + SKF_AD_RANDOM) as u32), step(BPF_ALU | BPF_MOD, members), answer];
    let management = [
        &[step(BPF_LD | BPF_H | BPF_ABS, ATTRIBUTE)][..],
        &when(REQ, &anyone),
        &when(SIDR_REQ, &anyone),
        &when(SIDR_REP, &[load(REQUEST_ID), step(BPF_JMP | BPF_JA, 1)]),
        &[load(REMOTE_COMMUNICATION_ID)],
        // The shift that follows for every packet does the rest.
        &[step(BPF_ALU | BPF_RSH, ID_SHIFT - QP_SHIFT)],
    ];
    let mut program = [
        &[load(0)][..],
        &when(probe::MAGIC, &[load(probe::INDEX), answer]),
        &[load(DESTINATION), step(BPF_ALU | BPF_AND, 0xff_ffff)],
        &when(CM_QP, &management.concat()),
        &[step(BPF_ALU | BPF_RSH, QP_SHIFT)],
    ]
    .concat();
    program.extend(claims.flat_map(|(range, index)| when(range, &[step(BPF_RET, index)])));
    program.push(step(BPF_RET, u32::MAX));
    program
}
