//! The ways in which a program is put on soft0, and a folder from which any user can run it.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::time::Duration;
use std::{env, fmt};

use anyhow::{Context, Result};
use anyverbs_support::program;
use rustix::fs::Mode;
use rustix::process::{geteuid, umask};

use crate::net::{Host, Lack, Machine, NETDEV};
use crate::net::{ListenPort, Route, next_port};
use crate::workspace;

pub(super) const DEVICE: &str = "soft0";
/// For a program that takes seconds at most. It only bounds a hang, so it allows for heavy load.
pub(super) const LIMIT: Duration = Duration::from_secs(90);
const NOBODY: u32 = 65534;

/// The rdma-core that a program was built against.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Release {
    /// 44, on Debian 12.
    System,
    /// 65, from conda-forge.
    Latest,
}

impl Release {
    pub(super) fn prefix(self) -> Result<PathBuf> {
        match self {
            Self::System => Ok("/usr".into()),
            Self::Latest => workspace::conda_package("rdma-core=65"),
        }
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if *self == Self::System { "system" } else { "65" })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Way {
    pub(super) release: Release,
    pub(super) served: bool,
    pub(super) unprivileged: bool,
    pub(super) forces_udp: bool,
    pub(super) is_infiniband: bool,
    pub(super) netdev: Option<&'static str>,
}

impl Way {
    pub(super) const DIRECT: Self = Self {
        release: Release::System,
        served: false,
        unprivileged: false,
        forces_udp: false,
        netdev: None,
        is_infiniband: false,
    };
    pub(super) const SERVED: Self = Self { served: true, ..Self::DIRECT };
    /// Only with the system's release, as the other lies in root's home.
    pub(super) const UNPRIVILEGED: Self = Self { unprivileged: true, ..Self::DIRECT };
    pub(super) const UDP: Self = Self { forces_udp: true, ..Self::UNPRIVILEGED };
    /// On a host's end of a link.
    pub(super) const ON_LINK: Self = Self { netdev: Some(NETDEV), ..Self::UNPRIVILEGED };
    pub(super) const INFINIBAND: Self = Self { is_infiniband: true, ..Self::UNPRIVILEGED };
    const LATEST: Self = Self { release: Release::Latest, ..Self::DIRECT };
    const LATEST_SERVED: Self = Self { served: true, ..Self::LATEST };

    /// For programs that both releases have. The first two quick ones differ in every respect.
    pub(super) fn all(quick: bool) -> &'static [Self] {
        if quick {
            &[Self::UNPRIVILEGED, Self::LATEST_SERVED, Self::UDP]
        } else {
            &[Self::UNPRIVILEGED, Self::SERVED, Self::LATEST, Self::LATEST_SERVED, Self::UDP]
        }
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let route = if self.forces_udp {
            "udp"
        } else if self.is_infiniband {
            "infiniband"
        } else if self.served {
            "served"
        } else {
            "direct"
        };
        let user = if self.unprivileged { ", unprivileged" } else { "" };
        write!(f, "[{}, {route}{user}]", self.release)
    }
}

/// Is removed when dropped.
pub(super) struct Stage {
    folder: PathBuf,
    host: Result<Host, Lack>,
}

impl Stage {
    pub(super) fn new() -> Result<Self> {
        let built =
            workspace::executable(&["build", "--package", "anyverbs-cli", "--bin", "anyverbs"])?;
        umask(Mode::WGRP | Mode::WOTH);
        let host = match Host::new() {
            Ok(host) => Ok(host),
            Err(error) => Err(error.downcast()?),
        };
        let folder = env::temp_dir().join(format!("anyverbs-interop-{}", process::id()));
        fs::create_dir(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let stage = Self { folder, host };
        fs::copy(built, stage.anyverbs())?;
        fs::set_permissions(stage.anyverbs(), Permissions::from_mode(0o755))?;
        if geteuid().is_root() {
            fs::create_dir(stage.home())?;
            chown(stage.home(), Some(NOBODY), Some(NOBODY))?;
        }
        Ok(stage)
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Where programs run that listen on every interface, or need the RoCE port to themselves.
    pub(super) fn host(&self) -> Result<&Host> {
        Ok(self.host.as_ref().map_err(Lack::clone)?)
    }

    /// `anyverbs run -- PROGRAM`, to which the program's arguments can be added.
    pub(super) fn command(&self, way: Way, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.as_user(way, &self.anyverbs());
        command.arg("run").args(way.served.then_some("--served"));
        command.args(way.forces_udp.then_some("--transport=udp"));
        command.args(way.is_infiniband.then_some("--link=infiniband"));
        command.args(way.netdev.map(|netdev| format!("--netdev={netdev}"))).arg("--").arg(program);
        command
    }

    /// One of our Rust programs, which has soft0 built in and takes its settings from variables.
    pub(super) fn native(&self, way: Way, program: &Path) -> Result<Command> {
        let mut command = self.as_user(way, &self.copy(program)?);
        command.env("ANYVERBS_DEVICE", DEVICE).envs(way.served.then_some(("ANYVERBS_SERVED", "1")));
        command.envs(way.forces_udp.then_some(("ANYVERBS_TRANSPORT", "udp")));
        command.envs(way.is_infiniband.then_some(("ANYVERBS_LINK", "infiniband")));
        command.envs(way.netdev.map(|netdev| ("ANYVERBS_NETDEV", netdev)));
        Ok(command)
    }

    /// Runs `program serve|dial ADDRESS COUNT` at both ends of `route`. Each side must print that
    /// count and then `words`.
    pub(super) fn serve_and_dial(
        &self,
        program: &Path,
        route: Route,
        (count, words): (u64, &str),
        limit: Duration,
    ) -> Result<()> {
        let address = SocketAddr::new(route.address, next_port());
        let side = |role: &str| {
            let mut command = self.native(Way::ON_LINK, program)?;
            command.args([role, &address.to_string(), &count.to_string()]);
            anyhow::Ok(command)
        };
        route
            .start(ListenPort::Cm(address.port()), [side("serve")?, side("dial")?], limit)?
            .expect(&format!("{count} {words}"))
    }

    /// A copy of `file` that any user can read and run.
    pub(super) fn copy(&self, file: &Path) -> Result<PathBuf> {
        let copy = self.folder.join(file.file_name().context("the file has no name")?);
        if !copy.exists() {
            fs::copy(file, &copy)?;
            fs::set_permissions(&copy, Permissions::from_mode(0o755))?;
        }
        Ok(copy)
    }

    fn as_user(&self, way: Way, program: &Path) -> Command {
        let mut command = Command::new(program);
        if way.unprivileged && geteuid().is_root() {
            command = Command::new("setpriv");
            command.args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")]);
            command.arg("--clear-groups").arg(program).current_dir(self.home());
            command.env("HOME", self.home()).env_remove("XDG_CACHE_HOME");
        }
        // The caller's own settings would change what is tested.
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"ANYVERBS_") {
                command.env_remove(name);
            }
        }
        command
    }

    /// `command` on our own host, or if there is none and it needs no UDP port, on this one.
    pub(super) fn isolated(&self, way: Way, command: &Command) -> Result<Command> {
        match self.host() {
            Err(_) if !way.forces_udp => Ok(program::under(["env"], command)),
            host => Ok(host?.enter(command)),
        }
    }

    pub(super) fn anyverbs(&self) -> PathBuf {
        self.folder.join("anyverbs")
    }

    fn home(&self) -> PathBuf {
        self.folder.join("home")
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}
