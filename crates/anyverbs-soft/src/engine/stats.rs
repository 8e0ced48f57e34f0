//! The table of counters that is printed when the program ends.

use std::fmt::Write as _;
use std::io::{Cursor, Write as _};
use std::sync::Mutex;

use anyverbs_proto::Cause;
use anyverbs_proto::completion::status_name;

use crate::extensions::Counters;
use crate::os::fork::PerProcess;
use crate::os::unpoisoned;
use crate::qp::QpConfig;

/// So that a program which makes queue pairs for ever does not grow.
const MAX_ROWS: usize = 10_000;

const HEADINGS: [&str; 14] = [
    "qp",
    "device",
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
    has_several_devices: bool,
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
        qp.nic.name(),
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
    table.has_several_devices |= qp.nic.fabric.port_map.devices > 1;
    if table.rows.len() < MAX_ROWS { table.rows.push(row) } else { table.left_out += 1 }
}

/// It allocates nothing.
pub(crate) fn print_none() {
    let mut line = Cursor::new([0; 64]);
    let _ = writeln!(line, "anyverbs: process {} used no queue pair", std::process::id());
    let _ = rustix::io::write(rustix::stdio::stderr(), &line.get_ref()[..line.position() as usize]);
}

pub(crate) fn print() {
    let Table { mut rows, left_out, has_several_devices } =
        std::mem::take(&mut *unpoisoned(TABLE.get().lock()));
    if rows.is_empty() {
        return print_none();
    }
    rows.insert(0, HEADINGS.map(String::from));
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: [usize; HEADINGS.len()] = std::array::from_fn(width);
    let mut text = format!("the queue pairs of process {}:", std::process::id());
    for [cells @ .., last] in &rows {
        text.push('\n');
        for ((cell, width), heading) in cells.iter().zip(widths).zip(HEADINGS) {
            if has_several_devices || heading != "device" {
                let _ = write!(text, "{cell:width$}  ");
            }
        }
        text.push_str(last);
    }
    if left_out > 0 {
        let _ = write!(text, "\nand {left_out} more");
    }
    crate::error::say(text);
}
