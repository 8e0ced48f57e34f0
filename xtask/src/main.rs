//! Development tasks, run as `cargo xtask`.

mod bindings;
mod workspace;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Check anyverbs-sys against a C compiler's view of rdma-core 65's headers
    Bindings(bindings::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Bindings(args) => bindings::run(args),
    }
}
