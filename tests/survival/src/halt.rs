//! The ways in which a live process comes to stand still.
#![allow(unsafe_code)]

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::{fs, io, ptr, thread};

use anyhow::{Context, Result, ensure};
use anyverbs_support::{Child, TIMEOUT, try_wait_until};
use rustix::process::Signal;

use crate::role::IDLER;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Halt {
    Sigstop,
    Ptrace,
    FreezerV2,
    FreezerV1,
}

impl Halt {
    /// Those that this machine allows, and a note that gives the reason for each of the others.
    pub(crate) fn available() -> Result<(Vec<Self>, String)> {
        let (mut allowed, mut note) = (vec![Self::Sigstop], String::new());
        for halt in [Self::Ptrace, Self::FreezerV2, Self::FreezerV1] {
            let idler = IDLER.spawn(&[])?;
            match halt.during(&idler, || Ok(())) {
                Ok(()) => allowed.push(halt),
                Err(error) => note += &format!("; {halt:?} skipped: {error:#}"),
            }
        }
        Ok((allowed, note))
    }

    /// Runs `work` while all of the child's threads stand still.
    ///
    /// If `work` waits for the child, it fails instead of hanging, so that no cgroup stays frozen.
    pub(crate) fn during<T>(self, child: &Child, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let ((halted, is_halted), (done, is_done)) = (mpsc::channel(), mpsc::channel::<()>());
        thread::scope(|scope| {
            // Only the thread that has attached to a tracee can detach.
            let holder = scope.spawn(move || {
                self.hold(child, || {
                    halted.send(())?;
                    let waited = is_done.recv_timeout(TIMEOUT / 2);
                    ensure!(waited != Err(RecvTimeoutError::Timeout), "a call waits for the peer");
                    Ok(())
                })
            });
            let outcome = is_halted.recv().map(|()| work());
            drop(done);
            holder.join().expect("a panic ends the process")?;
            outcome?
        })
    }

    fn hold(self, child: &Child, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        match self {
            Self::Sigstop => {
                child.stop()?;
                wait().and(child.signal(Signal::CONT))
            }
            Self::Ptrace => Tracer::attach(child.id()).and_then(|_attached| wait()),
            Self::FreezerV2 => Cgroup::freeze(&V2, child.id()).and_then(|_frozen| wait()),
            Self::FreezerV1 => Cgroup::freeze(&V1, child.id()).and_then(|_frozen| wait()),
        }
    }
}

/// Keeps threads stopped, as a debugger does, until it is dropped.
struct Tracer(Vec<libc::pid_t>);

impl Tracer {
    fn attach(pid: u32) -> Result<Self> {
        let mut tracer = Self(Vec::new());
        for entry in fs::read_dir(format!("/proc/{pid}/task"))? {
            let thread = entry?.file_name().to_string_lossy().parse()?;
            ptrace(libc::PTRACE_SEIZE as _, thread).context("cannot attach")?;
            tracer.0.push(thread);
            ptrace(libc::PTRACE_INTERRUPT as _, thread)?;
            // SAFETY: no status is asked for.
            let stopped = unsafe { libc::waitpid(thread, ptr::null_mut(), libc::__WALL) };
            ensure!(stopped == thread, io::Error::last_os_error());
        }
        Ok(tracer)
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        for &thread in &self.0 {
            let _ = ptrace(libc::PTRACE_DETACH as _, thread);
        }
    }
}

fn ptrace(request: libc::c_long, thread: libc::pid_t) -> io::Result<()> {
    // SAFETY: with no address and no data, a request touches none of our memory.
    let outcome = unsafe { libc::syscall(libc::SYS_ptrace, request, thread, 0_usize, 0_usize) };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// How one version of cgroups names things.
struct Freezer {
    /// As in `/proc/self/cgroup`.
    controller: &'static str,
    mounts: &'static [&'static str],
    switch: &'static str,
    thawed: &'static str,
    frozen: &'static str,
    /// A file, and the line that it has once every thread is frozen.
    report: (&'static str, &'static str),
}

const V2: Freezer = Freezer {
    controller: "",
    mounts: &["/sys/fs/cgroup", "/sys/fs/cgroup/unified"],
    switch: "cgroup.freeze",
    thawed: "0",
    frozen: "1",
    report: ("cgroup.events", "frozen 1"),
};

const V1: Freezer = Freezer {
    controller: "freezer",
    mounts: &["/sys/fs/cgroup/freezer"],
    switch: "freezer.state",
    thawed: "THAWED",
    frozen: "FROZEN",
    report: ("freezer.state", "FROZEN"),
};

/// A frozen cgroup below our own, with one process in it. Dropping it undoes all that.
struct Cgroup {
    freezer: &'static Freezer,
    path: PathBuf,
    pid: u32,
}

impl Cgroup {
    fn freeze(freezer: &'static Freezer, pid: u32) -> Result<Self> {
        let (rows, infix) =
            (fs::read_to_string("/proc/self/cgroup")?, format!(":{}:/", freezer.controller));
        let own = rows.lines().find_map(|row| Some(row.split_once(&infix)?.1));
        let own = own.context("this kind of cgroup is not in use")?;
        let mut places = freezer.mounts.iter().map(|mount| PathBuf::from(mount).join(own));
        let parent = places.find(|it| it.join("cgroup.procs").exists());
        let path = parent.context("our cgroup is not mounted")?.join(format!("anyverbs-{pid}"));
        fs::create_dir(&path).with_context(|| format!("cannot make {}", path.display()))?;

        let cgroup = Self { freezer, path, pid };
        cgroup.write("cgroup.procs", &pid.to_string())?;
        cgroup.write(freezer.switch, freezer.frozen)?;
        let (file, frozen) = freezer.report;
        let report = || Ok(fs::read_to_string(cgroup.path.join(file))?);
        try_wait_until(report, |text| text.lines().any(|row| row == frozen))?;
        Ok(cgroup)
    }

    fn write(&self, file: &str, text: &str) -> Result<()> {
        fs::write(self.path.join(file), text).with_context(|| format!("cannot write {file}"))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = self.write(self.freezer.switch, self.freezer.thawed);
        let _ = self.write("../cgroup.procs", &self.pid.to_string());
        let _ = fs::remove_dir(&self.path);
    }
}
