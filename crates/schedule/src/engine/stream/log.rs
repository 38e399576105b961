//! Posted messages, which their sender keeps until all receivers hold them.
//!
//! Credit bounds a log: a receiver tells what it holds whenever it returns any.

use std::collections::VecDeque;

use verbcast_fabric::Frozen;

use crate::engine::SMALL_BYTES;
use crate::engine::message::Post;

/// The C library copies more than this by `rep movsb`, which on Zen 3 crawls from a page's start
/// to 16 bytes past one. Payloads of whole pages would meet that every time.
const PIECE_BYTES: usize = 2048;

pub(super) struct Kept {
    pub(super) post: Post,
    /// The payload, if it is large.
    pub(super) payload: Frozen,
    /// How many receivers have yet to say that they hold it.
    pub(super) lacking: u32,
    /// Where its bytes start, counting those of all messages ever kept.
    start: usize,
}

/// The multicasts of one sender, or its messages to one receiver.
#[derive(Default)]
pub(super) struct Log {
    pub(super) messages: VecDeque<Kept>,
    /// Headers and small payloads.
    bytes: VecDeque<u8>,
    dropped_bytes: usize,
}

impl Post {
    #[inline]
    pub(super) fn is_small(&self) -> bool {
        self.len <= SMALL_BYTES as u64
    }

    /// The length of the header, and of the payload if it follows.
    #[inline]
    fn inline_len(&self) -> usize {
        usize::from(self.header_len) + if self.is_small() { self.len as usize } else { 0 }
    }
}

impl Log {
    #[inline]
    pub(super) fn keep(&mut self, post: Post, inline: [&[u8]; 2], payload: Frozen, lacking: u32) {
        let start = self.dropped_bytes.wrapping_add(self.bytes.len());
        for bytes in inline {
            bytes.chunks(PIECE_BYTES).for_each(|piece| self.bytes.extend(piece));
        }
        self.messages.push_back(Kept { post, payload, lacking, start });
    }

    pub(super) fn position(&self, id: u64) -> Option<usize> {
        self.messages.binary_search_by_key(&id, |kept| kept.post.id).ok()
    }

    /// A message, with its header and small payload.
    pub(super) fn get(&self, id: u64) -> Option<(&Kept, Vec<u8>)> {
        let kept = &self.messages[self.position(id)?];
        let start = kept.start.wrapping_sub(self.dropped_bytes);
        Some((kept, self.bytes.range(start..start + kept.post.inline_len()).copied().collect()))
    }

    /// Counts a receiver that held all up to ID `before`, and now does up to `held`.
    pub(super) fn credit(&mut self, before: u64, held: u64) {
        let first = self.messages.partition_point(|kept| kept.post.id <= before);
        let news = self.messages.range_mut(first..).take_while(|kept| kept.post.id <= held);
        news.for_each(|kept| kept.lacking = kept.lacking.saturating_sub(1));
    }

    /// Lets go of the oldest message, if all hold it.
    #[inline]
    pub(super) fn pop(&mut self) -> Option<Post> {
        self.messages.front().filter(|kept| kept.lacking == 0)?;
        let post = self.messages.pop_front()?.post;
        self.bytes.drain(..post.inline_len());
        self.dropped_bytes = self.dropped_bytes.wrapping_add(post.inline_len());
        Some(post)
    }
}
