//! The five-bit encodings of a queue pair's timers.

use std::time::Duration;

/// The largest code of either timer.
pub const MAX_CODE: u8 = 31;

/// The `rnr_retry` that never gives up.
pub const RNR_RETRY_FOREVER: u8 = 7;

/// The wait for an acknowledgement that `timeout` encodes. Code 0 waits for ever.
pub fn ack_timeout(code: u8) -> Option<Duration> {
    (code != 0).then(|| Duration::from_nanos(4096 << code.min(MAX_CODE)))
}

/// The code of the shortest acknowledgement timeout that is at least `wait`.
pub fn ack_timeout_code(wait: Duration) -> Option<u8> {
    (1..=MAX_CODE).find(|&code| ack_timeout(code) >= Some(wait))
}

/// The pause after a receiver-not-ready NAK that `min_rnr_timer` encodes.
pub fn rnr_delay(code: u8) -> Duration {
    // In steps of 10 µs the series runs 1, 2, 3, 4, 6, 8, 12, ..., and code 0 is its 32nd term.
    let steps = match u32::from(code.min(MAX_CODE)) {
        0 => 1 << 16,
        1 => 1,
        code => (2 + code % 2) << (code / 2 - 1),
    };
    Duration::from_micros(10) * steps
}

/// The code of the shortest RNR pause that is at least `wait`.
pub fn rnr_delay_code(wait: Duration) -> Option<u8> {
    (1..=MAX_CODE).chain([0]).find(|&code| rnr_delay(code) >= wait)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_delays_match_the_specification() {
        let table = [
            (0, 655_360),
            (1, 10),
            (2, 20),
            (3, 30),
            (5, 60),
            (12, 640),
            (18, 5120),
            (31, 491_520),
        ];
        for (code, micros) in table {
            assert_eq!(rnr_delay(code), Duration::from_micros(micros), "code {code}");
        }
    }

    #[test]
    fn ack_timeouts_match_the_specification() {
        assert_eq!(ack_timeout(0), None);
        assert_eq!(ack_timeout(14), Some(Duration::from_nanos(67_108_864)));
    }

    #[test]
    fn durations_round_up_to_a_code() {
        for code in 0..=MAX_CODE {
            assert_eq!(rnr_delay_code(rnr_delay(code) - Duration::from_nanos(1)), Some(code));
        }
        assert_eq!(ack_timeout_code(Duration::from_millis(67)), Some(14));
        assert_eq!(ack_timeout_code(Duration::MAX), None);
        assert_eq!(rnr_delay_code(Duration::from_secs(1)), None);
    }
}
