//! A message as the application hands it over.

use verbcast_fabric::Frozen;

/// When a send is complete. Counts are of receivers; the sender is not one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Until {
    /// Its payload is free again: a small one at once, and a large one once all receivers hold it.
    Free,
    /// This many receivers hold all of it, and all earlier messages from this sender.
    Held(usize),
    /// Every receiver holds it, and its payload is free again.
    #[default]
    AllHold,
    /// This many receivers have acknowledged it.
    Acknowledged(usize),
}

/// The bytes of a message.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// Copied before the call returns.
    Slice(&'a [u8]),
    /// Sent from where it is.
    Frozen(&'a Frozen),
}

/// A message to send. Borrowed bytes or text, or a reference to a [`Frozen`], convert into one.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing<'a> {
    #[doc(hidden)]
    pub payload: Payload<'a>,
    pub(super) header: &'a [u8],
    pub(super) until: Until,
}

impl<'a> Outgoing<'a> {
    /// A message with this payload and no header, which is complete when all receivers hold it.
    #[inline]
    pub fn new(payload: impl Into<Self>) -> Self {
        payload.into()
    }

    /// Sets the header, of up to 256 bytes. Receivers can see it before they accept the payload.
    #[inline]
    pub fn header(self, header: &'a [u8]) -> Self {
        Self { header, ..self }
    }

    /// Sets when the send is complete.
    #[inline]
    pub fn until(self, until: Until) -> Self {
        Self { until, ..self }
    }

    #[inline]
    fn with(payload: Payload<'a>) -> Self {
        Self { payload, header: &[], until: Until::default() }
    }

    #[doc(hidden)]
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        match self.payload {
            Payload::Slice(bytes) => bytes,
            Payload::Frozen(frozen) => frozen,
        }
    }
}

impl<'a> From<&'a Frozen> for Outgoing<'a> {
    #[inline]
    fn from(payload: &'a Frozen) -> Self {
        Self::with(Payload::Frozen(payload))
    }
}

macro_rules! from_slice {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<'a, $($generics)*> From<&'a $type> for Outgoing<'a> {
            #[inline]
            fn from(payload: &'a $type) -> Self {
                Self::with(Payload::Slice(payload.as_ref()))
            }
        }
    )*};
}
from_slice!([] [u8], [const N: usize] [u8; N], [] Vec<u8>, [] str, [] String);
