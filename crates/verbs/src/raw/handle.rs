//! An `ibv_qp`: making it, moving it through its states and destroying it.

use std::ffi::c_int;
use std::ptr::NonNull;

use super::completion::WorkIds;
use super::completion_queue::{CompletionQueue, ENTRY_BYTES};
use crate::options::in_range;
use crate::sys::{self, ibv_qp_attr_mask as mask, ibv_qp_state as state};
use crate::{Error, PostError, QueuePairOptions, Result};

/// No device takes more inline data than this.
const MAX_INLINE_BYTES: u32 = 1024;

type Post<Wr> = unsafe extern "C" fn(*mut sys::ibv_qp, *mut Wr, *mut *mut Wr) -> c_int;

pub(super) struct Handle {
    raw: NonNull<sys::ibv_qp>,
    post_send: Post<sys::ibv_send_wr>,
    post_recv: Post<sys::ibv_recv_wr>,
    pub number: u32,
    pub inline_bytes: u32,
}

impl Handle {
    /// Makes a queue pair in the reset state. It must be destroyed before `queue`.
    pub fn create(queue: &CompletionQueue, tag: u32, options: &QueuePairOptions) -> Result<Self> {
        let device = queue.device();
        let context = device.context();
        let max_depth = (context.limits.max_qp_wr.max(1) as u32).min(WorkIds::MAX_DEPTH);
        in_range("the send depth", options.send_depth, 1, max_depth - 1)?;
        in_range("the receive depth", options.receive_depth, 0, max_depth)?;
        // SAFETY: the context is open.
        let ops = unsafe { &(*context.as_ptr()).ops };
        let (Some(post_send), Some(post_recv)) = (ops.post_send, ops.post_recv) else {
            let reason = "its driver has no queue pairs";
            return Err(Error::Unsupported { device: device.name().into(), reason });
        };

        // No query tells the inline limit, and drivers differ in how they refuse too much.
        let mut inline_bytes = options.inline_bytes.min(MAX_INLINE_BYTES);
        loop {
            let mut attr = sys::ibv_qp_init_attr {
                qp_context: std::ptr::without_provenance_mut(tag as usize),
                send_cq: queue.as_ptr(),
                recv_cq: queue.as_ptr(),
                qp_type: sys::ibv_qp_type::IBV_QPT_RC,
                cap: sys::ibv_qp_cap {
                    // One more for the request that marks the end of a drain.
                    max_send_wr: options.send_depth + 1,
                    max_recv_wr: options.receive_depth.max(1),
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: inline_bytes,
                },
                ..Default::default()
            };
            // SAFETY: the domain and the completion queue are live, and of one context.
            match sys::created(unsafe { (device.table().create_qp)(device.pd(), &mut attr) }) {
                Ok(raw) => {
                    // SAFETY: the queue pair was just made.
                    let number = unsafe { (*raw.as_ptr()).qp_num };
                    inline_bytes = inline_bytes.min(attr.cap.max_inline_data);
                    return Ok(Self { raw, post_send, post_recv, number, inline_bytes });
                }
                Err(_) if inline_bytes > 0 => inline_bytes = (inline_bytes - 1) / 16 * 16,
                Err(error) => {
                    let bytes = u64::from(options.completions()) * ENTRY_BYTES;
                    return Err(context.library.locking_error("ibv_create_qp", bytes, error));
                }
            }
        }
    }

    /// Moves to `to`, setting those of the attributes that this step takes.
    pub fn modify(
        &mut self,
        table: &sys::Table,
        to: state::Type,
        mut attr: sys::ibv_qp_attr,
    ) -> Result<()> {
        let (call, fields) = match to {
            state::IBV_QPS_INIT => (
                "ibv_modify_qp to INIT (is the pkey index in the port's table?)",
                mask::IBV_QP_PKEY_INDEX | mask::IBV_QP_PORT | mask::IBV_QP_ACCESS_FLAGS,
            ),
            state::IBV_QPS_RTR => (
                "ibv_modify_qp to RTR (can the peer's GID be reached from this one?)",
                mask::IBV_QP_AV
                    | mask::IBV_QP_PATH_MTU
                    | mask::IBV_QP_DEST_QPN
                    | mask::IBV_QP_RQ_PSN
                    | mask::IBV_QP_MAX_DEST_RD_ATOMIC
                    | mask::IBV_QP_MIN_RNR_TIMER,
            ),
            state::IBV_QPS_RTS => (
                "ibv_modify_qp to RTS",
                mask::IBV_QP_SQ_PSN
                    | mask::IBV_QP_TIMEOUT
                    | mask::IBV_QP_RETRY_CNT
                    | mask::IBV_QP_RNR_RETRY
                    | mask::IBV_QP_MAX_QP_RD_ATOMIC,
            ),
            _ => ("ibv_modify_qp to ERR", mask(0)),
        };
        attr.qp_state = to;
        let fields = (fields | mask::IBV_QP_STATE).0 as c_int;
        // SAFETY: the queue pair is live.
        sys::check(unsafe { (table.modify_qp)(self.raw.as_ptr(), &mut attr, fields) })
            .map_err(Error::os(call))
    }

    /// Posts the requests, at least one, with one doorbell. An error says how many were taken.
    ///
    /// # Safety
    /// The memory that they name is fit for the device to use until they complete.
    #[inline]
    pub unsafe fn post_sends(&mut self, chain: &mut [Work<sys::ibv_send_wr>]) -> Posted {
        // SAFETY: the queue pair is live, and the caller vouches for the memory.
        unsafe {
            post(self.post_send, self.raw, chain, |wr, list, next| {
                (wr.sg_list, wr.next) = (list, next);
            })
        }
    }

    /// Likewise for receives.
    ///
    /// # Safety
    /// The memory that they name is fit for the device to write until they complete.
    #[inline]
    pub unsafe fn post_receives(&mut self, chain: &mut [Work<sys::ibv_recv_wr>]) -> Posted {
        // SAFETY: the queue pair is live, and the caller vouches for the memory.
        unsafe {
            post(self.post_recv, self.raw, chain, |wr, list, next| {
                (wr.sg_list, wr.next) = (list, next);
            })
        }
    }

    /// # Safety
    /// The handle is not used again.
    pub unsafe fn destroy(&mut self, table: &sys::Table) -> Result<()> {
        // SAFETY: the queue pair is live. Every event taken was acknowledged, so this returns.
        sys::check(unsafe { (table.destroy_qp)(self.raw.as_ptr()) })
            .map_err(Error::os("ibv_destroy_qp"))
    }
}

/// A work request and its list of memory. Its pointers are set only while it is being posted.
#[repr(C)]
pub(super) struct Work<Wr> {
    pub wr: Wr,
    pub entry: sys::ibv_sge,
}

/// How many work requests of a chain the device took, and why it took no more.
pub(super) type Posted = (usize, Result<(), PostError>);

/// # Safety
/// `call` may be made on `qp` with these requests, once `link` has set their pointers.
#[inline]
unsafe fn post<Wr>(
    call: Post<Wr>,
    qp: NonNull<sys::ibv_qp>,
    chain: &mut [Work<Wr>],
    link: impl Fn(&mut Wr, *mut sys::ibv_sge, *mut Wr),
) -> Posted {
    let (len, first) = (chain.len(), chain.as_mut_ptr());
    let mut next = std::ptr::null_mut();
    let mut refused = std::ptr::null_mut();
    // SAFETY: every pointer is derived from `first`, and stays within the chain.
    let code = unsafe {
        for work in (0..len).rev().map(|index| first.add(index)) {
            link(&mut (*work).wr, &raw mut (*work).entry, next);
            next = work.cast();
        }
        call(qp.as_ptr(), next, &mut refused)
    };
    let Err(error) = sys::check(code) else {
        return (len, Ok(()));
    };
    // A driver whose doorbell fails names no request, and has them all in its queue.
    let posted = (refused.addr().wrapping_sub(first.addr()) / size_of::<Work<Wr>>()).min(len);
    (posted, Err(PostError::Rejected { posted, errno: error.raw_os_error().unwrap_or(0) }))
}
