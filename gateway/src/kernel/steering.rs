//! Turns weights into a table from which the kernel makes a weighted choice in constant time.

use ebbgate_ebpf::{CHUNK_LEN, Choice, Chunk};

/// Builds the alias table `table` (Vose's method) over slots with positive weights.
///
/// Every column has the same chance of being drawn, and is shared by at most two slots.
pub(super) fn alias_table(table: u16, weights: &[(u16, f64)]) -> Vec<Chunk> {
    let mean = weights.iter().map(|(_, weight)| weight).sum::<f64>() / weights.len() as f64;
    let (mut light, mut heavy): (Vec<_>, Vec<_>) = weights
        .iter()
        .map(|&(slot, weight)| (slot, weight / mean))
        .partition(|&(_, columns)| columns < 1.0);

    let mut choices = Vec::with_capacity(weights.len());
    while let Some((second, columns)) = heavy.last_mut()
        && let Some((first, share)) = light.pop()
    {
        choices.push(Choice::new(
            table,
            (share * 65_536.0) as u16,
            first,
            *second,
        ));
        *columns -= 1.0 - share;
        if *columns < 1.0 {
            light.extend(heavy.pop());
        }
    }
    // What remains fills a column each, but for rounding.
    choices.extend(
        light
            .iter()
            .chain(&heavy)
            .map(|&(slot, _)| Choice::new(table, 0, slot, slot)),
    );

    let chunks = choices.chunks(CHUNK_LEN).map(|part| {
        let mut chunk = Chunk {
            len: choices.len() as u64,
            choices: [Choice::default(); CHUNK_LEN],
        };
        chunk.choices[..part.len()].copy_from_slice(part);
        chunk
    });
    chunks.collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]

        #[test]
        fn each_slot_is_picked_in_proportion_to_its_weight(
            weights in prop::collection::vec(0.01..1000.0, 1..300)
        ) {
            const DRAWS: u16 = 256;
            let slots: Vec<_> = (0..).zip(weights.iter().copied()).collect();
            let chunks = alias_table(7, &slots);
            prop_assert!(chunks.iter().all(|chunk| chunk.len == weights.len() as u64));

            let mut picks = vec![0.0; weights.len()];
            for choice in chunks.iter().flat_map(|chunk| chunk.choices).take(weights.len()) {
                prop_assert_eq!(choice.pick(8, 0), None);
                for draw in 0..DRAWS {
                    picks[usize::from(choice.pick(7, draw * 256 + 128).unwrap())] += 1.0;
                }
            }
            let (total, all_picks) = (weights.iter().sum::<f64>(), picks.iter().sum::<f64>());
            for (weight, picks) in weights.iter().zip(picks) {
                prop_assert!((picks / all_picks - weight / total).abs() < 1.0 / f64::from(DRAWS));
            }
        }
    }
}
