//! `cargo xtask interop`: runs others' programs on soft0, and ours on the kernel's Soft-RoCE.

mod arm;
mod cards;
mod cases;
mod cm;
mod engine;
mod exchanges;
mod guest;
mod install;
mod kernel;
mod libtest;
mod model;
mod network;
mod perftest;
mod reference;
mod routed;
mod software;
mod span;
mod stacks;
mod stage;
mod suite;
mod tally;
mod tools;
mod vm;

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use stage::Stage;
use tally::Tally;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Group {
    /// rdma-core's ibv_* programs on soft0
    Tools,
    /// perftest on soft0
    Perftest,
    /// The programs in tests/c on soft0
    Cases,
    /// Programs that use the connection manager, on soft0
    Cm,
    /// soft0 between two network namespaces, with faults
    Network,
    /// soft0 behind a router, and with small socket buffers on busy cores
    Routed,
    /// The transfer engine on four rails between two network namespaces
    Engine,
    /// UCX, libfabric, Open MPI and MPICH on soft0
    Stacks,
    /// Mooncake, NIXL, tgt and the tools that read sysfs, on soft0
    Software,
    /// The Python package with PyTorch, and a language model in two processes
    Model,
    /// rdma-core's test suite on soft0
    Suite,
    /// `cargo install` from git and from the packaged crates, `pip install`, and the GitHub Action
    Install,
    /// The API, pool and engine tests on the doubles of cards
    Cards,
    /// The API tests, the command and the examples on Soft-RoCE in a VM
    Vm,
    /// soft0 against Soft-RoCE in a VM, across a tap
    Kernel,
    /// The unit, API and process tests on aarch64 in a VM
    Arm,
    /// The programs in tests/c on Soft-RoCE in a VM, to check what they expect. Only if named
    Reference,
}

impl Group {
    fn runs_unnamed(self, quick: bool) -> bool {
        self != Self::Reference
            && !(quick && matches!(self, Self::Model | Self::Install | Self::Arm))
    }
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Try fewer combinations, as CI does
    #[arg(long)]
    quick: bool,
    /// Run only these groups
    #[arg(long, value_name = "GROUP", value_delimiter = ',')]
    only: Vec<Group>,
    /// Run only the checks whose names contain this
    #[arg(long, value_name = "SUBSTRING", default_value = "", hide_default_value = true)]
    matching: String,
    /// Given by this task to itself in the VM: the folder of programs
    #[arg(long, hide = true)]
    guest: Option<PathBuf>,
    /// Likewise: a second libibverbs to test with
    #[arg(long, hide = true, requires = "guest")]
    libibverbs: Option<PathBuf>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    if let Some(programs) = &args.guest {
        return match args.only[..] {
            [Group::Reference] => reference::run_in_guest(programs, &args.matching),
            _ => guest::run(programs, args.quick, args.libibverbs.as_deref()),
        };
    }

    let stage = Stage::new()?;
    let mut tally = Tally::new(&args.matching);
    let is_chosen = |group: &&Group| match args.only[..] {
        [] => group.runs_unnamed(args.quick),
        _ => args.only.contains(group),
    };
    for group in Group::value_variants().iter().filter(is_chosen) {
        match group {
            Group::Tools => tools::check(&stage, args.quick, &mut tally),
            Group::Perftest => perftest::check(&stage, args.quick, &mut tally),
            Group::Cases => cases::check(&stage, args.quick, &mut tally)?,
            Group::Cm => cm::check(&stage, args.quick, &mut tally),
            Group::Network => network::check(&stage, args.quick, &mut tally),
            Group::Routed => routed::check(&stage, args.quick, &mut tally),
            Group::Engine => engine::check(&stage, args.quick, &mut tally),
            Group::Stacks => stacks::check(&stage, args.quick, &mut tally),
            Group::Software => software::check(&stage, args.quick, &mut tally),
            Group::Kernel => kernel::check(&stage, &mut tally),
            Group::Suite => suite::check(&stage, &mut tally),
            Group::Model => tally.check("PyTorch, and distilgpt2 in two processes", model::check),
            Group::Install => {
                tally.check("pip install", install::check_pip);
                tally.check("cargo install", install::check);
                tally.check("the GitHub Action, after a failed link", install::check_action);
            }
            Group::Vm => tally.check("the safe API on Soft-RoCE", || vm::check_api(args.quick)),
            Group::Cards => cards::check(&stage, args.quick, &args.matching, &mut tally),
            Group::Arm => arm::check(&args.matching, &mut tally),
            Group::Reference => {
                tally.check_group("the cases on Soft-RoCE", || reference::check(&args.matching));
            }
        }
    }
    tally.finish()
}
