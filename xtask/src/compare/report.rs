//! The medians, as a Markdown table.

use super::cores::Distance;
use super::rows::{Row, Unit};

/// The cores can move and come back unseen, which a median of fewer rounds would not withstand.
const FEWEST_FAR_ROUNDS: usize = 3;

/// Our figure for a run that failed, which makes its row miss whatever the other rounds give.
pub(super) const FAILED: f64 = f64::NAN;

/// Two figures that were taken back to back.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub(super) ours: f64,
    pub(super) peer: f64,
    pub(super) distance: Distance,
}

impl Sample {
    fn has_failed(&self) -> bool {
        self.ours.is_nan()
    }

    fn ratio(&self) -> f64 {
        self.ours / self.peer
    }

    pub(super) fn describe(&self, unit: Unit) -> String {
        let (ours, peer) = (unit.format(self.ours), unit.format(self.peer));
        if self.has_failed() {
            return format!("failed, against {peer}");
        }
        let distance = match self.distance {
            Distance::Near => ", near",
            Distance::Far => ", far",
            Distance::Changed => ", left out since the cores moved",
            Distance::Unmeasured => "",
        };
        format!("{ours} against {peer}, {:.2}{distance}", self.ratio())
    }
}

fn median(samples: &[&Sample], figure: fn(&Sample) -> f64) -> Option<f64> {
    let mut figures: Vec<_> = samples.iter().copied().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    let upper = *figures.get(figures.len() / 2)?;
    Some(figures[(figures.len() - 1) / 2].midpoint(upper))
}

pub(super) fn table(rows: &[Row], samples: &[Vec<Sample>]) -> String {
    let mut text = "| Case | Peer | Ours | The peer's | Ratio | Target | Holds |\n".to_owned();
    text += "|---|---|--:|--:|--:|--:|---|\n";
    for (row, samples) in rows.iter().zip(samples) {
        text += &format!("| {} | {} | {} |\n", row.name, row.peer_name, cells(row, samples));
    }
    text
}

/// The figures of a row. Samples between far cores give only a second ratio.
fn cells(row: &Row, samples: &[Sample]) -> String {
    let at = |distances: &[Distance]| -> Vec<_> {
        samples.iter().filter(|sample| distances.contains(&sample.distance)).collect()
    };
    let (counted, far) = (at(&[Distance::Near, Distance::Unmeasured]), at(&[Distance::Far]));
    let [ours, peer] = [median(&counted, |it| it.ours), median(&counted, |it| it.peer)]
        .map(|figure| figure.map_or("-".into(), |figure| row.unit.format(figure)));
    let (ratio, target, is_cost) =
        (median(&counted, Sample::ratio), row.target, row.unit.is_cost());
    let sign = if is_cost { '≤' } else { '≥' };
    if samples.iter().any(Sample::has_failed) {
        return format!("failed | {peer} | - | {sign} {target:.2} | **no**");
    }
    let holds = match ratio.map(|ratio| if is_cost { ratio <= target } else { ratio >= target }) {
        Some(true) => "yes",
        Some(false) => "**no**",
        None => "no near round",
    };
    let ratio = ratio.map_or("-".into(), |ratio| format!("{ratio:.2}"));
    let far = median(&far, Sample::ratio).filter(|_| far.len() >= FEWEST_FAR_ROUNDS);
    let far = far.map_or(String::new(), |far| format!(" (far: {far:.2})"));
    format!("{ours} | {peer} | {ratio}{far} | {sign} {target:.2} | {holds}")
}

#[cfg(test)]
mod tests {
    use super::Distance::{Changed, Far, Near, Unmeasured};
    use super::*;
    use crate::compare::targets;

    fn latency_cells(samples: &[(f64, f64, Distance)]) -> String {
        let row = Row { unit: Unit::Latency, target: 0.9, ..targets::all().remove(0) };
        let sample = |&(ours, peer, distance)| Sample { ours, peer, distance };
        cells(&row, &samples.iter().map(sample).collect::<Vec<_>>())
    }

    #[test]
    fn only_near_rounds_decide_whether_a_target_holds() {
        let (far, changed) = ((200.0, 400.0, Far), (100.0, 400.0, Changed));
        assert_eq!(
            latency_cells(&[far, far, far, changed, (100.0, 100.0, Near), (120.0, 100.0, Near)]),
            "110 ns | 100 ns | 1.10 (far: 0.50) | ≤ 0.90 | **no**"
        );
        assert_eq!(latency_cells(&[far, far, changed]), "- | - | - | ≤ 0.90 | no near round");
    }

    #[test]
    fn one_failed_round_makes_a_row_miss() {
        let rounds = [70.0, FAILED, 80.0].map(|ours| (ours, 100.0, Unmeasured));
        assert_eq!(latency_cells(&rounds), "failed | 100 ns | - | ≤ 0.90 | **no**");
    }

    #[test]
    fn every_round_counts_where_distance_is_not_measured() {
        let rounds = [70.0, 300.0, 80.0].map(|ours| (ours, 100.0, Unmeasured));
        assert_eq!(latency_cells(&rounds), "80 ns | 100 ns | 0.80 | ≤ 0.90 | yes");
    }
}
