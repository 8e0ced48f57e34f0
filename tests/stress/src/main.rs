//! Stress tests of `soft0` through the C ABI. `cargo xtask stress` runs them in a network of their
//! own.

mod deadline;
mod qp;
mod sequences;
mod stream;
mod verbs;

use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Args {
    row: Row,
    /// Sequences have this seed and those after it
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many sequences or messages
    #[arg(long)]
    count: u32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Row {
    /// Random verbs against the model, in shared memory
    ModelShm,
    /// The same over UDP
    ModelUdp,
    /// The same on Soft-RoCE's rxe0
    ModelRxe,
    /// Checked RC messages under packet faults
    Faults,
}

fn main() -> anyhow::Result<()> {
    let Args { row, seed, count } = Args::parse();
    let seeds = seed..seed.saturating_add(count.into());
    let report = match row {
        Row::ModelShm => sequences::in_shared_memory(seeds),
        Row::ModelUdp => sequences::over_udp(seeds),
        Row::ModelRxe => sequences::on_soft_roce(seeds),
        Row::Faults => stream::under_faults(seed, count.into()),
    };
    println!("{}", report?);
    Ok(())
}
