//! What is measured.

use std::fmt;

use anyhow::{Result, ensure};
use anyverbs::pools::Location;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

const MAX_SIZE: usize = 1 << 30;
pub(super) const MAX_QPS: usize = 64;
pub(super) const MAX_PAGES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Op {
    Send,
    Write,
    Read,
    /// Fetch-and-add
    Atomic,
    /// The transfer engine's write of scattered pages
    Pages,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Measure {
    /// Half a round trip for send and write, and a whole one for read and atomic
    Latency,
    /// Messages a second, posted in lists of 16
    Rate,
    /// Bytes a second
    Bandwidth,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Memory {
    /// Allocated by the library
    Library,
    /// A Vec of the program's own
    Private,
    /// The first AMD GPU's
    Hip,
    /// The first NVIDIA GPU's
    Cuda,
}

impl Memory {
    pub(super) fn gpu(self) -> Option<Location> {
        match self {
            Self::Library | Self::Private => None,
            Self::Hip => Some(Location::Hip(0)),
            Self::Cuda => Some(Location::Cuda(0)),
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Case {
    pub(super) op: Op,
    pub(super) measure: Measure,
    pub(super) size: usize,
    pub(super) memory: Memory,
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub(super) qps: usize,
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub(super) cqs: usize,
    /// How many pieces of `size` bytes a message or a transfer has.
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub(super) pages: usize,
}

fn one() -> usize {
    1
}

fn is_one(count: &usize) -> bool {
    *count == 1
}

impl Case {
    /// Checks one that another host has asked for.
    pub(super) fn checked(self) -> Result<Self> {
        let (size, sizes) = (self.size, if self.op == Op::Atomic { 8..=8 } else { 1..=MAX_SIZE });
        ensure!(sizes.contains(&size), "the client's size is {size}, but must be in {sizes:?}");
        let (qps, range) = (self.qps, 1..=MAX_QPS);
        ensure!(range.contains(&qps), "the client's qps is {qps}, but must be in {range:?}");
        let (pages, most) = (self.pages, MAX_PAGES.min(MAX_SIZE / size));
        ensure!(
            (1..=most).contains(&pages),
            "there are {pages} pages of {size} bytes, but can be 1 to {most}"
        );
        Ok(self)
    }

    pub(super) fn columns(&self) -> [String; 4] {
        let word = |value: &dyn fmt::Debug| format!("{value:?}").to_lowercase();
        let size = match self.size {
            size if size.is_multiple_of(1 << 20) => format!("{} MiB", size >> 20),
            size if size.is_multiple_of(1 << 10) => format!("{} KiB", size >> 10),
            size => format!("{size} B"),
        };
        [word(&self.op), word(&self.measure), size, word(&self.memory)]
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [op, measure, size, memory] = self.columns();
        write!(f, "{size} {op} {measure} on {memory} memory")
    }
}

pub(super) fn parse_size(text: &str) -> Result<usize, String> {
    let text = text.trim().to_ascii_lowercase();
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let shift = match unit.trim() {
        "" | "b" => Some(0),
        "k" | "kib" => Some(10),
        "m" | "mib" => Some(20),
        "g" | "gib" => Some(30),
        _ => None,
    };
    let size = digits
        .parse::<usize>()
        .ok()
        .zip(shift)
        .and_then(|(count, shift)| count.checked_mul(1 << shift));
    size.filter(|size| (1..=MAX_SIZE).contains(size))
        .ok_or_else(|| format!("a size is 1 to {MAX_SIZE} bytes, as in 4096 or 64K"))
}

/// The cases that the flags ask for. What is not asked for by name and makes no sense is left out.
pub(super) fn select(args: &super::Args) -> Result<Vec<Case>> {
    fn or_all<T: ValueEnum>(chosen: &[T]) -> &[T] {
        if chosen.is_empty() { T::value_variants() } else { chosen }
    }
    let host = [Memory::Library, Memory::Private];
    let memories = if args.memory.is_empty() { &host[..] } else { &args.memory };
    for gpu in memories.iter().filter_map(|memory| memory.gpu()) {
        gpu.query()?;
    }
    let (qps, cqs, mut cases) = (args.qps.into(), args.cqs.into(), Vec::new());
    // These come first, since the others pin the thread that would start the engine's.
    if args.op.contains(&Op::Pages) {
        let (op, measure, pages) = (Op::Pages, Measure::Bandwidth, args.pages as usize);
        ensure!(or_all(&args.measure).contains(&measure), "--op pages measures only bandwidth");
        for &size in if args.size.is_empty() { &[32 << 10] } else { &args.size[..] } {
            for &memory in memories {
                cases.push(Case { op, measure, size, memory, qps: 1, cqs: 1, pages }.checked()?);
            }
        }
    }
    for &op in or_all(&args.op).iter().filter(|&&op| op != Op::Pages) {
        for &measure in or_all(&args.measure) {
            let is_bulk = measure == Measure::Bandwidth;
            if op == Op::Atomic && is_bulk && (args.op.is_empty() || args.measure.is_empty()) {
                continue;
            }
            let default = [if is_bulk && op != Op::Atomic { 1 << 20 } else { 8 }];
            for &size in if args.size.is_empty() { &default[..] } else { &args.size } {
                if op == Op::Atomic && size != 8 {
                    ensure!(
                        args.op.is_empty(),
                        "--size is {size}, but an atomic is always 8 bytes"
                    );
                    continue;
                }
                cases.extend(memories.iter().map(|&memory| Case {
                    op,
                    measure,
                    size,
                    memory,
                    qps,
                    cqs,
                    pages: 1,
                }));
            }
        }
    }
    Ok(cases)
}
