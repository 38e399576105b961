//! Bandwidth against size.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::{FAINT, INK, MARGIN, MUTED, colour, font, save, text_width, write};
use crate::units::size_text;

const CHART_WIDTH: i32 = 760;
/// Positions on the size axis, for each doubling.
const SCALE: i32 = 100;

/// Draws one line for each named series of (bytes, Gbit/s).
pub fn bandwidth(path: &Path, title: &str, series: &[(String, Vec<(usize, f64)>)]) -> Result<()> {
    let points = || series.iter().flat_map(|(_, points)| points).filter(|it| it.1.is_finite());
    let axis = SizeAxis::new(points().map(|point| point.0));
    let top = points().map(|point| point.1 * 1.08).filter(|&it| it > 0.0).reduce(f64::max);
    let legend = series.iter().map(|(name, _)| text_width(name, 13)).max().unwrap_or(0);
    let size = (CHART_WIDTH + 40 + legend + MARGIN, 460.max(80 + 20 * series.len() as i32));
    save(path, title, size, |canvas| {
        let mut chart = ChartBuilder::on(&canvas.clone().shrink((0, 52), (CHART_WIDTH, 400)))
            .margin_left(MARGIN / 2)
            .margin_right(MARGIN)
            .x_label_area_size(50)
            .y_label_area_size(74)
            .build_cartesian_2d(
                axis.range().with_key_points(axis.ticks()),
                0.0..top.unwrap_or(1.0),
            )?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(FAINT)
            .axis_style(MUTED)
            .label_style(font(12, &INK))
            .axis_desc_style(font(13, &INK))
            .x_desc("size")
            .y_desc("Gbit/s")
            .x_label_formatter(&|&tick| axis.label(tick))
            .y_label_formatter(&|&gbit_s| ((gbit_s * 1e9).round() / 1e9).to_string())
            .draw()?;
        for (number, (name, points)) in (0..).zip(series) {
            let colour = colour(number as u64, 0.42);
            let points = points.iter().filter(|point| point.1.is_finite());
            let mut line: Vec<_> = points.map(|&(bytes, it)| (axis.position(bytes), it)).collect();
            line.sort_by_key(|point| point.0);
            chart.draw_series(line.iter().map(|&at| Circle::new(at, 4, colour.filled())))?;
            chart.draw_series([PathElement::new(line, colour.stroke_width(2))])?;

            let (x, y) = (CHART_WIDTH, 62 + 20 * number);
            canvas.draw(&PathElement::new([(x, y), (x + 24, y)], colour.stroke_width(3)))?;
            write(canvas, name, (x + 32, y), font(13, &INK), HPos::Left)?;
        }
        Ok(())
    })
}

/// A logarithmic axis, counted in doublings. A size of 0 has a tick of its own before the first.
struct SizeAxis {
    first: i32,
    last: i32,
    stride: i32,
    has_zero: bool,
}

impl SizeAxis {
    fn new(sizes: impl Iterator<Item = usize> + Clone) -> Self {
        let positive = sizes.clone().filter(|&bytes| bytes > 0);
        let low = positive.clone().min().map_or(0, usize::ilog2) as i32;
        let last = positive.max().map_or(0.0, |bytes| (bytes as f64).log2().ceil()) as i32;
        // Each stride divides 10, so that 1 KiB, 1 MiB and 1 GiB get ticks.
        let stride = [1, 2, 5].into_iter().find(|it| last - low <= 11 * it).unwrap_or(10);
        Self { first: low / stride * stride, last, stride, has_zero: sizes.min() == Some(0) }
    }

    fn position(&self, bytes: usize) -> i32 {
        match bytes {
            0 => (self.first - self.stride) * SCALE,
            _ => ((bytes as f64).log2() * f64::from(SCALE)).round() as i32,
        }
    }

    fn ticks(&self) -> Vec<i32> {
        let ticks = (self.first..=self.last.min(62)).step_by(self.stride as usize);
        self.has_zero
            .then(|| self.position(0))
            .into_iter()
            .chain(ticks.map(|it| it * SCALE))
            .collect()
    }

    fn range(&self) -> std::ops::Range<i32> {
        let start = if self.has_zero { self.position(0) } else { self.first * SCALE };
        start - self.stride * SCALE / 4..self.last * SCALE + self.stride * SCALE / 4
    }

    fn label(&self, tick: i32) -> String {
        size_text(if tick < self.first * SCALE { 0 } else { 1 << (tick / SCALE) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The picture's texts, and how many points it marks.
    fn drawn(title: &str, series: &[(String, Vec<(usize, f64)>)]) -> (Vec<String>, usize) {
        let file = tempfile::NamedTempFile::new().unwrap();
        bandwidth(file.path(), title, series).unwrap();
        let svg = std::fs::read_to_string(file.path()).unwrap();
        let svg = roxmltree::Document::parse(&svg).unwrap();
        let named = |name| svg.descendants().filter(move |node| node.has_tag_name(name));
        let texts = named("text").map(|node| node.text().unwrap().trim().to_owned());
        (texts.collect(), named("circle").count())
    }

    #[test]
    fn sizes_are_labelled_and_text_stays_text() {
        let (title, name) = ("</text><script>&amp;", "a<b> \"c\"");
        let points = vec![(1 << 24, 90.0), (0, 0.0), (8, 0.1), (1 << 16, 40.0)];
        let (texts, marks) = drawn(&format!("{title}\0"), &[(name.into(), points)]);
        for text in [title, name, "0 B", "1 KiB", "1 MiB", "Gbit/s"] {
            assert!(texts.iter().any(|it| it == text), "{text} is not among {texts:?}");
        }
        assert_eq!(marks, 4);
    }

    #[test]
    fn any_few_points_can_be_drawn() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let points: Vec<_> = (0..random.usize(..4))
                .map(|_| {
                    let bytes = random.choice([0, 1, 3, 4096, 5000, 1 << 33, usize::MAX]);
                    let gbit_s = random.choice([0.0, 1e-7, 0.2, 400.0, f64::NAN, f64::INFINITY]);
                    (bytes.unwrap(), gbit_s.unwrap())
                })
                .collect();
            let finite = points.iter().filter(|point| point.1.is_finite()).count();
            assert_eq!(drawn("title", &[("name".into(), points)]).1, finite);
        }
    }
}
