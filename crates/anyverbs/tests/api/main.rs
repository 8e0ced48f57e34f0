//! The safe API's behaviour, on the device that the environment picks: `soft0` or a card.
#![forbid(unsafe_code)]

#[cfg(feature = "tokio")]
mod accepting;
mod addresses;
mod aio;
mod attributes;
mod batches;
mod buffers;
mod datagrams;
mod debugging;
mod devices;
mod encodings;
mod examples;
mod failures;
mod faults;
mod frames;
mod harness;
mod host;
mod limits;
mod lists;
mod migration;
mod multicast;
mod pacing;
mod paging;
mod processes;
mod quiet;
mod readers;
mod refusals;
mod retries;
mod routes;
mod several;
mod shared_receives;
mod states;
mod tags;
mod teardown;
mod transfers;
mod unreliable;
mod views;
mod waiting;
mod windows;
mod xrc;
