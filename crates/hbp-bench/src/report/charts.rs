//! Bars and box plots, as SVG. Each has a row for every series of one workload on one machine.

use super::{escaped, grouped, relative, times};
use crate::{Results, Series};

const WIDTH: f64 = 640.0;
const ROW: f64 = 20.0;
const TOP: f64 = 18.0;
const LEFT: f64 = 236.0;
const PLOT: f64 = 236.0;
const LABEL_CHARACTERS: usize = 38;

/// Maps values to positions.
pub(super) struct Axis {
    low: f64,
    high: f64,
    logarithmic: bool,
}

impl Axis {
    /// From 0 to a round number that is at least `high`.
    fn linear(high: f64) -> Self {
        let high = high.max(1.0);
        let power = 10f64.powf(high.log10().floor());
        let round = [1.0, 1.2, 1.6, 2.0, 3.0, 4.0, 6.0, 8.0].map(|step| step * power);
        let high = round
            .into_iter()
            .find(|&round| round >= high)
            .unwrap_or(10.0 * power);
        Self {
            low: 0.0,
            high,
            logarithmic: false,
        }
    }

    /// One scale for all machines. A few very long bars are cut, so that the rest can be told apart.
    pub(super) fn for_bars(ratios: impl Iterator<Item = f64>) -> Self {
        Self::linear(ratios.fold(1.0, f64::max).min(6.0))
    }

    /// Logarithmic if the largest would flatten most of the others.
    fn for_boxes(rows: &[&Series]) -> Self {
        let mut tops: Vec<_> = rows
            .iter()
            .map(|row| row.statistics.whiskers.1 as f64)
            .collect();
        tops.sort_by(f64::total_cmp);
        let high = tops.last().copied().unwrap_or(1.0).max(1.0);
        if tops
            .get(tops.len() / 3)
            .is_none_or(|typical| high <= 20.0 * typical.max(1.0))
        {
            return Self::linear(high);
        }
        let low = rows
            .iter()
            .map(|row| row.statistics.min.max(1))
            .min()
            .unwrap_or(1) as f64;
        let (low, high) = (low.log10().floor(), high.log10().ceil());
        Self {
            low,
            high: high.max(low + 1.0),
            logarithmic: true,
        }
    }

    fn fraction(&self, value: f64) -> f64 {
        let value = if self.logarithmic {
            value.max(1.0).log10()
        } else {
            value
        };
        (value - self.low) / (self.high - self.low)
    }

    fn x(&self, value: f64) -> f64 {
        LEFT + PLOT * self.fraction(value).clamp(0.0, 1.0)
    }

    fn marks(&self) -> Vec<f64> {
        if !self.logarithmic {
            return (0..=4)
                .map(|mark| self.high * f64::from(mark) / 4.0)
                .collect();
        }
        let stride = ((self.high - self.low) / 5.0).ceil() as usize;
        let powers = (self.low as i32..=self.high as i32).step_by(stride);
        powers.map(|power| 10f64.powi(power)).collect()
    }
}

/// Medians over `emulate`'s, with a line at each minimum. `None` if `emulate` did not run.
pub(super) fn bars(results: &Results, rows: &[&Series], axis: &Axis) -> Option<String> {
    let baseline = results.baseline(&rows.first()?.workload)?.statistics.median as f64;
    let draw = |series: &Series| {
        let ratio = relative(results, series).unwrap_or_default();
        let (width, min) = (
            axis.x(ratio) - LEFT,
            axis.x(series.statistics.min as f64 / baseline),
        );
        let cut = if ratio > axis.high {
            text(LEFT + PLOT + 3.0, "start", "»")
        } else {
            String::new()
        };
        let each = |events| format!("{:.1}", events as f64 / series.statistics.samples as f64);
        let shapes = format!(
            r#"<rect x="{LEFT}" y="-7" width="{width:.1}" height="14"/><path d="M{min:.1} -7v14"/>{cut}"#
        );
        (
            shapes,
            [times(ratio), series.events.map_or("-".into(), each)],
        )
    };
    let one = format!(
        r#"<path class="one" d="M{:.1} {TOP}v{}"/>"#,
        axis.x(1.0),
        ROW * rows.len() as f64
    );
    Some(chart(rows, axis, ["to emulate", "events each"], &one, draw))
}

/// Quartiles, whiskers and outliers, with the raw and the timer-corrected median.
pub(super) fn boxes(results: &Results, rows: &[&Series]) -> String {
    let axis = Axis::for_boxes(rows);
    let draw = |series: &Series| {
        let all = &series.statistics;
        let values = [
            all.whiskers.0,
            all.quartiles.0,
            all.median,
            all.quartiles.1,
            all.whiskers.1,
        ];
        let [low, lower, median, upper, high] = values.map(|value| axis.x(value as f64));
        let mut shapes = format!(
            r#"<path d="M{low:.1} -4v8m0 -4H{high:.1}m0 -4v8"/><rect x="{:.1}" y="-7" width="{:.1}" height="14"/><path d="M{median:.1} -7v14"/>"#,
            lower - 1.5,
            upper - lower + 3.0,
        );
        let outliers = all.outliers.iter().map(|&value| value as f64);
        let mut dots: Vec<_> = outliers
            .filter(|&value| axis.fraction(value) <= 1.0)
            .map(|value| axis.x(value).round())
            .collect();
        dots.dedup();
        shapes.extend(
            dots.iter()
                .map(|x| format!(r#"<circle cx="{x}" r="1.5"/>"#)),
        );
        let corrected = results.corrected_median(series).map_or("-".into(), grouped);
        (shapes, [grouped(all.median), corrected])
    };
    let scale = if axis.logarithmic { "logarithmic" } else { "" };
    let scale = format!(
        r#"<g class="axis" transform="translate(0 8)">{}</g>"#,
        text(LEFT + PLOT / 2.0, "middle", scale)
    );
    chart(rows, &axis, ["median", "corrected"], &scale, draw)
}

/// The frame that both share: labels, an axis, and two columns of figures.
fn chart(
    rows: &[&Series],
    axis: &Axis,
    headings: [&str; 2],
    overlay: &str,
    draw: impl Fn(&Series) -> (String, [String; 2]),
) -> String {
    let figures =
        |[first, second]: [&str; 2]| text(WIDTH - 82.0, "end", first) + &text(WIDTH, "end", second);
    let bottom = TOP + ROW * rows.len() as f64;
    let mut svg = format!(
        r#"<svg role="img" viewBox="0 0 {WIDTH} {}"><g class="axis">"#,
        bottom + ROW
    );
    svg += &format!(r#"<g transform="translate(0 8)">{}</g>"#, figures(headings));
    for mark in axis.marks() {
        let x = axis.x(mark);
        svg += &format!(
            r#"<path d="M{x:.1} {TOP}V{bottom}"/><g transform="translate(0 {})">{}</g>"#,
            bottom + 10.0,
            text(x, "middle", &short(mark))
        );
    }
    svg += "</g>";
    for (index, series) in rows.iter().enumerate() {
        let (shapes, [first, second]) = draw(series);
        let y = TOP + ROW * (index as f64 + 0.5);
        let (class, label) = (series.preset().unwrap_or("other"), label(series));
        let cut: String = label.chars().take(LABEL_CHARACTERS).collect();
        svg += &format!(
            "<g class=\"row {class}\" transform=\"translate(0 {y})\"><title>{}</title>{}{shapes}{}</g>\n",
            escaped(&label),
            text(LEFT - 8.0, "end", &cut),
            figures([&first, &second]),
        );
    }
    svg + overlay + "</svg>"
}

fn label(series: &Series) -> String {
    let preset = series
        .preset()
        .map(|preset| format!(" ({preset})"))
        .unwrap_or_default();
    format!("{} + {}{preset}", series.strategy, series.hiding)
}

fn text(x: f64, anchor: &str, words: &str) -> String {
    format!(
        r#"<text x="{x:.1}" y="4" text-anchor="{anchor}">{}</text>"#,
        escaped(words)
    )
}

/// 1500000 as `1.5M`.
fn short(value: f64) -> String {
    let prefixes = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (size, prefix) = prefixes
        .into_iter()
        .find(|prefix| value >= prefix.0)
        .unwrap_or((1.0, ""));
    format!("{}{prefix}", (value / size * 100.0).round() / 100.0)
}
