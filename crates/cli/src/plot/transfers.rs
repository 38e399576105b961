//! Who sends what when: members down, steps across, and a box where a block arrives.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;
use verbcast::Rank;

use super::{Canvas, FAINT, INK, MARGIN, MUTED, colour, font, save, text_width, write};
use crate::plan::{Broadcast, Transfer};

const MAX_MEMBERS: u32 = 128;
const MAX_STEPS: u64 = 512;

const TOP: i32 = 92;
const ROW: i32 = 28;
const NOTE: &str = "A box is a block that arrives: its number, then \u{2190} its sender.";

pub fn check_transfers(broadcast: &Broadcast) -> Result<(), String> {
    let (members, steps) = (broadcast.members, broadcast.outer_steps());
    if members <= MAX_MEMBERS && steps <= MAX_STEPS {
        return Ok(());
    }
    Err(format!(
        "a picture holds at most {MAX_MEMBERS} members and {MAX_STEPS} steps, and this plan has \
         {members} and {steps}; give fewer --members or --blocks, or drop --plot"
    ))
}

/// Draws a broadcast that has passed [`check_transfers`].
pub fn transfers(path: &Path, broadcast: &Broadcast) -> Result<()> {
    let transfers: Vec<_> = broadcast.transfers().collect();
    let steps = transfers.last().map_or(0, |last| last.step + 1);
    let grid = Grid::new(broadcast);
    let right = grid.x(steps);
    let width = (right + MARGIN).max(2 * MARGIN + text_width(NOTE, 12));
    save(path, &broadcast.to_string(), (width, grid.y(broadcast.members) + MARGIN / 2), |canvas| {
        write(canvas, NOTE, (MARGIN, 50), font(12, &MUTED), HPos::Left)?;
        grid.draw_rows(canvas, broadcast, right)?;
        for step in 0..steps {
            let at = (grid.x(step) + grid.arrows_width + grid.box_width / 2, TOP - 12);
            write(canvas, &format!("step {step}"), at, font(12, &INK), HPos::Center)?;
        }
        transfers.iter().try_for_each(|transfer| grid.draw_transfer(canvas, transfer))
    })
}

/// A step's column has its arrows on the left, and its boxes on the right.
struct Grid {
    left: i32,
    arrows_width: i32,
    box_width: i32,
}

impl Grid {
    fn new(broadcast: &Broadcast) -> Self {
        let longest = format!("{} \u{2190}{}", broadcast.blocks, broadcast.members - 1);
        let hosts = if broadcast.hosts.is_some() { 60 } else { 0 };
        let arrows_width = 32 + 3 * broadcast.members.min(48) as i32 / 2;
        Self { left: MARGIN + hosts + 92, arrows_width, box_width: text_width(&longest, 13) + 14 }
    }

    /// Where a step's column starts.
    fn x(&self, step: u64) -> i32 {
        self.left + step as i32 * (self.arrows_width + self.box_width + 6)
    }

    /// The middle of a member's row.
    fn y(&self, rank: u32) -> i32 {
        TOP + ROW / 2 + rank as i32 * ROW
    }

    /// Labels the members, and shades every other host.
    fn draw_rows(&self, canvas: &Canvas, broadcast: &Broadcast, right: i32) -> Result<()> {
        let host = |rank| broadcast.hosts.as_ref().map(|hosts| hosts.of(Rank(rank)));
        for rank in 0..broadcast.members {
            let y = self.y(rank);
            if host(rank).unwrap_or(rank) % 2 == 0 {
                let band = [(MARGIN - 6, y - ROW / 2), (right + 2, y + ROW / 2)];
                canvas.draw(&Rectangle::new(band, FAINT.mix(0.6).filled()))?;
            }
            if let Some(number) = host(rank).filter(|_| rank == 0 || host(rank - 1) != host(rank)) {
                write(
                    canvas,
                    &format!("host {number}"),
                    (MARGIN, y),
                    font(12, &MUTED),
                    HPos::Left,
                )?;
            }
            let role = if Rank(rank) == broadcast.root { "root" } else { "member" };
            let at = (self.left - 12, y);
            write(canvas, &format!("{role} {rank}"), at, font(12, &INK), HPos::Right)?;
        }
        Ok(())
    }

    fn draw_transfer(&self, canvas: &Canvas, transfer: &Transfer) -> Result<()> {
        let &Transfer { step, from, to, block } = transfer;
        let (start, y) = ((self.x(step), self.y(from.0)), self.y(to.0));
        let (left, line) = (start.0 + self.arrows_width, colour(block, 0.38));
        let right = left + self.box_width;
        canvas.draw(&Circle::new(start, 2, line.filled()))?;
        canvas.draw(&PathElement::new([start, (left - 10, y), (left - 5, y)], line))?;
        let head = [(left, y), (left - 6, y - 3), (left - 6, y + 3)];
        canvas.draw(&Polygon::new(head, line.filled()))?;
        for style in [colour(block, 0.82).filled(), line.into()] {
            canvas.draw(&Rectangle::new([(left, y - 10), (right, y + 10)], style))?;
        }
        let bold = font(13, &INK).font.style(FontStyle::Bold).color(&INK);
        write(canvas, &block.to_string(), (left + 6, y), bold, HPos::Left)?;
        write(canvas, &format!("\u{2190}{from}"), (right - 5, y), font(11, &INK), HPos::Right)
    }
}
