//! Members that are processes of their own, made by running the test binary again.

use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Command, Stdio};
use std::{env, io};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{SendFlags, SocketFlags};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};

use super::*;

const ROLE: &str = "TEST_MEMBER";
const LEAVE: u8 = 0;
const FORK: u8 = 1;
/// The tag that says a command is carried out.
const DONE: u32 = u32::MAX;
const BURST: u32 = 4;

/// The arguments with which the test binary runs the calling test alone.
pub(super) fn this_test() -> [String; 3] {
    let name = std::thread::current().name().unwrap().to_owned();
    [name, "--exact".into(), "--include-ignored".into()]
}

/// In a process that a [`Children`] started, runs the member and never returns.
pub(super) fn run_member_if_child() {
    let Ok(role) = env::var(ROLE) else { return };
    let (local, range) = role.split_once(' ').unwrap();
    let limit = Rlimit { current: Some(1024), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
    let steering = join(local.parse().unwrap(), range.parse().unwrap()).unwrap();
    let socket = io::stdin();
    let report = |packet: &[u8]| _ = net::send(&socket, packet, SendFlags::NOSIGNAL);
    report(&packet(0, DONE));
    loop {
        let fds = [steering.socket(), steering.events(), socket.as_fd()];
        let _ = poll(&mut fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)), None);
        // It never calls `note_stray_packet`, which could hide a fault in the rest.
        serve(&steering).iter().for_each(|packet| report(packet));
        let mut command = [LEAVE];
        match (net::recv(&socket, &mut command, RecvFlags::DONTWAIT), command) {
            (Err(Errno::AGAIN), _) => {}
            (_, [FORK]) => {
                for fd in steering.member.lock().unwrap().names().chain([steering.socket()]) {
                    fcntl_setfd(fd, FdFlags::empty()).unwrap();
                }
                // It lives until the socket is closed.
                drop(Command::new("cat").spawn());
                report(&packet(0, DONE));
            }
            _ => break,
        }
    }
    drop(steering);
    std::process::exit(0);
}

pub(super) struct Process {
    range: u32,
    child: Child,
    socket: OwnedFd,
    pub(super) is_stopped: bool,
}

impl Process {
    pub(super) fn stop(&mut self, is_stopped: bool) {
        self.is_stopped = is_stopped;
        let signal = if is_stopped { Signal::STOP } else { Signal::CONT };
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(super) fn ask_to_leave(&self) {
        net::send(&self.socket, &[LEAVE], SendFlags::NOSIGNAL).unwrap();
    }

    /// Has a child keep the member's socket and names until this is dropped.
    pub(super) fn fork(&self) {
        net::send(&self.socket, &[FORK], SendFlags::NOSIGNAL).unwrap();
        self.wait_until_done();
    }

    pub(super) fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub(super) fn wait_until_done(&self) {
        eventually("the member answers", || self.reports(&packet(0, DONE)));
    }

    /// Skips what else it has to report.
    fn reports(&self, expected: &[u8]) -> bool {
        let mut report = [0; 16];
        while poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&MOMENT)) == Ok(1) {
            let (len, _) = net::recv(&self.socket, &mut report, RecvFlags::empty()).unwrap();
            assert_ne!(len, 0, "the member for range {} has ended", self.range);
            if report == expected {
                return true;
            }
        }
        false
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

pub(super) struct Children {
    local: SocketAddr,
    pub(super) members: Vec<Process>,
    started: u32,
    tag: u32,
}

impl Children {
    /// Starts `count` members at once, and waits until they have joined.
    pub(super) fn new(local: SocketAddr, count: usize) -> Self {
        let mut children = Self { local, members: Vec::new(), started: 0, tag: 0 };
        (0..count).for_each(|_| _ = children.start());
        children.members.iter().for_each(Process::wait_until_done);
        children
    }

    pub(super) fn start(&mut self) -> &Process {
        self.started += 1;
        let range = 1 + self.started * 389 % 1022;
        let (socket, theirs) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
                .unwrap();
        let child = Command::new(env::current_exe().unwrap())
            .args(this_test())
            .arg("--nocapture")
            .env(ROLE, format!("{} {range}", self.local))
            .stdin(theirs)
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        self.members.push(Process { range, child, socket, is_stopped: false });
        &self.members[self.members.len() - 1]
    }

    /// Waits for a round in which every member that runs gets all of a burst of packets.
    #[track_caller]
    pub(super) fn assert_all_are_reached(&mut self, when: &str) {
        let mut to = self.local;
        if to.ip().is_unspecified() {
            to.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        eventually(&format!("every member is reached {when}"), || {
            self.members.iter().filter(|member| !member.is_stopped).all(|member| {
                (0..BURST).all(|_| {
                    self.tag += 1;
                    // From a new port, or the kernel's hash could be right every time.
                    sender(to).send(&packet(member.range, self.tag)).unwrap();
                    member.reports(&packet(member.range, self.tag))
                })
            })
        });
    }
}
