//! The counts to keep to, which are recorded in the repository for each architecture.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::fs;

use anyhow::{Context, Result};

use super::Mode;
use crate::workspace;

pub(super) const FILE: &str = "tests/instructions/counts.json";

pub(super) struct Record(BTreeMap<String, BTreeMap<String, u64>>);

impl Record {
    pub(super) fn load() -> Result<Self> {
        let load = || anyhow::Ok(serde_json::from_slice(&fs::read(workspace::root().join(FILE))?)?);
        load().map(Self).with_context(|| format!("cannot read {FILE}"))
    }

    pub(super) fn get(&self, mode: Mode) -> Option<u64> {
        self.0.get(ARCH)?.get(mode.key()).copied()
    }

    pub(super) fn set(&mut self, mode: Mode, count: u64) {
        self.0.entry(ARCH.into()).or_default().insert(mode.key().into(), count);
    }

    pub(super) fn save(&self) -> Result<()> {
        let json = serde_json::to_string_pretty(&self.0)? + "\n";
        fs::write(workspace::root().join(FILE), json)
            .with_context(|| format!("cannot write {FILE}"))
    }
}
