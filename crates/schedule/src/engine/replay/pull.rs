//! Replay: a member that is behind asks the others for what one call needs, and they answer from
//! their logs. The messages travel in the whole group, whichever of its parts the call is in.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use verbcast_fabric::Frozen;

use super::call::{Attempt, Call};
use super::channel::Channel;
use super::log::{Data, ROOT, Stamp};
use super::part::boxes;
use super::refold::refold;
use super::{Job, call_name, differs};
use crate::engine::{Delivery, Engine, Error, GroupId, Inbox, Outgoing, Until};
use crate::plan::Rank;

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Want {
    /// From any member: only what the call was.
    Stamp,
    /// From any member: its result.
    Result,
    /// From every member: these bytes of its contribution.
    Bytes(Range<usize>),
    /// From every member: its box for this one.
    Box(Rank),
}

#[derive(Serialize, Deserialize)]
enum Says {
    Ask(Want),
    Has(Stamp),
    /// `died` if its process once had the entry, and its checkpoint did not.
    Lacks {
        died: bool,
    },
}

#[derive(Serialize, Deserialize)]
struct Letter {
    track: u64,
    index: u64,
    says: Says,
}

/// A question that waits for this member to reach the call.
pub(super) struct Question {
    from: Rank,
    track: u64,
    index: u64,
    want: Want,
}

/// The answers to one call so far.
#[derive(Default)]
pub(super) struct Pull {
    /// By rank in the channel, if all are asked.
    parts: Vec<Option<Frozen>>,
    /// How many have answered.
    answers: u32,
    /// A member whose entry died with an earlier process.
    died: Option<Rank>,
}

impl Want {
    fn is_from_all(&self) -> bool {
        matches!(self, Self::Bytes(_) | Self::Box(_))
    }

    fn pick<'a>(&self, sent: &'a [u8], result: &'a [u8]) -> &'a [u8] {
        let picked = match self {
            Self::Stamp => None,
            Self::Result => Some(result),
            Self::Bytes(range) => sent.get(range.clone()),
            Self::Box(rank) => boxes(sent).nth(rank.index()),
        };
        picked.unwrap_or_default()
    }
}

fn post(
    engine: &mut Engine,
    desk: GroupId,
    to: Rank,
    letter: &Letter,
    body: &[u8],
) -> Result<(), Error> {
    let header = postcard::to_vec(letter).expect("numbers serialise");
    let message = Outgoing::new(body).header(&header).until(Until::Free);
    engine.send(desk, Some(to), &message)?.into_iter().for_each(|ticket| engine.abandon(ticket));
    Ok(())
}

impl Channel {
    /// Asks for what the first call needs: of all others, or of the next one that may have it.
    pub(super) fn ask(
        &mut self,
        track: u64,
        engine: &mut Engine,
        desk: GroupId,
    ) -> Result<(), Error> {
        let Call { index, part, attempt, .. } = &mut self.calls[0];
        let want = part.want();
        if let Attempt::None = attempt {
            let parts = vec![None; if want.is_from_all() { self.seats.len() } else { 0 }];
            *attempt = Attempt::Replayed(Pull { parts, ..Pull::default() });
        }
        let others = (1..part.members).map(|step| (part.rank.0 + step) % part.members);
        let count = if want.is_from_all() { usize::MAX } else { 1 };
        let letter = Letter { track, index: *index, says: Says::Ask(want) };
        let mut asked = others.cycle().skip(self.source).take(count.min(self.seats.len() - 1));
        asked.try_for_each(|rank| post(engine, desk, self.seats[rank as usize], &letter, &[]))
    }

    /// Takes an answer about the first call. Returns whether another member has to be asked.
    fn hear(&mut self, letter: Letter, from: Rank, body: Frozen) -> Result<bool, Error> {
        let stray = || Error::protocol(from, "an answer fits no call that is being replayed");
        let sender = self.seats.iter().position(|&seat| seat == from).ok_or_else(stray)?;
        let call =
            self.calls.front_mut().filter(|it| it.index == letter.index).ok_or_else(stray)?;
        let Call { index, stamp, part, buffers: [input, output], sent, attempt, .. } = call;
        let Attempt::Replayed(pull) = attempt else { return Err(stray()) };
        let (want, name) = (part.want(), || call_name(letter.track, *index));
        pull.answers += 1;
        let is_last = pull.answers + 1 >= part.members;
        match letter.says {
            Says::Has(theirs) if theirs == *stamp => {}
            Says::Has(theirs) => return Err(differs(&name(), *stamp, Some(theirs))),
            Says::Ask(_) => return Err(stray()),
            Says::Lacks { died } => {
                pull.died = pull.died.or(died.then_some(from));
                if !(is_last || want.is_from_all()) {
                    self.source = (self.source + 1) % (self.seats.len() - 1);
                    return Ok(true);
                }
                let (name, me) = (name(), self.seats[part.rank.index()]);
                return Err(Error::Replay(match pull.died {
                    Some(rank) => format!(
                        "rank {me} needs {name}, {stamp}, whose data died with rank {rank} and are not \
                         in its checkpoint; start again with a checkpoint of one region for every rank"
                    ),
                    None => format!(
                        "rank {me} needs {name}, {stamp}, and the logs no longer reach back that \
                         far; resume from the latest checkpoint, make checkpoints more often, or \
                         raise VERBCAST_LOG_SIZE"
                    ),
                }));
            }
        }
        if !want.is_from_all() {
            *attempt = Attempt::Done(body.into());
            return Ok(false);
        }
        pull.parts[sender] = Some(body);
        if is_last {
            let own = if let Want::Box(_) = want { sent } else { part.given(input, output) };
            let parts = pull.parts.iter().map(|it| it.as_deref().unwrap_or(want.pick(own, &[])));
            let parts: Vec<_> = parts.collect();
            *attempt = Attempt::Done(Data::from(match want {
                Want::Bytes(range) if parts.iter().all(|it| it.len() == range.len()) => {
                    refold(part, &self.planner, &range, &parts)?
                }
                Want::Bytes(_) => return Err(stray()),
                _ => parts.concat(),
            }));
        }
        Ok(false)
    }
}

impl Job {
    /// Reads the letters that have come, and answers the questions that can be answered.
    pub(super) fn serve(&mut self, engine: &mut Engine, desk: GroupId) -> Result<(), Error> {
        while self.log.size() > 1
            && let Some(received) = engine.receive(Inbox::Group(desk), false)
        {
            let Delivery { sender: from, header, payload, .. } = received.map_err(|it| it.error)?;
            let malformed = || Error::protocol(from, "a message of a replay is malformed");
            self.moved = true;
            match postcard::from_bytes(&header).map_err(|_| malformed())? {
                Letter { track, index, says: Says::Ask(want) } => {
                    self.questions.push(Question { from, track, index, want })
                }
                letter @ Letter { track, .. } => {
                    let channel = self.channels.get_mut(&track).ok_or_else(malformed)?;
                    if channel.hear(letter, from, payload.unwrap_or_default())? {
                        channel.ask(track, engine, desk)?;
                    }
                }
            }
        }
        for question in std::mem::take(&mut self.questions) {
            let Question { from, track, index, .. } = question;
            match self.answer(&question) {
                Some((says, body)) => {
                    post(engine, desk, from, &Letter { track, index, says }, body)?
                }
                None => self.questions.push(question),
            }
        }
        Ok(())
    }

    fn answer(&self, question: &Question) -> Option<(Says, &[u8])> {
        let Question { track, index, ref want, .. } = *question;
        let Some((track, channel)) = self.log.tracks.get(&track).zip(self.channels.get(&track))
        else {
            return Some((Says::Lacks { died: false }, &[]));
        };
        if let Some(entry) = track.find(index) {
            return Some((Says::Has(entry.stamp), want.pick(&entry.sent, &entry.result)));
        } else if index < track.done || !want.is_from_all() {
            return Some((Says::Lacks { died: index < channel.resumed_from }, &[]));
        }
        let call = channel.calls.get(usize::try_from(index - track.done).ok()?)?;
        Some((Says::Has(call.stamp), want.pick(&call.sent, &[])))
    }

    /// The group that carries the letters, once all members are in it.
    pub(super) fn desk(&self) -> Option<GroupId> {
        self.channels.get(&ROOT)?.open_group()
    }
}
