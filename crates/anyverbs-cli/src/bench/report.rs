//! The results, as a table and as JSON.

use serde::Serialize;

use super::case::{Case, Measure};
use super::rig::Timing;

#[derive(Serialize)]
pub(super) struct Row {
    #[serde(flatten)]
    case: Case,
    value: f64,
    unit: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    p50: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    p99: Option<f64>,
}

impl Row {
    pub(super) fn new(case: Case, mut timing: Timing) -> Self {
        let per_second = timing.count as f64 / timing.elapsed.as_secs_f64();
        let legs = f64::from(timing.legs);
        let (value, unit) = match case.measure {
            Measure::Latency => (1e9 / per_second / legs, "ns"),
            Measure::Rate => (per_second / 1e6, "M/s"),
            Measure::Bandwidth => (per_second * (case.pages * case.size) as f64 / 1e9, "GB/s"),
        };
        timing.trips.sort_unstable();
        let percentile = |percent: usize| {
            let trip = timing.trips.get(timing.trips.len() * percent / 100)?;
            Some(trip.as_nanos() as f64 / legs)
        };
        Self { case, value, unit, p50: percentile(50), p99: percentile(99) }
    }
}

pub(super) fn table(rows: &[Row]) -> String {
    let line = |[op, measure, size, memory]: [&str; 4], [value, unit, p50, p99]: [&str; 4]| {
        let line = format!(
            "{op:<8}{measure:<11}{size:>8}  {memory:<9}{value:>9} {unit:<5}{p50:>8} {p99:>7}"
        );
        line.trim_end().to_owned() + "\n"
    };
    let mut text = line(["op", "measure", "size", "memory"], ["value", "unit", "p50", "p99"]);
    for row in rows {
        let digits = match row.value {
            _ if row.case.measure == Measure::Latency => 0,
            ..0.1 => 4,
            _ => 2,
        };
        let number =
            |value: Option<f64>| value.map(|value| format!("{value:.digits$}")).unwrap_or_default();
        let figures = [&*number(Some(row.value)), row.unit, &number(row.p50), &number(row.p99)];
        text += &line(row.case.columns().each_ref().map(String::as_str), figures);
    }
    text
}
