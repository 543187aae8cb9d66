//! The nearest points found so far. A list's last entry is its farthest: a short list is sorted, and a long one is a
//! heap that grows from its end.

/// The bits of a distance, which order like the distance with NaN last, and the point's index.
pub type Entry = [u64; 2];
pub const NONE: Entry = [u64::MAX; 2];

const MAX_SORTED: usize = 64;

#[inline(always)]
pub fn entry(distance: f64, index: u64) -> Entry {
    [if distance.is_nan() { f64::NAN } else { distance }.to_bits(), index]
}

pub fn distance(entry: &Entry) -> f64 {
    if *entry == NONE { f64::INFINITY } else { f64::from_bits(entry[0]) }
}

#[inline(always)]
pub fn rank(entry: &Entry) -> u128 {
    u128::from(entry[0]) << 64 | u128::from(entry[1])
}

#[inline(always)]
pub fn offer(list: &mut [Entry], entry: Entry) {
    let (last, own) = (list.len() - 1, rank(&entry));
    if own >= rank(&list[last]) {
        return;
    }
    let mut place = last;
    if list.len() <= MAX_SORTED {
        while place > 0 && own < rank(&list[place - 1]) {
            (list[place], place) = (list[place - 1], place - 1);
        }
    } else {
        while let Some(first) = last.checked_sub(2 * (last - place) + 1) {
            let child = first - usize::from(first > 0 && rank(&list[first - 1]) > rank(&list[first]));
            if own >= rank(&list[child]) {
                break;
            }
            (list[place], place) = (list[child], child);
        }
    }
    list[place] = entry;
}

/// Puts the nearest first. It then takes no more offers.
pub fn finish(list: &mut [Entry]) {
    if list.len() > MAX_SORTED {
        list.sort_unstable_by_key(rank);
    }
}
