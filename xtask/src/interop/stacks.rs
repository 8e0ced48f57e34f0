//! UCX, libfabric and MPI, with the settings that `anyverbs run` gives them.

use std::process::Command;

use anyhow::{Context, Result};
use anyverbs_support::program;

use super::span::{Span, check_carried, counted};
use super::stage::{LIMIT, Stage, Way};
use super::tally::Tally;
use crate::net::{Family, ListenPort, Machine, NETDEV, Veth, next_port};
use crate::workspace;

/// `ucx_perftest`'s tests, with a size and a count. The sizes reach its eager and rendezvous forms.
const UCX_TESTS: [(&str, u64, u64); 9] = [
    ("tag_bw", 1 << 18, 40),
    ("ucp_put_bw", 1 << 16, 100),
    ("ucp_get", 1 << 16, 100),
    ("ucp_fadd", 8, 500),
    ("tag_lat", 8, 500),
    ("tag_bw", 2000, 500),
    ("ucp_put_lat", 8, 500),
    ("ucp_add", 8, 500),
    ("ucp_cswap", 8, 500),
];
const QUICK_UCX_TESTS: usize = 4;
const RANKS: usize = 4;
const MPI_SOURCE: &str = "tests/c/stacks/mpi.c";

/// A name, conda-forge's packages, the launcher's command, and what chooses a network module.
type Mpi =
    (&'static str, &'static [&'static str], &'static str, &'static [(&'static str, &'static str)]);

const MPIS: [Mpi; 3] = [
    ("Open MPI 5 over UCX 1.20", &["openmpi=5.0", "ucx=1.20"], OPEN_MPI_LAUNCHER, &[]),
    ("MPICH 5 over UCX", &["mpich=5.0"], "mpiexec", &[]),
    ("MPICH 5 over libfabric", &["mpich=5.0"], "mpiexec", &[("MPIR_CVAR_CH4_NETMOD", "ofi")]),
];
/// The options only let more ranks run than there are cores.
const OPEN_MPI_LAUNCHER: &str =
    "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1";

pub(super) fn check(stage: &Stage, quick: bool, tally: &mut Tally) {
    for span in Span::BOTH {
        for version in ["1.13", "1.22"] {
            for transport in ["rc_verbs", "ud_verbs"] {
                for &test in &UCX_TESTS[..if quick { QUICK_UCX_TESTS } else { UCX_TESTS.len() }] {
                    let (name, size, _) = test;
                    let name =
                        format!("UCX {version} {transport} {name} -s {size} {}", span.name());
                    tally.check(&name, || ucx(stage, span, (version, transport), test));
                }
            }
        }
        for (endpoint, monitor) in
            [("msg", "memhooks"), ("rdm", "memhooks"), ("rdm", "userfaultfd")]
        {
            let name = format!("fi_pingpong -e {endpoint} with {monitor} {}", span.name());
            tally.check(&name, || libfabric(stage, span, (endpoint, monitor)));
        }
        tally.check(&format!("Open MPI 4.1 {}", span.name()), || system_mpi(stage, span));
    }
    for mpi in MPIS {
        for way in [Way::UNPRIVILEGED, Way::UDP].into_iter().take(if quick { 1 } else { 2 }) {
            tally.check(&format!("{} {way}", mpi.0), || packaged_mpi(stage, way, mpi));
        }
    }
}

fn ucx(
    stage: &Stage,
    span: Span,
    (version, transport): (&str, &str),
    (test, size, count): (&str, u64, u64),
) -> Result<()> {
    let (way, prefix) = match version {
        "1.13" => (Way::UNPRIVILEGED, "/usr".into()),
        _ => (Way::DIRECT, workspace::conda_package(&format!("ucx={version}"))?),
    };
    // RC connections are made through UD.
    let transports = if transport == "rc_verbs" { "rc_verbs,ud_verbs:aux" } else { transport };
    let sides = [(); 2].map(|()| {
        let mut command = counted(stage, way, prefix.join("bin/ucx_perftest"));
        command.env("UCX_TLS", transports);
        command.args(format!("-t {test} -s {size} -n {count} -w 1").split(' '));
        command
    });
    let veth = Veth::new(Family::V4)?;
    span.check_sides(&span.route(&veth).serve_and_call(sides, LIMIT)?, size * count)
}

fn libfabric(stage: &Stage, span: Span, (endpoint, monitor): (&str, &str)) -> Result<()> {
    const COUNT: u64 = 20;
    // libfabric asks for the kind of userfaultfd that needs privilege.
    let way = if monitor == "userfaultfd" { Way::DIRECT } else { Way::UNPRIVILEGED };
    let veth = Veth::new(Family::V4)?;
    for size in [8, 4000, 1 << 20] {
        let (route, port) = (span.route(&veth), next_port());
        let mut sides = [(); 2].map(|()| {
            let mut command = counted(stage, way, "fi_pingpong");
            command.env("FI_MR_CACHE_MONITOR", monitor);
            command.args(format!("-e {endpoint} -c -S {size} -I {COUNT}").split(' '));
            command
        });
        sides[0].arg("-B").arg(port.to_string());
        sides[1].arg("-P").arg(port.to_string()).arg(route.address.to_string());
        let sides = route.start(ListenPort::Tcp(port), sides, LIMIT)?.finish()?;
        span.check_sides(&sides, 2 * size * COUNT)?;
    }
    Ok(())
}

fn system_mpi(stage: &Stage, span: Span) -> Result<()> {
    let program = stage.folder().join("mpi");
    let mut mpicc = Command::new("mpicc");
    mpicc.args(["-Wall", "-Wextra", "-Werror", "-O1", "-o"]).arg(&program);
    workspace::run(mpicc.arg(workspace::root().join(MPI_SOURCE)))?;

    let veth = Veth::new(Family::V4)?;
    let route = span.route(&veth);
    let mut rank = counted(stage, Way::DIRECT, &program);
    let mut mpirun = program::command(OPEN_MPI_LAUNCHER);
    // The ranks on the other host report to mpirun across the link.
    rank.env("PMIX_MCA_ptl_base_if_include", NETDEV);
    // mpirun takes all ranks to be on its own host, and would have them share memory.
    mpirun.args(["--mca", "btl", "self", "--mca", "coll", "^sm,han"]);
    for (index, machine) in route.machines.into_iter().enumerate() {
        mpirun.args((index > 0).then_some(":")).args(["-n", &(RANKS / 2).to_string()]);
        let ranks = machine.enter(&rank);
        mpirun =
            program::under([mpirun.get_program()].into_iter().chain(mpirun.get_args()), &ranks);
    }
    let finished = program::run(&veth.hosts[0].enter(&mpirun), LIMIT)?;
    finished.check(|output| check_mpi(output, span.transport()))
}

/// The launcher itself runs under `anyverbs run`, with no setting for the stack.
fn packaged_mpi(stage: &Stage, way: Way, (_, packages, launcher, variables): Mpi) -> Result<()> {
    let prefix = workspace::conda_packages_for_all(packages[0], &packages[1..])?;
    let program = stage.folder().join(packages[0]);
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Wextra", "-Werror", "-O1", "-o"]).arg(&program);
    cc.arg(workspace::root().join(MPI_SOURCE)).arg("-I").arg(prefix.join("include"));
    cc.arg("-L").arg(prefix.join("lib")).args(["-lmpi", "-Xlinker", "-rpath", "-Xlinker"]);
    workspace::run(cc.arg(prefix.join("lib")))?;

    let launcher = program::command(launcher);
    let mut command = counted(stage, way, prefix.join("bin").join(launcher.get_program()));
    command.args(launcher.get_args()).args(["-n", &RANKS.to_string()]).arg(program);
    command.envs(variables.iter().copied());
    let finished = program::run(&Veth::new(Family::V4)?.hosts[0].enter(&command), LIMIT);
    finished?.check(|output| check_mpi(output, if way.forces_udp { "udp" } else { "shm" }))
}

fn check_mpi(output: &str, transport: &str) -> Result<()> {
    let said = |line: &str| line.strip_prefix("all correct; bytes between halves: ")?.parse().ok();
    check_carried(output, transport, output.lines().find_map(said).context("it did not finish")?)
}
