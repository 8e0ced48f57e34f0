//! The table of counters that is printed when the program ends.

use std::fmt::Write;
use std::sync::Mutex;

use anyverbs_proto::Cause;
use anyverbs_proto::completion::status_name;

use crate::extensions::Counters;
use crate::os::fork::PerProcess;
use crate::os::unpoisoned;
use crate::qp::QpConfig;

/// So that a program which makes queue pairs for ever does not grow.
const MAX_ROWS: usize = 10_000;

const HEADINGS: [&str; 13] = [
    "qp",
    "type",
    "peer",
    "transport",
    "sent",
    "bytes",
    "received",
    "bytes",
    "retransmissions",
    "rnrs",
    "drops",
    "faults",
    "last error",
];

#[derive(Default)]
struct Table {
    rows: Vec<[String; HEADINGS.len()]>,
    left_out: u64,
}

static TABLE: PerProcess<Mutex<Table>> = PerProcess::new();

/// Adds the row of a queue pair that is ending.
pub(crate) fn remember(qp: &QpConfig, it: &Counters) {
    let peer = |(gid, qp_num): (std::net::Ipv6Addr, u32)| match gid.is_unspecified() {
        true => format!("{qp_num:#x}"),
        false => format!("{qp_num:#x}@{}", gid.to_canonical()),
    };
    let error = |cause: Cause| format!("{}: {cause}", status_name(cause.status()));
    let row = [
        format!("{:#x}", qp.qp_num),
        qp.qp_type.short_name().into(),
        it.peer.map_or("-".into(), peer),
        if it.uses_udp { "udp" } else { "shm" }.into(),
        it.sent_messages.to_string(),
        it.sent_bytes.to_string(),
        it.received_messages.to_string(),
        it.received_bytes.to_string(),
        it.retransmissions.to_string(),
        it.rnrs.to_string(),
        it.drops.to_string(),
        it.faults.to_string(),
        Cause::from_code(it.last_error).map_or("-".into(), error),
    ];
    let table = &mut *unpoisoned(TABLE.get().lock());
    if table.rows.len() < MAX_ROWS { table.rows.push(row) } else { table.left_out += 1 }
}

pub(crate) fn print() {
    let Table { mut rows, left_out } = std::mem::take(&mut *unpoisoned(TABLE.get().lock()));
    if rows.is_empty() {
        return;
    }
    rows.insert(0, HEADINGS.map(String::from));
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: [usize; HEADINGS.len()] = std::array::from_fn(width);
    let mut text = format!("the queue pairs of process {}:", std::process::id());
    for [cells @ .., last] in &rows {
        text.push('\n');
        cells.iter().zip(widths).for_each(|(cell, width)| _ = write!(text, "{cell:width$}  "));
        text.push_str(last);
    }
    if left_out > 0 {
        let _ = write!(text, "\nand {left_out} more");
    }
    crate::error::say(text);
}
