//! The Python package with PyTorch: its tensors, and a language model in two processes.

use std::time::Duration;

use anyhow::{Result, ensure};
use anyverbs_support::program;

use crate::python::{Venv, build_wheel};
use crate::workspace;

/// The first run downloads the model.
const LIMIT: Duration = Duration::from_secs(900);

pub(super) fn check() -> Result<()> {
    let others = ["python=3.12", "transformers=5", "pytest"];
    let prefix = workspace::conda_packages("pytorch-cpu=2.9", &others)?;
    let venv = Venv::new(&prefix, &["--system-site-packages"])?;
    venv.install([build_wheel("release")?.as_os_str()])?;
    program::run(&venv.pytest("test_torch.py"), LIMIT)?.check(|_| Ok(()))?;

    let example = workspace::root().join("examples/split_model.py");
    program::run(venv.python().arg(example), LIMIT)?.check(|output| {
        let equal = output.matches("equals an unsplit run").count();
        ensure!(equal == 2, "{equal} answers equal an unsplit run, and not 2");
        ensure!(output.contains("the lease has been revoked"), "the abort met no write");
        Ok(())
    })
}
