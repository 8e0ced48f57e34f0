//! `anyverbs run` and `anyverbs env`: giving unmodified programs `soft0`.

mod cache;
mod cards;
mod debugging;
mod fabric;
mod private;
mod settings;
mod stacks;

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use anyverbs_preload::variables::RUN_PID;

use settings::Options;

// The statuses that shells and `env` use.
const OWN_FAILURE: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
#[command(override_usage = "anyverbs run [OPTIONS] -- <PROGRAM>...")]
#[command(after_long_help = include_str!("help.txt"))]
pub(crate) struct RunArgs {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
#[command(after_help = "In a shell:          eval \"$(anyverbs env)\"\n\
                        In GitHub Actions:   anyverbs env --plain >> \"$GITHUB_ENV\"")]
pub(crate) struct EnvArgs {
    /// Print NAME=value lines, without `export` or quotes
    #[arg(long)]
    plain: bool,
    #[command(flatten)]
    options: Options,
}

/// Becomes the program, and returns only if that fails.
pub(crate) fn run(RunArgs { options, program }: &RunArgs) -> u8 {
    let (name, arguments) = (&program[0], &program[1..]);
    let (status, reason) = match options.variables() {
        Ok(variables) => {
            let mut command = Command::new(name);
            command.args(arguments).envs(variables).env(RUN_PID, std::process::id().to_string());
            explain(name, &command.exec())
        }
        Err(error) => (OWN_FAILURE, crate::sentence(&error)),
    };
    eprintln!("anyverbs: cannot run {name:?}: {reason}");
    status
}

/// The errno alone misleads: an unreadable folder on `PATH` makes a missing program "denied", and
/// a missing interpreter makes a script "not found".
fn explain(name: &OsStr, error: &io::Error) -> (u8, String) {
    let is_path = name.as_bytes().contains(&b'/');
    let folders = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    let found = if is_path {
        Some(PathBuf::from(name)).filter(|path| !matches!(path.try_exists(), Ok(false)))
    } else {
        std::env::split_paths(&folders).map(|folder| folder.join(name)).find(|it| it.is_file())
    };
    match (found.as_deref().map(Path::is_dir), error.kind()) {
        (None, _) if is_path => (NOT_FOUND, "file not found".into()),
        (None, _) => (NOT_FOUND, "command not found on PATH".into()),
        (Some(true), _) => (NOT_EXECUTABLE, "it is a folder".into()),
        (_, ErrorKind::NotFound) => (NOT_FOUND, "its interpreter was not found".into()),
        (_, ErrorKind::NotADirectory) => (NOT_FOUND, "file not found".into()),
        _ => (NOT_EXECUTABLE, error.to_string()),
    }
}

pub(crate) fn env(EnvArgs { options, plain }: &EnvArgs) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    for (name, value) in options.variables()? {
        let (name_bytes, bytes) = (name.as_bytes(), value.as_bytes());
        text.extend(if *plain {
            ensure!(
                !bytes.iter().any(|byte| b"\r\n".contains(byte)),
                "{name} is {value:?}, but --plain cannot print a line break"
            );
            [name_bytes, b"=", bytes, b"\n"].concat()
        } else {
            let quoted = bytes.split(|&byte| byte == b'\'').collect::<Vec<_>>().join(&br"'\''"[..]);
            [b"export ", name_bytes, b"='", &quoted, b"'\n"].concat()
        });
    }
    Ok(text)
}
