//! The flags that help to debug a program.

use std::env;
use std::ffi::OsString;
use std::path::{self, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use anyverbs::DeviceOptions;
use anyverbs_proto::fault::{self, Fault, FaultSpec};

pub(super) const VARIABLES: [&str; 4] =
    ["ANYVERBS_FAULT", "ANYVERBS_SEED", "ANYVERBS_PCAP", "ANYVERBS_LOG"];

#[derive(clap::Args)]
#[command(next_help_heading = "Debugging")]
pub(super) struct Debugging {
    /// Make soft0 go wrong, as in loss=1%; give it again for more [env: ANYVERBS_FAULT]
    #[arg(long, value_name = "SPEC", value_delimiter = ';', value_parser = read_fault)]
    #[arg(long_help = format!("Make soft0 go wrong; give it again for more [env: ANYVERBS_FAULT]\n\n{}", fault::FORMS))]
    fault: Vec<FaultFlag>,
    /// Choose which packets the faults affect [default: 0] [env: ANYVERBS_SEED]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Be as unforgiving as the specification allows [env: ANYVERBS_STRICT=1]
    #[arg(long)]
    pub(super) strict: bool,
    /// Write the packets for Wireshark; if FILE exists, the name gets the process's id
    /// [env: ANYVERBS_PCAP]
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Print each queue pair's counters when the program ends [env: ANYVERBS_STATS=1]
    #[arg(long)]
    pub(super) stats: bool,
}

#[derive(Clone)]
struct FaultFlag {
    fault: FaultSpec,
    /// As the user wrote it, for the program's environment.
    text: String,
}

fn read_fault(spec: &str) -> Result<FaultFlag, fault::BadFault> {
    Ok(FaultFlag { fault: spec.parse()?, text: spec.trim().to_owned() })
}

impl Debugging {
    /// The options for a test opening that checks the settings. Faults that would fail it, and
    /// what it would print, are left out.
    pub(super) fn apply(&self, options: DeviceOptions) -> Result<DeviceOptions> {
        let mut faults: Vec<_> = self.fault.iter().map(|flag| flag.fault).collect();
        if faults.is_empty() {
            let inherited = env::var(VARIABLES[0]).unwrap_or_default();
            faults = fault::read_list(&inherited).context("cannot inject a fault")?;
        }
        for spec in
            faults.iter_mut().filter(|it| matches!(it.fault, Fault::Call(..) | Fault::Fatal(_)))
        {
            // A harmless one takes its place, so that the device that it names is still checked.
            spec.fault = Fault::Port { port: 1, is_down: false, after: Duration::ZERO };
        }
        let mut options = options.faults(faults.into_iter().map(Into::into)).stats(false);
        if env::var(VARIABLES[3]).is_ok_and(|level| level.trim().eq_ignore_ascii_case("debug")) {
            options = options.log(false);
        }
        options = self.seed.into_iter().fold(options, DeviceOptions::seed);
        Ok(self.pcap.iter().fold(options, DeviceOptions::pcap))
    }

    /// The flags that have values, as variables for another process.
    pub(super) fn variables(&self) -> Result<impl Iterator<Item = (&'static str, OsString)>> {
        // The program may change its folder.
        let pcap = self.pcap.as_deref().map(path::absolute).transpose().context("--pcap is bad")?;
        let faults: Vec<_> = self.fault.iter().map(|flag| flag.text.as_str()).collect();
        let values = [
            (!faults.is_empty()).then(|| faults.join(";").into()),
            self.seed.map(|seed| seed.to_string().into()),
            pcap.map(OsString::from),
        ];
        Ok(VARIABLES.into_iter().zip(values).filter_map(|(name, value)| Some((name, value?))))
    }
}
