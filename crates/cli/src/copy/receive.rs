//! The part of every member but rank 0.

use std::io::{self, BufRead, Read};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;

use anyhow::{Context, Result, anyhow, bail, ensure};
use parking_lot::Mutex;
use verbcast::{Frozen, Message, Outgoing};

use super::Args;
use super::claim::Claim;
use super::line::{Event, Line};
use super::list::List;
use super::protocol::{Opening, Order, Report, Set, read_part};
use super::pulse::{Interrupted, TICK};
use super::show::printable;
use super::survey::Survey;
use super::target::Target;
use super::write::write_all;

pub fn run(args: &Args, line: Arc<Line>) -> Result<()> {
    let (chunks, arrived) = mpsc::channel();
    let listener = thread::spawn({
        let line = line.clone();
        move || listen(&line, &chunks)
    });
    let arrived = Arc::new(Mutex::new(arrived));
    let stream = || Stream { line: line.clone(), arrived: arrived.clone(), chunk: None };
    let (to, place, theirs) = (args.folder(line.rank), args.place(line.rank), stream());
    let outcome = line.pulse.watch(args.disk_timeout, move || receive(&to, &place, theirs));
    match outcome {
        Err(error) if error.is::<Interrupted>() => return Err(error),
        // If this fails, the listener has too, and says why.
        Err(error) => _ = report(&line, &Report::Failed(format!("{error:#}"))),
        Ok(()) => {}
    }
    // A stalled thread may hold a chunk, but the offsets of the later ones cover it.
    while let Ok((offset, chunk)) = { arrived.lock().recv() } {
        _ = report(&line, &Report::Taken(offset + chunk.len() as u64));
    }
    let verdict = listener.join().map_err(|_| anyhow!("a thread panicked"))?;
    line.leave();
    verdict
}

/// Passes on each chunk with its offset, and returns the verdict.
fn listen(line: &Line, chunks: &mpsc::Sender<(u64, Frozen)>) -> Result<()> {
    let (mut expected, mut why) = (0, String::new());
    let mut hear = |message: Message| -> Result<_> {
        match postcard::from_bytes(&message.header)? {
            Order::Chunk(offset) => {
                ensure!(offset == expected, "a part of the stream is missing");
                expected += message.payload.len() as u64;
                _ = chunks.send((offset, message.payload));
                Ok(ControlFlow::Continue(()))
            }
            Order::Verdict => {
                why = printable(&String::from_utf8_lossy(&message.payload));
                Ok(ControlFlow::Break(()))
            }
        }
    };
    line.listen(|event| match event {
        Event::Lost(0, why) => bail!("rank 0 failed: {}", printable(&why)),
        // This member leaves next, which would not tell rank 0 to stop waiting for it.
        Event::Message(0, message) => hear(message).inspect_err(|error| {
            line.end_generations();
            _ = report(line, &Report::Failed(format!("{error:#}")));
        }),
        _ => Ok(ControlFlow::Continue(())),
    })?;
    line.pulse.stop("rank 0 has ended the copy");
    ensure!(why.is_empty(), "rank 0 says: {why}");
    Ok(())
}

fn report(line: &Line, report: &Report) -> Result<()> {
    line.send(Outgoing::new(&postcard::to_vec(report)?))
}

/// `place` is `to` as rank 0 would put it.
fn receive(to: &Path, place: &[u8], mut stream: Stream) -> Result<()> {
    let line = stream.line.clone();
    let host_name = rustix::system::uname().nodename().to_string_lossy().into();
    report(&line, &Report::HostName(host_name))?;
    let opening: Opening = postcard::from_bytes(&read_part(&mut stream)?)?;
    let is_at_source =
        line.members[line.rank].host() == line.members[0].host() && place == opening.to;
    let claim = if is_at_source { None } else { Claim::stake(to, opening.job)? };
    let Some(claim) = claim else { return report(&line, &Report::Idle) };
    report(&line, &Report::Answer(Set::default()))?;

    let list = List::decode(&read_part(&mut stream)?).context("rank 0 sent a bad list")?;
    let target = Target { claim: &claim, list: &list, pulse: &line.pulse };
    let survey = Survey::prepare(target)?;
    report(&line, &Report::Answer(survey.alike()))?;
    let lacking = survey.compare(&mut stream)?;
    report(&line, &Report::Answer(lacking.files.clone()))?;
    write_all(target, &lacking, &mut stream)?;
    claim.release()?;
    report(&line, &Report::Answer(Set::default()))
}

/// Rank 0's stream. It is told of each chunk that has been read.
struct Stream {
    line: Arc<Line>,
    arrived: Arc<Mutex<Receiver<(u64, Frozen)>>>,
    /// What is left of the chunk, and the offset of its end.
    chunk: Option<(Frozen, u64)>,
}

impl Stream {
    fn finish_chunk(&mut self) {
        if let Some((_, end)) = self.chunk.take() {
            // If this fails, the listener stops the pulse.
            _ = report(&self.line, &Report::Taken(end));
        }
    }
}

impl BufRead for Stream {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        loop {
            self.line.pulse.beat()?;
            if self.chunk.is_some() {
                return Ok(self.chunk.as_ref().map_or(&[], |(bytes, _)| bytes));
            }
            self.chunk = match self.arrived.lock().recv_timeout(TICK) {
                Ok((offset, bytes)) => Some((bytes.clone(), offset + bytes.len() as u64)),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return Ok(&[]),
            };
        }
    }

    fn consume(&mut self, count: usize) {
        match &mut self.chunk {
            Some((bytes, _)) if count < bytes.len() => *bytes = bytes.slice(count..bytes.len()),
            _ => self.finish_chunk(),
        }
    }
}

impl Read for Stream {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(bytes)?;
        self.consume(count);
        Ok(count)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.finish_chunk();
    }
}
