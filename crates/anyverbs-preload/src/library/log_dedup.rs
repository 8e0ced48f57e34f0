//! Deduplicates error lines, so that a program that retries in a loop does not flood stderr.
#![forbid(unsafe_code)]

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Sentences are of one kind if they differ only in their numbers.
const KINDS: usize = 128;
const LINES_PER_KIND: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Hide,
    Show,
    LastOfItsKind,
    LastOfAll,
}

/// The hashes of what was shown. It has no lock, which a fork could leave held.
pub(super) struct LogDedup {
    /// The extra slot is for the line that announces the limit.
    kinds: [AtomicU64; KINDS + 1],
    lines: [[AtomicU64; LINES_PER_KIND]; KINDS],
}

impl LogDedup {
    pub(super) const fn new() -> Self {
        Self {
            kinds: [const { AtomicU64::new(0) }; _],
            lines: [const { [const { AtomicU64::new(0) }; _] }; _],
        }
    }

    pub(super) fn check(&self, sentence: &[u8]) -> Verdict {
        // Colons stay inside words, so that an IPv6 address is one number.
        let words = sentence.split(|&byte| !byte.is_ascii_alphanumeric() && byte != b':');
        let kind = hash(words.filter(|it| !it.is_empty() && !it.iter().any(u8::is_ascii_digit)));
        match find_or_insert(&self.kinds, kind) {
            Some((KINDS, true)) => Verdict::LastOfAll,
            None | Some((KINDS, false)) => Verdict::Hide,
            Some((kind, _)) => match find_or_insert(&self.lines[kind], hash([sentence])) {
                None | Some((_, false)) => Verdict::Hide,
                Some((line, true)) if line + 1 == LINES_PER_KIND => Verdict::LastOfItsKind,
                Some((_, true)) => Verdict::Show,
            },
        }
    }
}

/// Never zero, which marks a free slot.
fn hash<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u64 {
    let mut hasher = DefaultHasher::new();
    parts.into_iter().for_each(|part| part.hash(&mut hasher));
    hasher.finish() | 1
}

/// Finds `key` or adds it, and returns its index and whether it is new.
fn find_or_insert(slots: &[AtomicU64], key: u64) -> Option<(usize, bool)> {
    slots.iter().enumerate().find_map(|(index, slot)| {
        match slot.fetch_update(Relaxed, Relaxed, |held| (held == 0).then_some(key)) {
            Ok(_) => Some((index, true)),
            Err(held) => (held == key).then_some((index, false)),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;

    fn shown(dedup: &LogDedup, sentences: impl Iterator<Item = String>) -> Vec<Verdict> {
        sentences.map(|it| dedup.check(it.as_bytes())).filter(|&it| it != Hide).collect()
    }

    #[test]
    fn a_sentence_is_shown_once_even_between_others() {
        let sentences = ["pd is null", "cq is null"].repeat(100).into_iter().map(String::from);
        assert_eq!(shown(&LogDedup::new(), sentences), [Show, Show]);
    }

    #[test]
    fn sentences_that_differ_in_numbers_get_a_few_lines_and_leave_room_for_others() {
        let dedup = LogDedup::new();
        let sentences = (0..10_000).map(|n| format!("qp {n:#x} at fe80::{n:x} has {} left", 9 - n));
        assert_eq!(shown(&dedup, sentences), [Show, Show, Show, LastOfItsKind]);
        assert_eq!(dedup.check(b"pd is null"), Show);
    }

    #[test]
    fn endless_kinds_end_with_a_last_line() {
        let verdicts = shown(&LogDedup::new(), (1..1000).map(|n| "a".repeat(n)));
        assert_eq!(verdicts, [vec![Show; KINDS], vec![LastOfAll]].concat());
    }

    #[test]
    fn threads_that_fail_alike_share_one_line() {
        let dedup = LogDedup::new();
        let lines: usize = std::thread::scope(|scope| {
            let fail = || shown(&dedup, (1..50).map(|n| "a".repeat(n))).len();
            [(); 4].map(|()| scope.spawn(fail)).map(|it| it.join().unwrap()).iter().sum()
        });
        assert_eq!(lines, 49);
    }
}
