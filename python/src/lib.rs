//! The extension module of the Python package. The comments on its classes are their docstrings.
//!
//! ```text
//! engine, memory, ticket, lease, transfer    the classes that `anyverbs` exports
//! pools, addresses                           what `_pools.py` and `mooncake.py` are built on
//! tensor, dlpack, buffer                     where another library's memory lies
//! shape, wait, fork, error                   indexing, waiting, ownership and exceptions
//! ```
//!
//! None of the engine's threads ever takes the GIL, so none can deadlock with it or outlive it.

mod addresses;
mod buffer;
mod dlpack;
mod engine;
mod error;
mod fork;
mod lease;
mod memory;
mod pools;
mod shape;
mod tensor;
mod ticket;
mod transfer;
mod wait;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `anyverbs` command.
#[pyfunction]
fn run_command(py: Python<'_>, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| anyverbs_cli::main(program, arguments))
}

/// The compiled part of anyverbs. Import from `anyverbs` instead.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        addresses::{LocalTable, PeerTable, register_address},
        engine::{Engine, close_engines},
        lease::{Lease, Pending},
        memory::Memory,
        pools::{RawAllocation, RawPool, after_fork, before_fork, locations},
        run_command,
        ticket::Ticket,
        transfer::{Transfer, on_collection},
        wait::{Waiter, Wakeups},
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
