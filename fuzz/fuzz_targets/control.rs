//! Fuzzes the parsers of the engine's control messages and tickets.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| anyverbs_engine::fuzz::check(bytes));
