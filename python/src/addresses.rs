//! Transfers between raw addresses, which `mooncake.py` makes.

use std::collections::BTreeMap;

use anyverbs::pools::Location;
use anyverbs_engine::{self as rust, ErrorKind, Layout};
use pyo3::prelude::*;

use crate::engine::{self, Engine, SHORT};
use crate::error::{OrRaise, invalid};
use crate::memory::{Memory, Registered};
use crate::shape::Shape;
use crate::ticket::Ticket;
use crate::{pools, transfer};

/// Registers memory that the caller keeps valid for as long as the result or its transfers live.
#[pyfunction]
pub(crate) fn register_address(
    py: Python<'_>,
    engine: &Engine,
    address: usize,
    len: usize,
) -> PyResult<Memory> {
    engine.0.get()?;
    let location = py.detach(|| Location::of(std::ptr::without_provenance(address)));
    #[allow(unsafe_code)]
    // SAFETY: Mooncake's API has the caller vouch for the range, and the docs say so.
    let found = unsafe { pools::find(py, (location, address, len), false, ()) }?;
    Memory::register(py, &engine.0, found, Shape::new(1, &[len], None).map_err(invalid)?)
}

/// Ranges of addresses, each as its start, its length and a value, in ascending order.
struct Table<T>(Vec<(usize, usize, T)>);

impl<T> Table<T> {
    fn new(ranges: impl Iterator<Item = (usize, usize, T)>) -> Self {
        let mut ranges = Vec::from_iter(ranges);
        ranges.sort_by_key(|range| range.0);
        Self(ranges)
    }

    /// The index of the range that holds these bytes, and their offset in it.
    fn find(&self, side: &str, address: usize, len: usize) -> PyResult<(usize, usize)> {
        let index = self.0.partition_point(|range| range.0 <= address).checked_sub(1);
        let found = index.map(|index| (index, address - self.0[index].0));
        found.filter(|&(index, offset)| offset.saturating_add(len) <= self.0[index].1).ok_or_else(|| {
            invalid(format_args!(
                "the {len} bytes at the {side} address {address:#x} are not in one registered buffer"
            ))
        })
    }
}

/// A peer's buffers, from the address and the ticket of each.
#[pyclass(frozen, module = "anyverbs._native")]
pub(crate) struct PeerTable(Table<rust::Ticket>);

#[pymethods]
impl PeerTable {
    #[new]
    fn new(buffers: Vec<(usize, Py<Ticket>)>) -> Self {
        let tickets = buffers.iter().map(|(address, it)| (*address, &it.get().ticket));
        Self(Table::new(tickets.map(|(address, it)| (address, it.len(), it.clone()))))
    }
}

/// An engine's own buffers, from the address and the memory of each.
#[pyclass(frozen, module = "anyverbs._native")]
pub(crate) struct LocalTable {
    buffers: Table<Registered>,
    engine: engine::Shared,
}

/// The offset here, the offset there and the length.
type Piece = (usize, usize, usize);

#[pymethods]
impl LocalTable {
    #[new]
    fn new(engine: &Engine, buffers: Vec<(usize, Py<Memory>)>) -> Self {
        let memories = buffers.iter().map(|(address, memory)| (*address, memory.get()));
        let ranges = memories.map(|(address, it)| (address, it.nbytes(), it.registered.clone()));
        Self { buffers: Table::new(ranges), engine: engine.0.clone() }
    }

    /// Moves the pieces, as one transfer for each pair of buffers, and waits for them.
    fn transfer(
        &self,
        py: Python<'_>,
        is_write: bool,
        peer: &PeerTable,
        ours: Vec<usize>,
        theirs: Vec<usize>,
        lengths: Vec<usize>,
    ) -> PyResult<()> {
        let (peer, counts) = (&peer.0, [ours.len(), theirs.len(), lengths.len()]);
        if counts != [lengths.len(); 3] {
            return Err(invalid(format_args!("the three lists differ in length: {counts:?}")));
        }
        let total = lengths.iter().fold(0_usize, |total, &len| total.saturating_add(len));
        let mut pairs = BTreeMap::<_, Vec<Piece>>::new();
        for ((ours, theirs), len) in ours.into_iter().zip(theirs).zip(lengths).filter(|it| it.1 > 0)
        {
            let (ours, theirs) =
                (self.buffers.find("local", ours, len)?, peer.find("peer's", theirs, len)?);
            pairs.entry((ours.0, theirs.0)).or_default().push((ours.1, theirs.1, len));
        }
        let engine = self.engine.get()?;
        let start = |(ours, theirs): (usize, usize), pieces: &[Piece]| {
            let (memory, _) = self.buffers.0[ours].2.even_if_inherited();
            let view = memory.view(Layout::pieces(pieces.iter().map(|it| (it.0, it.2))));
            let part =
                peer.0[theirs].2.part(Layout::pieces(pieces.iter().map(|it| (it.1, it.2))))?;
            Ok(if is_write { engine.write(view, &part) } else { engine.read(view, &part) })
        };
        let all = || pairs.iter().map(|(&pair, pieces)| start(pair, pieces)).collect();
        let transfers: rust::Result<Vec<_>> = if total <= SHORT { all() } else { py.detach(all) };
        let transfers = transfers.or_raise()?;
        let result = transfers.iter().zip(&pairs).try_for_each(|(transfer, (&pair, pieces))| {
            match transfer::finish(py, transfer)? {
                // Mooncake allows a target to have a byte twice. The last piece wins here.
                Err(error) if error.kind() == ErrorKind::InvalidInput => {
                    pieces.chunks(1).try_for_each(|piece| {
                        transfer::finish(py, &start(pair, piece).or_raise()?)?.or_raise()
                    })
                }
                result => result.or_raise(),
            }
        });
        if result.is_err() {
            py.detach(|| {
                transfers.iter().for_each(rust::Transfer::cancel);
                drop(transfers);
            });
        }
        result
    }
}
