//! The medians, as a Markdown table.

use super::rows::{Row, Unit};

/// Two figures that were taken back to back.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub(super) ours: f64,
    pub(super) peer: f64,
}

impl Sample {
    fn ratio(&self) -> f64 {
        self.ours / self.peer
    }

    pub(super) fn describe(&self, unit: Unit) -> String {
        let (ours, peer) = (unit.format(self.ours), unit.format(self.peer));
        format!("{ours} against {peer}, {:.2}", self.ratio())
    }
}

fn median(samples: &[Sample], figure: fn(&Sample) -> f64) -> f64 {
    let mut figures: Vec<_> = samples.iter().map(figure).collect();
    figures.sort_by(f64::total_cmp);
    figures[(figures.len() - 1) / 2].midpoint(figures[figures.len() / 2])
}

pub(super) fn table(rows: &[Row], samples: &[Vec<Sample>]) -> String {
    let mut text = "| Case | Peer | Ours | The peer's | Ratio | Target | Holds |\n".to_owned();
    text += "|---|---|--:|--:|--:|--:|---|\n";
    for (row, samples) in rows.iter().zip(samples) {
        let ours = row.unit.format(median(samples, |sample| sample.ours));
        let peer = row.unit.format(median(samples, |sample| sample.peer));
        let (ratio, target) = (median(samples, Sample::ratio), row.target);
        let (sign, holds) = match row.unit.is_cost() {
            true => ('≤', ratio <= target),
            false => ('≥', ratio >= target),
        };
        let (name, peer_name, holds) =
            (&row.name, &row.peer_name, if holds { "yes" } else { "**no**" });
        text += &format!(
            "| {name} | {peer_name} | {ours} | {peer} | {ratio:.2} | {sign} {target:.2} | {holds} |\n"
        );
    }
    text
}
