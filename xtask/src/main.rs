//! Development tasks, run as `cargo xtask`.

mod bindings;
mod cc;
mod compare;
mod cross;
mod flow;
mod instructions;
mod interop;
mod net;
mod python;
mod stress;
mod workspace;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Check our declarations against the headers of rdma-core 65, HIP and CUDA
    Bindings(bindings::Args),
    /// Measure soft0 in turns with UCX and the baselines, and print the ratios
    Compare(compare::Args),
    /// Count the instructions of one small message, and fail if they have risen
    Instructions(instructions::Args),
    /// Run libibverbs programs on soft0, and the safe API on Soft-RoCE in a VM
    Interop(interop::Args),
    /// Check that the crates compile with the oldest Rust that they name, also for aarch64
    Msrv,
    /// Build the wheel in target/wheels, and run its tests and type checks on two Pythons
    Python {
        /// Build it without optimization, as CI does
        #[arg(long)]
        quick: bool,
    },
    /// Put soft0 through random verbs, packet faults, hostile peers and great numbers
    Stress(stress::Args),
    /// Given by this task to itself in the VM: run programs for the task outside
    #[command(hide = true)]
    Agent,
    /// Likewise, outside: have the agent run a program
    #[command(hide = true)]
    AskAgent { words: Vec<String> },
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Bindings(args) => bindings::run(args),
        Task::Compare(args) => compare::run(&args),
        Task::Instructions(args) => instructions::run(&args),
        Task::Interop(args) => interop::run(&args),
        Task::Msrv => cross::check(),
        Task::Python { quick } => python::check(if quick { "dev" } else { "release" }),
        Task::Stress(args) => stress::run(&args),
        Task::Agent => net::remote::serve(),
        Task::AskAgent { words } => net::remote::ask(&words),
    }
}
