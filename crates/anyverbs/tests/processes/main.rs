//! `soft0` between real processes that die, stop, sleep or are confined.

mod child;
mod clients;
mod confined;
mod death;
mod fanout;
mod futures;
mod idle;
mod memory;
mod pause;
mod revoke;
mod side;
mod sleep;
#[path = "../support/udp.rs"]
mod udp;
mod user;
