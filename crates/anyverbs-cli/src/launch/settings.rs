//! The environment variables that a program needs in order to see `soft0`.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use anyverbs::{Api, Device};
use anyverbs_proto::parse_switch;

use super::debugging::{self, Debugging};
use super::fabric::{self, Fabric};
use super::{cache, cards, stacks};
use crate::network::{self, Network};

/// AddressSanitizer otherwise refuses to start after any preloaded library.
const ASAN_OPTION: &[u8] = b"verify_asan_link_order=0";

#[derive(clap::Args)]
pub(super) struct Options {
    /// Leave every copy to the memory's owner, as where the kernel forbids process_vm_writev
    /// [env: ANYVERBS_SERVED=1]
    #[arg(long)]
    served: bool,
    /// Do not say on stderr why a verb failed [env: ANYVERBS_QUIET=1]
    #[arg(long)]
    quiet: bool,
    #[command(flatten)]
    network: Network,
    #[command(flatten)]
    fabric: Fabric,
    #[command(flatten)]
    debugging: Debugging,
}

impl Options {
    /// Installs the libraries, and returns the variables to set. Setting them twice adds nothing.
    pub(super) fn variables(&self) -> Result<Vec<(&'static str, OsString)>> {
        let mut switches = Vec::new();
        for (name, flag) in [
            ("ANYVERBS_SERVED", self.served),
            ("ANYVERBS_QUIET", self.quiet),
            ("ANYVERBS_STRICT", self.debugging.strict),
            ("ANYVERBS_STATS", self.debugging.stats),
        ] {
            if flag || is_on(name)? {
                switches.push((name, "1".into()));
            }
        }
        let flags = self.network.variables().chain(self.fabric.variables());
        let flags = flags.map(|(name, value)| (name, value.into()));
        let flags: Vec<_> = flags.chain(self.debugging.variables()?).collect();
        let mut names =
            network::VARIABLES.iter().chain(&fabric::VARIABLES).chain(&debugging::VARIABLES);
        // soft0 itself checks the flags and the variables, if there are any.
        if !flags.is_empty() || names.any(|name| env::var_os(name).is_some()) {
            let options = self.debugging.apply(self.fabric.apply(self.network.options()))?;
            let options = options.gid_index(0).api(Api::Auto);
            for name in options.clone().hide_cards(true).list().names {
                options.clone().name(name).open()?;
            }
        }
        switches.extend(flags);
        let mut libraries = cache::install()?;
        let real = if self.network.hides_cards() { Ok(None) } else { cards::library() };
        if !matches!(real, Ok(Some(_))) || Device::list().why_no_card.is_some() {
            switches.extend(stacks::variables(&self.network.netdev()));
        }
        match real {
            Ok(Some(real)) => libraries.insert(libraries.len() - 1, real),
            Err(error) if !self.quiet && !is_on("ANYVERBS_QUIET")? => {
                eprintln!("anyverbs: only soft0 is available: {error:#}");
            }
            _ => {}
        }
        let old = |name| env::var_os(name).unwrap_or_default();
        let loader = [
            ("LD_PRELOAD", preload(&old("LD_PRELOAD"), &libraries)),
            ("ASAN_OPTIONS", asan_options(&old("ASAN_OPTIONS"))),
        ];
        Ok(loader.into_iter().chain(switches).collect())
    }
}

fn is_on(name: &str) -> Result<bool> {
    let value = env::var_os(name).unwrap_or_default();
    match parse_switch(&value.to_string_lossy()) {
        Some(is_on) => Ok(is_on),
        None => bail!("{name} is {value:?}, but must be 1 or 0"),
    }
}

/// The user's libraries stay first, so that a sanitizer or a tracer wraps ours.
fn preload(old: &OsStr, ours: &[PathBuf]) -> OsString {
    let entries = old.as_bytes().split(|byte| b" :".contains(byte)).filter(|it| !it.is_empty());
    let mut entries: Vec<_> = entries.map(OsStr::from_bytes).collect();
    // An outer `run` left its libraries, with rdma-core's between them.
    let is_ours = |entry: &&OsStr| cache::holds(Path::new(entry));
    if let Some((first, last)) =
        entries.iter().position(is_ours).zip(entries.iter().rposition(is_ours))
    {
        entries.drain(first..=last);
    }
    entries.extend(ours.iter().map(|path| path.as_os_str()));
    entries.join(OsStr::new(":"))
}

/// Ours goes first, since the last value of an option wins.
fn asan_options(old: &OsStr) -> OsString {
    match old.as_bytes() {
        [] => OsStr::from_bytes(ASAN_OPTION).into(),
        options if options.split(|&byte| byte == b':').any(|it| it == ASAN_OPTION) => old.into(),
        options => OsString::from_vec([ASAN_OPTION, b":", options].concat()),
    }
}
