//! Pictures, as SVG. The viewer supplies the font.

mod bandwidth;
mod transfers;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

pub use bandwidth::bandwidth;
pub use transfers::{check_transfers, transfers};

type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const INK: RGBColor = RGBColor(33, 37, 41);
const MUTED: RGBColor = RGBColor(108, 117, 125);
const FAINT: RGBColor = RGBColor(233, 236, 239);
const MARGIN: i32 = 20;
const TITLE_PX: i32 = 17;

/// A path for `--plot`.
pub fn parse_path(text: &str) -> Result<PathBuf> {
    let path = Path::new(text);
    ensure!(
        path.extension().is_none_or(|it| it.eq_ignore_ascii_case("svg")) && !path.is_dir(),
        "the picture is SVG, so name a file such as plot.svg"
    );
    Ok(path.into())
}

/// Writes a picture of at least `size` pixels, with `title` in its top 44.
fn save(
    path: &Path,
    title: &str,
    (width, height): (i32, i32),
    draw: impl FnOnce(&Canvas) -> Result<()>,
) -> Result<()> {
    let width = width.max(2 * MARGIN + text_width(title, TITLE_PX));
    let mut svg = String::new();
    {
        let size = (width.try_into()?, height.try_into()?);
        let canvas = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        canvas.fill(&WHITE)?;
        write(&canvas, title, (MARGIN, 26), font(TITLE_PX, &INK), HPos::Left)?;
        draw(&canvas)?;
        canvas.present()?;
    }
    fs::write(path, svg).with_context(|| format!("cannot write {}", path.display()))
}

fn font(px: i32, colour: &RGBColor) -> TextStyle<'static> {
    // The backend divides a size by 1.24.
    ("sans-serif", f64::from(px) * 1.24).into_font().color(colour)
}

/// Enough room for a text in any common sans-serif font.
fn text_width(text: &str, px: i32) -> i32 {
    text.chars().count() as i32 * px * 3 / 5
}

/// The backend escapes markup, but not the characters that XML forbids.
fn write(canvas: &Canvas, text: &str, at: (i32, i32), font: TextStyle, side: HPos) -> Result<()> {
    let text = text.replace(|it: char| it.is_control() || "\u{fffe}\u{ffff}".contains(it), " ");
    Ok(canvas.draw_text(&text, &font.pos(Pos::new(side, VPos::Center)), at)?)
}

/// The colour of a series or block. Those of nearby numbers are far apart.
fn colour(number: u64, lightness: f64) -> HSLColor {
    HSLColor((0.58 + number as f64 * 0.382).fract(), 0.7, lightness)
}
