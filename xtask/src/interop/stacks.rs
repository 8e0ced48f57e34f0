//! UCX, libfabric and Open MPI, with no transport left to them but verbs.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use anyverbs_support::program::{self, Finished};

use super::stage::{DEVICE, LIMIT, Stage, Way};
use super::tally::Tally;
use crate::net::{Family, ListenPort, Machine, NETDEV, Route, Veth, next_port};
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

#[derive(Clone, Copy)]
enum Span {
    OneHost,
    TwoHosts,
}

impl Span {
    const BOTH: [Self; 2] = [Self::OneHost, Self::TwoHosts];

    fn name(self) -> &'static str {
        match self {
            Self::OneHost => "on one host",
            Self::TwoHosts => "between two hosts",
        }
    }

    /// One host has a link too, since libfabric passes over loopback.
    fn route(self, veth: &Veth) -> Route<'_> {
        match self {
            Self::OneHost => Route { machines: [&veth.hosts[0]; 2], ..Route::across(veth) },
            Self::TwoHosts => Route::across(veth),
        }
    }

    /// Checks by `soft0`'s counters in `output` that `least` bytes took this span's transport.
    fn check_carried(self, output: &str, least: u64) -> Result<()> {
        let transport = match self {
            Self::OneHost => "shm",
            Self::TwoHosts => "udp",
        };
        let sent = |line: &str| -> Option<u64> {
            let mut words = line.split_whitespace().skip_while(|word| *word != transport);
            words.nth(2)?.parse().ok()
        };
        let carried: u64 = output.lines().filter_map(sent).sum();
        ensure!(carried >= least, "soft0 sent {carried} bytes over {transport}, not {least}");
        Ok(())
    }
}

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
        tally.check(&format!("Open MPI {}", span.name()), || mpi(stage, span));
    }
}

fn command(stage: &Stage, way: Way, program: &Path) -> Command {
    let mut command = stage.command(Way { netdev: Some(NETDEV), ..way }, program);
    command.env("ANYVERBS_STATS", "1").env("ANYVERBS_QUIET", "1");
    command
}

fn check_sides(sides: &[Finished; 2], span: Span, least: u64) -> Result<()> {
    let server = sides[0].check(|output| Ok(output.to_owned()))?;
    sides[1].check(|client| span.check_carried(&(server + client), least))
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
        let mut command = command(stage, way, &prefix.join("bin/ucx_perftest"));
        command.env("UCX_TLS", transports).env("UCX_NET_DEVICES", format!("{DEVICE}:1"));
        // 1.22's strong fence reads through a key that only NVIDIA's cards have.
        command.env("UCX_FENCE_MODE", "weak");
        command.args(format!("-t {test} -s {size} -n {count} -w 1").split(' '));
        command
    });
    let veth = Veth::new(Family::V4)?;
    check_sides(&span.route(&veth).serve_and_call(sides, LIMIT)?, span, size * count)
}

fn libfabric(stage: &Stage, span: Span, (endpoint, monitor): (&str, &str)) -> Result<()> {
    const COUNT: u64 = 20;
    // libfabric asks for the kind of userfaultfd that needs privilege.
    let way = if monitor == "userfaultfd" { Way::DIRECT } else { Way::UNPRIVILEGED };
    let veth = Veth::new(Family::V4)?;
    for size in [8, 4000, 1 << 20] {
        let (route, port) = (span.route(&veth), next_port());
        let mut sides = [(); 2].map(|()| {
            let mut command = command(stage, way, Path::new("fi_pingpong"));
            command.env("FI_MR_CACHE_MONITOR", monitor);
            command.args(format!("-p verbs -e {endpoint} -c -S {size} -I {COUNT}").split(' '));
            command
        });
        sides[0].arg("-B").arg(port.to_string());
        sides[1].arg("-P").arg(port.to_string()).arg(route.address.to_string());
        let sides = route.start(ListenPort::Tcp(port), sides, LIMIT)?.finish()?;
        check_sides(&sides, span, 2 * size * COUNT)?;
    }
    Ok(())
}

fn mpi(stage: &Stage, span: Span) -> Result<()> {
    let program = stage.folder().join("mpi");
    let mut mpicc = Command::new("mpicc");
    mpicc.args(["-Wall", "-Wextra", "-Werror", "-O1", "-o"]).arg(&program);
    workspace::run(mpicc.arg(workspace::root().join("tests/c/stacks/mpi.c")))?;

    let veth = Veth::new(Family::V4)?;
    let route = span.route(&veth);
    let mut rank = command(stage, Way::DIRECT, &program);
    rank.env("UCX_TLS", "rc_verbs,ud_verbs:aux,self").env("UCX_NET_DEVICES", format!("{DEVICE}:1"));
    let mut mpirun = program::command("mpirun --allow-run-as-root --oversubscribe --bind-to none");
    // The ranks on the other host report to mpirun across the link.
    rank.env("PMIX_MCA_ptl_base_if_include", NETDEV);
    for (name, value) in [
        ("pml", "ucx"),
        ("osc", "ucx"),
        ("btl", "self"),
        ("coll", "^sm,han"),
        ("pml_ucx_tls", "any"),
        ("pml_ucx_devices", "any"),
        ("mpi_yield_when_idle", "1"),
    ] {
        mpirun.args(["--mca", name, value]);
    }
    for (index, machine) in route.machines.into_iter().enumerate() {
        mpirun.args((index > 0).then_some(":")).args(["-n", &(RANKS / 2).to_string()]);
        let ranks = machine.enter(&rank);
        mpirun =
            program::under([mpirun.get_program()].into_iter().chain(mpirun.get_args()), &ranks);
    }
    program::run(&veth.hosts[0].enter(&mpirun), LIMIT)?.check(|output| {
        let said = output
            .lines()
            .find_map(|line| line.strip_prefix("all correct; bytes between halves: "));
        span.check_carried(output, said.context("it did not finish")?.parse()?)
    })
}
