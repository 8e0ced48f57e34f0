//! Ranges of addresses that may overlap, in a tree that never allocates or frees.
//!
//! It is a treap, ordered by start, whose entries each know the highest end below them.

use std::cmp::Ordering;
use std::ops::Range;

pub(super) struct Intervals<T>(Option<Box<Entry<T>>>);

pub(super) struct Entry<T> {
    /// Its start and its id.
    name: (usize, u32),
    /// Zero once it is retired.
    end: usize,
    max_end: usize,
    value: T,
    children: [Intervals<T>; 2],
}

impl<T> Entry<T> {
    /// `id` tells it from the others that have the same start.
    pub(super) fn new(range: &Range<usize>, id: u32, value: T) -> Box<Self> {
        let (name, end) = ((range.start, id), range.end);
        Box::new(Self { name, end, max_end: end, value, children: Default::default() })
    }

    fn priority(&self) -> u64 {
        let mix = |word: u64| (word ^ word >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mix(mix(mix(self.name.1.into())))
    }

    fn update(&mut self) {
        let below = self.children.iter().filter_map(|child| child.0.as_ref());
        self.max_end = below.fold(self.end, |end, entry| end.max(entry.max_end));
    }
}

impl<T> Default for Intervals<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Intervals<T> {
    pub(super) fn insert(&mut self, entry: Box<Entry<T>>) {
        let [before, after] = std::mem::take(self).split(entry.name);
        *self = before.join(Self(Some(entry))).join(after);
    }

    /// The caller frees the entry.
    pub(super) fn remove(&mut self, start: usize, id: u32) -> Option<Box<Entry<T>>> {
        let entry = self.0.as_mut()?;
        let side = match (start, id).cmp(&entry.name) {
            Ordering::Less => 0,
            Ordering::Greater => 1,
            Ordering::Equal => {
                let [before, after] = std::mem::take(&mut entry.children);
                return std::mem::replace(self, before.join(after)).0;
            }
        };
        let removed = entry.children[side].remove(start, id);
        entry.update();
        removed
    }

    /// The entries before `name`, and the rest.
    fn split(self, name: (usize, u32)) -> [Self; 2] {
        let Some(mut entry) = self.0 else { return Default::default() };
        let side = usize::from(entry.name < name);
        let mut parts = std::mem::take(&mut entry.children[side]).split(name);
        entry.children[side] = std::mem::take(&mut parts[1 - side]);
        entry.update();
        parts[1 - side] = Self(Some(entry));
        parts
    }

    fn join(self, after: Self) -> Self {
        let mut top = match (self.0, after.0) {
            (None, only) | (only, None) => return Self(only),
            (Some(mut before), Some(after)) if before.priority() > after.priority() => {
                let rest = std::mem::take(&mut before.children[1]);
                before.children[1] = rest.join(Self(Some(after)));
                before
            }
            (before, Some(mut after)) => {
                after.children[0] = Self(before).join(std::mem::take(&mut after.children[0]));
                after
            }
        };
        top.update();
        Self(Some(top))
    }

    /// Of the entries that overlap `range` and are not retired, the one that starts first.
    pub(super) fn first_in(&self, range: &Range<usize>) -> Option<&T> {
        let entry = self.0.as_ref().filter(|entry| entry.max_end > range.start)?;
        entry.children[0].first_in(range).or_else(|| match entry.name.0 < range.end {
            true if entry.end > range.start => Some(&entry.value),
            true => entry.children[1].first_in(range),
            false => None,
        })
    }

    pub(super) fn overlaps(&self, range: &Range<usize>) -> bool {
        self.first_in(range).is_some()
    }

    /// Calls `each` on the entries that overlap `range`, and hides them from later searches.
    pub(super) fn retire(&mut self, range: &Range<usize>, each: &mut impl FnMut(&T)) {
        let Some(entry) = self.0.as_mut().filter(|it| it.max_end > range.start) else { return };
        entry.children[0].retire(range, each);
        if entry.name.0 < range.end {
            if entry.end > range.start {
                entry.end = 0;
                each(&entry.value);
            }
            entry.children[1].retire(range, each);
        }
        entry.update();
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::proptest;

    use super::*;

    proptest! {
        #[test]
        fn tree_agrees_with_a_list(steps in vec((0..5, 0..200_usize, 1..30_usize), 0..200)) {
            let (mut tree, mut list) = (Intervals::default(), Vec::<(Range<usize>, u32)>::new());
            for (id, (action, start, len)) in (0..).zip(steps) {
                let range = start..start + len;
                let overlaps = |it: &Range<usize>| it.start < range.end && range.start < it.end;
                list.sort_by_key(|(range, id)| (range.start, *id));
                let expected: Vec<u32> =
                    list.iter().filter(|it| overlaps(&it.0)).map(|it| it.1).collect();
                assert_eq!(tree.first_in(&range), expected.first());
                match action {
                    0 => {
                        let mut retired = Vec::new();
                        tree.retire(&range, &mut |&id| retired.push(id));
                        assert_eq!(retired, expected);
                        list.iter_mut().filter(|it| overlaps(&it.0)).for_each(|it| it.0.end = 0);
                    }
                    1 if !list.is_empty() => {
                        let (range, id) = list.remove(start % list.len());
                        assert_eq!(tree.remove(range.start, id).unwrap().value, id);
                    }
                    _ => {
                        tree.insert(Entry::new(&range, id, id));
                        list.push((range, id));
                    }
                }
                assert_eq!(tree.0.is_none(), list.is_empty());
            }
        }
    }

    #[test]
    fn tree_stays_shallow_when_ranges_come_in_order() {
        fn depth(tree: &Intervals<()>) -> usize {
            tree.0.as_ref().map_or(0, |it| 1 + depth(&it.children[0]).max(depth(&it.children[1])))
        }
        let mut tree = Intervals::default();
        (0..20_000).for_each(|at| tree.insert(Entry::new(&(at..at + 1), at as u32, ())));
        assert!(depth(&tree) < 60, "{}", depth(&tree));
    }
}
