//! Development tasks, run as `cargo xtask`.

mod bindings;
mod compare;
mod interop;
mod workspace;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Check anyverbs-sys against a C compiler's view of rdma-core 65's headers
    Bindings(bindings::Args),
    /// Measure soft0 in turns with UCX and the baselines, and print the ratios
    Compare(compare::Args),
    /// Run the API tests, the command and the examples on Soft-RoCE in a VM
    Interop(interop::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Bindings(args) => bindings::run(args),
        Task::Compare(args) => compare::run(&args),
        Task::Interop(args) => interop::run(&args),
    }
}
