//! Rank 0's part.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;
use std::{mem, thread};

use anyhow::{Result, anyhow};
use verbcast::{Buffer, Outgoing, SMALL_BYTES};

use super::Args;
use super::board::Board;
use super::line::Line;
use super::protocol::{CHUNK_BYTES, Opening, Order, Set, WINDOW_BYTES, write_part};
use super::source::{Source, look_at};
use crate::units::{counted, size_text, time_text};

/// A number of files, and their bytes.
#[derive(Clone, Copy, Default)]
struct Amount(u64, u64);

impl Amount {
    fn of(files: impl Iterator<Item = (usize, u64)>) -> Self {
        files.fold(Self::default(), |sum, (_, len)| Self(sum.0 + 1, sum.1 + len))
    }

    fn text(self) -> String {
        format!("{} ({})", counted(self.0, "file"), size_text(self.1 as usize))
    }
}

pub fn run(args: &Args, line: Arc<Line>) -> Result<()> {
    let (start, board) = (Instant::now(), Arc::new(Board::new(&line.members)));
    let listener = thread::spawn({
        let (line, board) = (line.clone(), board.clone());
        move || {
            line.listen(|event| {
                // Ctrl-C may have ended the others too, which is no news.
                line.pulse.signal().inspect(|_| board.progress.end());
                board.hear(event)
            })
        }
    });
    let stream = Stream::new(line.clone(), board.clone());
    let (sources, opening) =
        (args.sources.clone(), Opening { job: fastrand::u64(..), to: args.place(0) });
    let outcome = line.pulse.watch(args.disk_timeout, move || send(&sources, &opening, stream));
    board.progress.end();

    let (writers, failed) = board.tally();
    if let Ok([sent, skipped]) = outcome {
        // Whether anybody reads this has no bearing on the exit status.
        _ = writeln!(
            io::stdout(),
            "copied {} to {} in {}; skipped {}",
            sent.text(),
            counted(writers as u64, if args.members.is_some() { "folder" } else { "host" }),
            time_text(start.elapsed().as_secs_f64()),
            skipped.text(),
        );
    }
    let verdict = match outcome {
        Ok(_) if failed.is_empty() => Ok(()),
        Ok(_) => Err(anyhow!("the copy failed on {}; the others have it all", failed.join(", "))),
        Err(error) => Err(error),
    };
    // A small message needs no relay, so a member may leave as soon as it has read this one.
    let why = verdict.as_ref().err().map_or(String::new(), |error| format!("{error:#}"));
    let why = &why.as_bytes()[..why.len().min(SMALL_BYTES)];
    if line.send(Outgoing::new(why).header(&postcard::to_vec(&Order::Verdict)?)).is_ok() {
        _ = listener.join();
    }
    line.leave();
    verdict
}

/// Returns what was sent, and what was skipped.
fn send(paths: &[PathBuf], opening: &Opening, mut stream: Stream) -> Result<[Amount; 2]> {
    let (line, board) = (stream.line.clone(), stream.board.clone());
    paths.iter().try_for_each(|path| look_at(path).map(drop))?;
    write_part(&mut stream, &postcard::to_vec(opening)?)?;
    stream.ask()?;

    let source = Source::walk(paths, opening.job, &line.pulse)?;
    let files = |set| source.list.files().filter(move |&(index, _)| Set::contains(set, index));
    write_part(&mut stream, &source.list.encode()?)?;
    let alike = stream.ask()?;

    write_part(&mut stream, &alike.0)?;
    board.progress.begin("comparing", Amount::of(files(&alike)).1);
    let mut room = vec![0; CHUNK_BYTES];
    for (index, len) in files(&alike) {
        let mut reading = source.open(index)?;
        for at in (0..len).step_by(CHUNK_BYTES) {
            let piece = &mut room[..(len - at).min(CHUNK_BYTES as u64) as usize];
            reading.read(piece)?;
            board.progress.advance(piece.len());
            line.pulse.beat()?;
        }
        stream.write_all(reading.finish()?.as_bytes())?;
    }
    let lacking = stream.ask()?;

    write_part(&mut stream, &lacking.0)?;
    let (all, sent) = (Amount::of(source.list.files()), Amount::of(files(&lacking)));
    board.progress.begin("copying", sent.1 + sent.0 * blake3::OUT_LEN as u64);
    board.progress.follow(stream.offset + stream.used as u64);
    for (index, mut left) in files(&lacking) {
        let mut reading = source.open(index)?;
        while left > 0 {
            let piece = stream.next(left)?;
            left -= piece.len() as u64;
            reading.read(piece)?;
        }
        stream.write_all(reading.finish()?.as_bytes())?;
    }
    stream.ask()?;
    Ok([sent, Amount(all.0 - sent.0, all.1 - sent.1)])
}

/// Gathers bytes into chunks, and multicasts them.
struct Stream {
    line: Arc<Line>,
    board: Arc<Board>,
    chunk: Buffer,
    used: usize,
    /// Of the chunk.
    offset: u64,
    questions: usize,
}

impl Stream {
    fn new(line: Arc<Line>, board: Arc<Board>) -> Self {
        Self { line, board, chunk: Buffer::default(), used: 0, offset: 0, questions: 0 }
    }

    /// The stream's next bytes, up to `most`, for the caller to fill.
    fn next(&mut self, most: u64) -> Result<&mut [u8]> {
        self.line.pulse.beat()?;
        if self.used == self.chunk.len() {
            self.send()?;
            let needed = (self.offset + CHUNK_BYTES as u64).saturating_sub(WINDOW_BYTES);
            self.board.await_taken(needed, &self.line.pulse)?;
            self.chunk = self.line.pool.recycled(CHUNK_BYTES)?;
        }
        let start = self.used;
        self.used += most.min((CHUNK_BYTES - start) as u64) as usize;
        Ok(&mut self.chunk[start..self.used])
    }

    fn send(&mut self) -> Result<()> {
        let mut chunk = mem::take(&mut self.chunk).freeze();
        chunk.truncate(mem::take(&mut self.used));
        let header = postcard::to_vec(&Order::Chunk(self.offset))?;
        self.offset += chunk.len() as u64;
        if chunk.is_empty() {
            Ok(())
        } else {
            self.line.send(Outgoing::new(&chunk).header(&header))
        }
    }

    /// Ends a part, and returns the union of the answers.
    fn ask(&mut self) -> Result<Set> {
        self.send()?;
        self.questions += 1;
        self.board.await_answers(self.questions, &self.line.pulse)
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = self.next(bytes.len() as u64).map_err(io::Error::other)?;
        piece.copy_from_slice(&bytes[..piece.len()]);
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.send().map_err(io::Error::other)
    }
}
