//! Latency and bandwidth by size, beside UCX's, as SVG files.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use super::rows::{Side, Test, Unit, bytes};

/// The sizes are two to these powers.
const POWERS: std::ops::RangeInclusive<u32> = 3..=24;
/// Okabe and Ito's, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 3] = [RGBColor(0, 114, 178), RGBColor(0, 158, 115), RGBColor(213, 94, 0)];
const LABELS: [&str; 3] = ["soft0, library memory", "soft0, private memory", "the faster UCX"];

/// One operation's figures at each size, in the order of [`LABELS`].
type Curves = Vec<[f64; 3]>;

/// Writes `latency.svg` and `bandwidth.svg`.
pub(super) fn draw(
    folder: &Path,
    rounds: u32,
    measure: impl Fn(&Side) -> Result<f64>,
) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    for (name, unit, tests) in [
        ("latency", Unit::Latency, ["tag_lat", "ucp_put_lat"]),
        ("bandwidth", Unit::Bandwidth, ["tag_bw", "ucp_put_bw"]),
    ] {
        // The cores are near each other at some times and far at others. Each point's best of
        // rounds that lie well apart shows the sizes, and not those times.
        let sweep = |op, test| -> Result<Curves> {
            let once = || POWERS.map(|power| point((op, test), unit, 1 << power, &measure));
            let mut best: Curves = once().collect::<Result<_>>()?;
            for _ in 1..rounds {
                for (best, point) in best.iter_mut().zip(once()) {
                    best.iter_mut().zip(point?).for_each(|(a, b)| *a = unit.better(*a, b));
                }
            }
            Ok(best)
        };
        let panels = [("SEND", sweep("send", tests[0])?), ("WRITE", sweep("write", tests[1])?)];
        let path = folder.join(name).with_extension("svg");
        let area = SVGBackend::new(&path, (1000, 400)).into_drawing_area();
        area.fill(&WHITE)?;
        for (area, (op, curves)) in area.split_evenly((1, 2)).iter().zip(panels) {
            panel(area, &format!("{op} {name}"), unit, &curves)?;
        }
        area.present()?;
    }
    Ok(())
}

fn point(
    (op, name): (&'static str, &'static str),
    unit: Unit,
    size: usize,
    measure: impl Fn(&Side) -> Result<f64>,
) -> Result<[f64; 3]> {
    // About as long as our runs, from a message's cost in bytes.
    let iterations =
        ((400 << 20) / (size + if unit == Unit::Latency { 4096 } else { 512 })).max(30);
    let ucx = Side::FasterUcx(Test { name, size, iterations, unit });
    let [library, private] = ["library", "private"].map(|it| Side::bench(op, unit, size, it));
    let theirs = measure(&ucx)?;
    let figures = [measure(&library)?, measure(&private)?, theirs];
    eprintln!("{} {op}: {}", bytes(size), figures.map(|it| unit.format(it)).join(", "));
    Ok(figures)
}

fn panel(
    area: &DrawingArea<SVGBackend, plotters::coord::Shift>,
    title: &str,
    unit: Unit,
    curves: &Curves,
) -> Result<()> {
    let (scale, range, axis, corner) = match unit {
        Unit::Latency => (1e-3, 0.03..5000.0, "µs", SeriesLabelPosition::UpperLeft),
        _ => (1.0, 0.01..200.0, "GB/s", SeriesLabelPosition::LowerRight),
    };
    let mut chart = ChartBuilder::on(area)
        .caption(title, ("sans-serif", 20))
        .margin(20)
        .x_label_area_size(25)
        .y_label_area_size(55)
        .build_cartesian_2d(
            (*POWERS.start()..*POWERS.end()).with_key_points(POWERS.step_by(3).collect()),
            range.log_scale(),
        )?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 14))
        .x_label_formatter(&|power| bytes(1 << power))
        .y_label_formatter(&|value: &f64| format!("{}", (value * 100.0).round() / 100.0))
        .y_desc(axis)
        .draw()?;
    for (curve, (label, colour)) in LABELS.into_iter().zip(COLOURS).enumerate() {
        let points = POWERS.zip(curves).map(|(power, figures)| (power, figures[curve] * scale));
        let style = colour.stroke_width(2);
        chart
            .draw_series(LineSeries::new(points, style))?
            .label(label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    Ok(legend.position(corner).label_font(("sans-serif", 14)).background_style(WHITE).draw()?)
}
