//! SVG plots.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use ebbgate::demo::percentile;
use plotters::prelude::*;

use crate::proxy::Peer;

const WIDTH: u32 = 760;
const FONT: &str = "sans-serif";
const GRID: RGBColor = RGBColor(228, 228, 228);
/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(120, 120, 120),
];
/// The width of a timeline's steps, in milliseconds.
const STEP: f64 = 42.0;

/// Milliseconds against percentile, with the tail stretched: 90, 99 and 99.9 are evenly spaced.
pub(crate) fn distribution(
    path: &Path,
    title: &str,
    samples: &BTreeMap<Peer, Vec<f64>>,
) -> Result<()> {
    let percent = |nines: f64| 100.0 - 100.0 / 10f64.powf(nines);
    let most = samples.values().map(Vec::len).max().unwrap_or(0);
    let nines = (most.max(10) as f64).log10().floor().min(3.0);
    let curve = |samples: &[f64]| -> Vec<(f64, f64)> {
        let steps = (0..=60).map(|step| f64::from(step) * nines / 60.0);
        let points = steps.filter_map(|x| Some((x, percentile(samples, percent(x))?.max(0.01))));
        points.collect()
    };
    let curves = samples
        .iter()
        .map(|(peer, samples)| (*peer, curve(samples)));
    let curves: Vec<_> = curves.filter(|(_, curve)| !curve.is_empty()).collect();
    let highest = (curves.iter().flat_map(|(_, curve)| curve)).fold(1.0, |top, (_, y)| y.max(top));

    let area = SVGBackend::new(path, (WIDTH, 400)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(title, (FONT, 22))
        .margin(20)
        .x_label_area_size(44)
        .y_label_area_size(56)
        .build_cartesian_2d(0.0..nines, (0.01..highest * 1.3).log_scale())?;
    chart
        .configure_mesh()
        .light_line_style(WHITE)
        .bold_line_style(GRID)
        .label_style((FONT, 15))
        .x_labels(nines as usize + 1)
        .x_label_formatter(&|nines| format!("{}", (percent(*nines) * 10.0).round() / 10.0))
        .y_label_formatter(&|ms| format!("{}", (ms * 1e3).round() / 1e3))
        .x_desc("percentile")
        .y_desc("milliseconds")
        .draw()?;
    for (peer, curve) in curves {
        let style = COLOURS[peer as usize].stroke_width(2);
        let series = chart.draw_series(LineSeries::new(curve, style))?;
        series.label(peer.to_string()).legend(swatch(style));
    }
    let mut legend = chart.configure_series_labels();
    let legend = legend.position(SeriesLabelPosition::LowerRight);
    legend
        .label_font((FONT, 15))
        .background_style(WHITE)
        .draw()?;
    Ok(area.present()?)
}

/// The calls around one drain. Times are milliseconds since the drain was asked for.
pub(crate) struct Timeline {
    pub(crate) title: String,
    /// When each backend began each call. The first is the one drained.
    pub(crate) calls: Vec<Vec<f64>>,
    pub(crate) ended: f64,
    pub(crate) span: Range<f64>,
}

/// One panel for each timeline, on a common time axis, with the drain shaded.
pub(crate) fn timelines(path: &Path, timelines: &[Timeline]) -> Result<()> {
    let start = timelines.iter().map(|it| it.span.start).fold(0.0, f64::min);
    let end = timelines.iter().map(|it| it.span.end).fold(1.0, f64::max);
    let panels = timelines.len().max(1);
    let area = SVGBackend::new(path, (WIDTH, 230 * panels as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    for (timeline, panel) in timelines.iter().zip(area.split_evenly((panels, 1))) {
        let rates: Vec<_> = timeline
            .calls
            .iter()
            .map(|it| rate(it, &timeline.span))
            .collect();
        let top = rates.iter().flatten().fold(1.0, |top, (_, y)| y.max(top)) * 1.1;
        let mut chart = ChartBuilder::on(&panel)
            .caption(&timeline.title, (FONT, 18))
            .margin(10)
            .x_label_area_size(40)
            .y_label_area_size(60)
            .build_cartesian_2d(start..end, 0.0..top)?;
        chart
            .configure_mesh()
            .disable_mesh()
            .label_style((FONT, 14))
            .y_labels(4)
            .x_label_formatter(&|ms| format!("{ms:.0}"))
            .y_label_formatter(&|rate| format!("{rate:.0}"))
            .x_desc("milliseconds since the drain was asked for")
            .y_desc("calls a second")
            .draw()?;
        chart.draw_series([Rectangle::new(
            [(0.0, 0.0), (timeline.ended, top)],
            GRID.filled(),
        )])?;
        // Equal rates overlap, so each line is thinner than the one beneath it.
        let lines = [("A, drained", 6), ("B", 3), ("C", 1)];
        for ((rate, (name, width)), colour) in rates.into_iter().zip(lines).zip(COLOURS) {
            let style = colour.stroke_width(width);
            let series = chart.draw_series(LineSeries::new(rate, style))?;
            series.label(name).legend(swatch(style));
        }
        let mut legend = chart.configure_series_labels();
        let legend = legend.position(SeriesLabelPosition::LowerLeft);
        legend.label_font((FONT, 14)).draw()?;
    }
    Ok(area.present()?)
}

/// Calls a second, as steps that are aligned on the start of the drain.
fn rate(calls: &[f64], span: &Range<f64>) -> Vec<(f64, f64)> {
    let steps = (span.start / STEP).ceil() as i32..(span.end / STEP).floor() as i32;
    let steps = steps.flat_map(|step| {
        let within = f64::from(step) * STEP..f64::from(step + 1) * STEP;
        let rate = calls.iter().filter(|at| within.contains(at)).count() as f64 * 1e3 / STEP;
        [(within.start, rate), (within.end, rate)]
    });
    steps.collect()
}

fn swatch(style: ShapeStyle) -> impl Fn((i32, i32)) -> PathElement<(i32, i32)> {
    move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style)
}
