//! What a receiver gets: messages, offers of them, and receipts to acknowledge them with.

use std::sync::{Arc, Weak};
use std::{fmt, mem};

use verbcast_schedule::engine::{Delivery, Ended, GroupId, Inbox, Listener};

use crate::handle::look_for_delivery;
use crate::node::Scope;
use crate::progress::Progress;
use crate::{Buffer, Error, Frozen, GroupName, Handle, Rank, trace};

/// A whole message.
#[derive(Debug)]
#[non_exhaustive]
pub struct Message {
    /// The group that it came in.
    pub group: GroupName,
    /// Who sent it.
    pub sender: Rank,
    /// Counts that sender's messages, to anyone and through all generations, from 1.
    pub number: u64,
    /// Its header, which may be empty.
    pub header: Frozen,
    /// Its payload. It is frozen because it may still be on its way to other members from here.
    pub payload: Frozen,
    /// For acknowledging it.
    pub receipt: Receipt,
}

/// The means to acknowledge one message, say once it is on disk.
///
/// Dropping it unused tells a sender who waits for acknowledgements that this one will not come.
/// It does not keep the member in its group: after leaving, acknowledging does nothing.
pub struct Receipt(Option<Box<Owed>>);

struct Owed {
    progress: Weak<Progress>,
    group: GroupId,
    sender: Rank,
    id: u64,
}

/// The header and exact length of a message whose payload has yet to be taken.
///
/// Dropping it skips the message, which is still relayed to the other members.
pub struct Offer {
    scope: Arc<Scope>,
    delivery: Delivery,
    /// `None` once accepted.
    receipt: Option<Receipt>,
}

impl Message {
    #[inline]
    pub(crate) fn new(delivery: Delivery, scope: &Arc<Scope>) -> Self {
        trace::received(&delivery);
        let receipt = Receipt::new(&delivery, scope);
        let Delivery { name, sender, id: number, header, payload, .. } = delivery;
        Self { group: name, sender, number, header, payload: payload.unwrap_or_default(), receipt }
    }

    /// A blocking receive, which needs no handle.
    #[inline]
    pub(crate) fn wait_for(scope: &Arc<Scope>, inbox: Inbox) -> Result<Self, Ended> {
        let (mut listener, mut received) = (Listener::default(), None);
        scope.progress.block_on(None, |engine, waker| {
            received = look_for_delivery(engine, inbox, false, &mut listener, waker);
            received.is_some()
        });
        received
            .expect("a wait without a deadline ends with a result")
            .map(|delivery| Self::new(delivery, scope))
    }
}

impl Receipt {
    #[inline]
    fn new(&Delivery { group, sender, id, wants_answer, .. }: &Delivery, scope: &Scope) -> Self {
        Self(wants_answer.then(|| {
            Box::new(Owed { progress: Arc::downgrade(&scope.progress), group, sender, id })
        }))
    }

    /// Tells the sender, if it [waits](crate::Until::Acknowledged) for that. Messages may be
    /// acknowledged in any order.
    pub fn acknowledge(mut self) {
        self.answer(true);
    }

    #[inline]
    fn answer(&mut self, acknowledged: bool) {
        if let Some(owed) = self.0.take()
            && let Some(progress) = owed.progress.upgrade()
        {
            progress.with(|engine| engine.answer(owed.group, owed.sender, owed.id, acknowledged));
        }
    }
}

impl Drop for Receipt {
    #[inline]
    fn drop(&mut self) {
        self.answer(false);
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt").field("awaited", &self.0.is_some()).finish()
    }
}

impl Offer {
    pub(crate) fn new(delivery: Delivery, scope: &Arc<Scope>) -> Self {
        trace::received(&delivery);
        Self { scope: scope.clone(), receipt: Some(Receipt::new(&delivery, scope)), delivery }
    }

    /// The group that it came in.
    pub fn group(&self) -> GroupName {
        self.delivery.name
    }

    /// Who sent it.
    pub fn sender(&self) -> Rank {
        self.delivery.sender
    }

    /// The message's header.
    pub fn header(&self) -> &[u8] {
        &self.delivery.header
    }

    /// The exact length of the payload.
    pub fn payload_len(&self) -> usize {
        self.delivery.len as usize
    }

    /// Receives the payload into the start of `buffer`. The handle gives the buffer back, with
    /// the message's receipt. A buffer that is too short is refused, and the offer stands.
    pub fn accept(&mut self, mut buffer: Buffer) -> Handle<(Buffer, Receipt)> {
        let (len, room, group) = (self.payload_len(), buffer.len(), self.group());
        let Some(receipt) = self.receipt.take_if(|_| room >= len) else {
            let reason = match self.receipt {
                Some(_) => format!("the buffer has {room} bytes, and the payload {len}"),
                None => "the offer has been accepted already".into(),
            };
            return Handle::refused(Error::Invalid(reason), group, Some((buffer, Receipt(None))));
        };
        if let Some(payload) = self.delivery.payload.take() {
            buffer[..len].copy_from_slice(&payload);
            return Handle::ready((buffer, receipt));
        }
        let ticket = self.scope.progress.with(|engine| engine.accept(&self.delivery, Some(buffer)));
        Handle::running(
            &self.scope,
            group,
            ticket.expect("a buffer gets a ticket"),
            move |mut outcome| {
                let mut buffer = mem::take(&mut outcome.buffers.as_mut()?[1]);
                outcome
                    .payload
                    .into_iter()
                    .for_each(|payload| buffer[..len].copy_from_slice(&payload));
                Some((buffer, if outcome.error.is_none() { receipt } else { Receipt(None) }))
            },
        )
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        if self.receipt.is_some() && self.delivery.payload.is_none() {
            _ = self.scope.progress.with(|engine| engine.accept(&self.delivery, None));
        }
    }
}

impl fmt::Debug for Offer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Offer")
            .field("sender", &self.sender())
            .field("len", &self.payload_len())
            .finish_non_exhaustive()
    }
}
