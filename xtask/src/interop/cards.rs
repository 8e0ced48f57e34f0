//! Runs the API, pool and engine tests on the doubles of cards.

use std::cell::LazyCell;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;

use super::libtest;
use super::stage::Stage;
use super::tally::{Outcome, Tally};
use crate::workspace;

/// The cards of each machine, and the one that must be chosen. EFA and iWARP are passed over.
const MACHINES: [(&str, &str); 5] = [
    ("mlx5+peermem", "mlx5_0"),
    ("bnxt_re+peermem", "bnxt_re_0"),
    ("irdma+peermem", "irdma_0"),
    ("efa,mlx5+ib+grh+peermem", "mlx5_1"),
    ("iwarp,mlx5+old+peermem", "mlx5_1"),
];

/// CI's test command, so that nothing is built again.
const BUILD: [&str; 5] =
    ["test", "--no-run", "--workspace", "--features", "anyverbs/serde,anyverbs/tokio"];

/// Runs the tests whose names contain `matching`. If `quick`, only the API's run on every machine.
pub(super) fn check(stage: &Stage, quick: bool, matching: &str, tally: &mut Tally) {
    for (name, target) in
        [("the API tests", "api"), ("the pool tests", "pools"), ("the engine's tests", "engine")]
    {
        let built = LazyCell::new(|| {
            // The engine's tests run this, and naming a test target does not build it.
            workspace::executable(&[&["build"], &BUILD[2..], &["--example", "kv_cache"]].concat())?;
            workspace::executable(&[&BUILD[..], &["--test", target]].concat())
        });
        let count = if quick && target != "api" { 2 } else { MACHINES.len() };
        for machine @ (cards, _) in MACHINES.into_iter().take(count) {
            tally.check_group(&format!("{name} on {cards}"), || {
                let tests = built.as_ref().map_err(|error| anyhow!("{error:#}"))?;
                run(stage, tests, machine, matching)
            });
        }
    }
}

fn run(
    stage: &Stage,
    tests: &Path,
    (cards, chosen): (&str, &str),
    matching: &str,
) -> Result<Outcome> {
    let doubles = tests.with_file_name("libanyverbs_card_doubles.so");
    let on_cards = |program: &Path| {
        let mut command = Command::new(program);
        for name in ["ANYVERBS_LIBIBVERBS", "ANYVERBS_LIBRDMACM", "ANYVERBS_LIBMLX5"] {
            command.env(name, &doubles);
        }
        command.env("DOUBLE_CARDS", cards);
        command
    };
    let info = workspace::output(on_cards(&stage.anyverbs()).args(["info", "--json"]))?;
    let default = &serde_json::from_str::<Value>(&info)?["default"]["device"];
    ensure!(default == chosen, "{default} is chosen instead of {chosen}");

    // Naming the device means that falling back to soft0 cannot pass for success.
    let mut tests = on_cards(tests);
    tests.env("ANYVERBS_DEVICE", chosen).current_dir(workspace::root());
    libtest::run(tests, matching)
}
