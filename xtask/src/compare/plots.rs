//! Latency and bandwidth by size, beside UCX's and NIXL's, as SVG files.

use std::ops::{Range, RangeInclusive};
use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use super::engines::{Pages, PythonApi};
use super::rows::{Side, Test, Unit, bytes};

/// Okabe and Ito's, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 3] = [RGBColor(0, 114, 178), RGBColor(0, 158, 115), RGBColor(213, 94, 0)];
const PYTHON_APIS: [PythonApi; 3] = [PythonApi::OursInPool, PythonApi::Ours, PythonApi::Nixl];

/// Three curves, of which the peer's is the last.
struct Panel {
    title: String,
    unit: Unit,
    /// In µs or GB/s.
    range: Range<f64>,
    /// The sizes are two to these powers.
    powers: RangeInclusive<u32>,
    labels: [&'static str; 3],
    sides: Box<dyn Fn(usize) -> [Side; 3]>,
}

/// Writes `latency.svg`, `bandwidth.svg` and `python.svg`.
pub(super) fn draw(
    folder: &Path,
    rounds: u32,
    measure: impl Fn(&Side) -> Result<f64>,
) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    let verbs =
        |unit, [send, write]: [_; 2]| [verb("send", send, unit), verb("write", write, unit)];
    for (name, panels) in [
        ("latency", verbs(Unit::Latency, ["tag_lat", "ucp_put_lat"])),
        ("bandwidth", verbs(Unit::Bandwidth, ["tag_bw", "ucp_put_bw"])),
        (
            "python",
            [
                python(
                    "1,000 scattered pages, by their size",
                    1000,
                    Unit::Bandwidth,
                    0.1..100.0,
                    8..=17,
                ),
                python("One write, by its size", 1, Unit::Latency, 0.5..100.0, 8..=17),
            ],
        ),
    ] {
        let path = folder.join(name).with_extension("svg");
        let area = SVGBackend::new(&path, (1000, 400)).into_drawing_area();
        area.fill(&WHITE)?;
        for (area, panel) in area.split_evenly((1, 2)).iter().zip(panels) {
            panel.draw(area, &panel.sweep(rounds, &measure)?)?;
        }
        area.present()?;
    }
    Ok(())
}

fn verb(op: &'static str, name: &'static str, unit: Unit) -> Panel {
    let sides = move |size: usize| {
        // About as long as our runs, from a message's cost in bytes.
        let iterations =
            ((400 << 20) / (size + if unit == Unit::Latency { 4096 } else { 512 })).max(30);
        let [library, private] = ["library", "private"].map(|it| Side::bench(op, unit, size, it));
        [library, private, Side::FasterUcx(Test { name, size, iterations, unit })]
    };
    Panel {
        title: format!("{} {}", op.to_uppercase(), unit.measure()),
        unit,
        range: if unit == Unit::Latency { 0.03..5000.0 } else { 0.01..200.0 },
        powers: 3..=24,
        labels: ["soft0, library memory", "soft0, private memory", "the faster UCX"],
        sides: Box::new(sides),
    }
}

fn python(
    title: &str,
    count: usize,
    unit: Unit,
    range: Range<f64>,
    powers: RangeInclusive<u32>,
) -> Panel {
    let sides =
        move |size| PYTHON_APIS.map(|api| Side::Python(api, "write", Pages { count, size }, unit));
    let labels = PYTHON_APIS.map(PythonApi::name);
    Panel { title: title.into(), unit, range, powers, labels, sides: Box::new(sides) }
}

impl Panel {
    /// The cores are near each other at some times and far at others. Each point's best of rounds that
    /// lie well apart shows the sizes, and not those times.
    fn sweep(&self, rounds: u32, measure: impl Fn(&Side) -> Result<f64>) -> Result<Vec<[f64; 3]>> {
        let point = |power: u32| -> Result<[f64; 3]> {
            let [first, second, peer] = (self.sides)(1 << power);
            let theirs = measure(&peer)?;
            let figures = [measure(&first)?, measure(&second)?, theirs];
            let texts = figures.map(|it| self.unit.format(it));
            eprintln!("{}, {}: {}", self.title, bytes(1 << power), texts.join(", "));
            Ok(figures)
        };
        let mut best: Vec<_> = self.powers.clone().map(point).collect::<Result<_>>()?;
        for _ in 1..rounds {
            for (best, point) in best.iter_mut().zip(self.powers.clone().map(point)) {
                best.iter_mut().zip(point?).for_each(|(a, b)| *a = self.unit.better(*a, b));
            }
        }
        Ok(best)
    }

    fn draw(
        &self,
        area: &DrawingArea<SVGBackend, plotters::coord::Shift>,
        curves: &[[f64; 3]],
    ) -> Result<()> {
        let (scale, axis, corner) = match self.unit {
            Unit::Latency => (1e-3, "µs", SeriesLabelPosition::UpperLeft),
            _ => (1.0, "GB/s", SeriesLabelPosition::LowerRight),
        };
        let powers = self.powers.clone();
        let mut chart = ChartBuilder::on(area)
            .caption(&self.title, ("sans-serif", 20))
            .margin(20)
            .x_label_area_size(25)
            .y_label_area_size(55)
            .build_cartesian_2d(
                (*powers.start()..*powers.end()).with_key_points(powers.step_by(3).collect()),
                self.range.clone().log_scale(),
            )?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style(("sans-serif", 14))
            .x_label_formatter(&|power| bytes(1 << power))
            .y_label_formatter(&|value: &f64| format!("{}", (value * 100.0).round() / 100.0))
            .y_desc(axis)
            .draw()?;
        for (curve, (label, colour)) in self.labels.into_iter().zip(COLOURS).enumerate() {
            let points = self
                .powers
                .clone()
                .zip(curves)
                .map(|(power, figures)| (power, figures[curve] * scale));
            let style = colour.stroke_width(2);
            chart
                .draw_series(LineSeries::new(points, style))?
                .label(label)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
        let mut legend = chart.configure_series_labels();
        Ok(legend.position(corner).label_font(("sans-serif", 14)).background_style(WHITE).draw()?)
    }
}
