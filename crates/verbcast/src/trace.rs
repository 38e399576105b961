//! The spans of operations. While nobody subscribes, one costs a relaxed load and a branch.

use tracing::level_filters::{LevelFilter, STATIC_MAX_LEVEL};
use tracing::{Level, Span};
use verbcast_schedule::engine::{Collective, Delivery, Operands, Ticket};

use crate::{Departed, Error, Group, GroupName, Handle, Outgoing, Rank};

const GROUP: &str = "verbcast::group";
const OPERATION: &str = "verbcast::operation";

/// Whether a subscriber may want single operations.
#[inline(always)]
pub(crate) fn is_on() -> bool {
    Level::TRACE <= STATIC_MAX_LEVEL && Level::TRACE <= LevelFilter::current()
}

/// An operation that the engine has queued.
pub(crate) struct Started {
    pub(crate) ticket: Ticket,
    pub(crate) span: Option<Box<Span>>,
}

impl From<Ticket> for Started {
    #[inline(always)]
    fn from(ticket: Ticket) -> Self {
        Self { ticket, span: None }
    }
}

macro_rules! span {
    ($target:expr, $level:ident, $what:literal, $name:expr, $($fields:tt)*) => {
        begun(tracing::span!(
            target: $target,
            Level::$level,
            $what,
            group = $name.id,
            generation = $name.generation.0,
            $($fields)*
        ))
    };
}

fn begun(span: Span) -> Span {
    if !span.is_disabled() {
        tracing::trace!(target: OPERATION, parent: &span, "started");
    }
    span
}

/// Logs how the operation of `span` has ended.
pub(crate) fn ended(span: &Span, error: Option<&Error>) {
    match error {
        _ if span.is_disabled() => {}
        None => tracing::trace!(target: OPERATION, parent: span, "done"),
        Some(error) => tracing::debug!(target: OPERATION, parent: span, %error, "failed"),
    }
}

pub(crate) fn join(name: GroupName, members: usize) -> Span {
    span!(GROUP, INFO, "join", name, members)
}

pub(crate) fn recovery(old: &Group) -> Span {
    span!(GROUP, INFO, "recovery", old.name, rank = old.rank.0)
}

pub(crate) fn recovered(group: &Group, departed: &[Departed], resumed: usize) {
    tracing::info!(
        target: GROUP,
        group = group.name.id,
        generation = group.name.generation.0,
        rank = group.rank.0,
        departed = ?Vec::from_iter(departed.iter().map(|it| it.rank.0)),
        resumed,
        "recovered"
    );
}

#[inline(always)]
pub(crate) fn received(delivery: &Delivery) {
    if is_on() {
        log_received(delivery.name, delivery.sender, delivery.id, delivery.len);
    }
}

#[cold]
#[inline(never)]
fn log_received(name: GroupName, sender: Rank, number: u64, bytes: u64) {
    let (group, generation, sender) = (name.id, name.generation.0, sender.0);
    tracing::trace!(target: OPERATION, group, generation, sender, number, bytes, "received");
}

impl Group {
    #[cold]
    #[inline(never)]
    pub(crate) fn start_traced(
        &self,
        collective: Collective,
        operands: Operands<'_>,
        spins: bool,
    ) -> Result<Option<Started>, Box<Error>> {
        let (Collective { kind, len: bytes, root, .. }, rank) = (collective, self.rank.0);
        let span =
            span!(OPERATION, TRACE, "collective", self.name, rank, ?kind, bytes, root = root.0);
        match self.start_untraced(&collective, operands, spins) {
            Ok(Some(started)) => Ok(Some(Started { span: Some(Box::new(span)), ..started })),
            over => {
                ended(&span, over.as_ref().err().map(|error| &**error));
                over
            }
        }
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn send_traced(&self, to: Option<Rank>, message: Outgoing<'_>) -> Handle<()> {
        let (rank, bytes) = (self.rank.0, message.bytes().len());
        let span = span!(OPERATION, TRACE, "send", self.name, rank, to = to.map(|it| it.0), bytes);
        self.send_untraced(to, message).within(span)
    }
}
