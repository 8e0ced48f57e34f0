//! A UDP port for each test, which its child processes share.

use std::env;
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, UdpSocket};

const VARIABLE: &str = "TEST_UDP_PORT";

thread_local! {
    static PORT: u16 = env::var(VARIABLE).map_or_else(|_| free_port(), |it| it.parse().unwrap());
}

/// It lies below the ports that the kernel hands out, so that it stays free.
fn free_port() -> u16 {
    let random = RandomState::new();
    let mut ports = (0..1000).map(|attempt| 10_000 + random.hash_one(attempt) as u16 % 20_000);
    ports.find(|&port| UdpSocket::bind((Ipv4Addr::LOCALHOST, port)).is_ok()).unwrap()
}

/// The current test's port.
pub fn port() -> u16 {
    PORT.with(|port| *port)
}

/// The variable that passes the port to a child.
pub fn variable() -> [(&'static str, String); 1] {
    [(VARIABLE, port().to_string())]
}
