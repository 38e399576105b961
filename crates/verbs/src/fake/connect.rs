//! The fake's queue pairs: making, connecting and destroying them.

use std::collections::VecDeque;
use std::ffi::c_int;

use rustix::io::Errno;

use super::devices::{code, destroyed, leak, object, with};
use super::state::{Pair, Path, State};
use crate::sys::{self, ibv_qp_attr_mask as mask, ibv_qp_state::*};
use crate::{Gid, LinkLayer};

pub(super) unsafe extern "C" fn create_qp(
    pd: *mut sys::ibv_pd,
    attr: *mut sys::ibv_qp_init_attr,
) -> *mut sys::ibv_qp {
    // SAFETY: both are valid.
    let (context, attr) = unsafe { ((*pd).context, *attr) };
    let create = |state: &mut State| {
        let device = state.context(context as usize).device;
        if attr.cap.max_inline_data > state.config.devices[device].max_inline_bytes {
            return Err(Errno::INVAL);
        }
        let modelled = attr.qp_type == sys::ibv_qp_type::IBV_QPT_RC && attr.send_cq == attr.recv_cq;
        state.require(modelled, "the fake has only RC queue pairs with one completion queue")?;
        let (qp_num, qp_context) = (state.fresh_number(), attr.qp_context);
        let raw = leak(sys::ibv_qp { context, qp_context, pd, qp_num, ..Default::default() });
        let pair = Pair {
            address: raw as usize,
            context: context as usize,
            device,
            domain: pd as usize,
            queue: attr.send_cq as usize,
            caps: attr.cap,
            state: IBV_QPS_RESET,
            access: 0,
            path: Path::default(),
            sends: VecDeque::with_capacity(attr.cap.max_send_wr as usize),
            receives: VecDeque::with_capacity(attr.cap.max_recv_wr as usize),
            used_send_slots: 0,
            unreported: 0,
            doomed: None,
        };
        state.pairs.insert(qp_num, pair);
        Ok(raw)
    };
    // SAFETY: the domain's context is open.
    object(unsafe { with(context, create) })
}

pub(super) unsafe extern "C" fn destroy_qp(qp: *mut sys::ibv_qp) -> c_int {
    // SAFETY: the queue pair is live.
    let (context, number) = unsafe { ((*qp).context, (*qp).qp_num) };
    let destroy = |state: &mut State| {
        if state.stuck {
            return Err(Errno::BUSY);
        }
        let stopped = state.pair(number).state == IBV_QPS_ERR;
        state.require(stopped, "a queue pair was destroyed before it went to the error state")?;
        state.forget_events(context as usize, qp as usize)?;
        // As on SoftRoCE, its completions stay in the queue.
        state.pairs.remove(&number);
        state.run_for_sleepers();
        Ok(())
    };
    // SAFETY: the queue pair was made by `create_qp`, and its context is open.
    unsafe { destroyed(qp, with(context, destroy)) }
}

pub(super) unsafe extern "C" fn modify_qp(
    qp: *mut sys::ibv_qp,
    attr: *mut sys::ibv_qp_attr,
    fields: c_int,
) -> c_int {
    // SAFETY: both are valid.
    code(unsafe { with((*qp).context, |state| state.modify((*qp).qp_num, &*attr, fields as u32)) })
}

impl State {
    fn modify(&mut self, number: u32, attr: &sys::ibv_qp_attr, fields: u32) -> Result<(), Errno> {
        let &mut Pair { state, device, mut path, .. } = self.pair(number);
        let required = match (state, attr.qp_state) {
            (IBV_QPS_RESET, IBV_QPS_INIT) => {
                self.port(device, attr.port_num).ok_or(Errno::INVAL)?;
                (path.port_num, path.pkey_index) = (attr.port_num, attr.pkey_index);
                self.check_access(device, attr.qp_access_flags)?;
                self.pair(number).access = attr.qp_access_flags;
                mask::IBV_QP_PKEY_INDEX | mask::IBV_QP_PORT | mask::IBV_QP_ACCESS_FLAGS
            }
            (IBV_QPS_INIT, IBV_QPS_RTR) => {
                self.set_route(device, attr, &mut path)?;
                mask::IBV_QP_AV
                    | mask::IBV_QP_PATH_MTU
                    | mask::IBV_QP_DEST_QPN
                    | mask::IBV_QP_RQ_PSN
                    | mask::IBV_QP_MAX_DEST_RD_ATOMIC
                    | mask::IBV_QP_MIN_RNR_TIMER
            }
            (IBV_QPS_RTR, IBV_QPS_RTS) => {
                let finite = attr.timeout != 0 && attr.retry_cnt < 7 && attr.rnr_retry < 7;
                self.require(finite, "a queue pair could retry for ever")?;
                (path.sq_psn, path.max_rd_atomic) = (attr.sq_psn, attr.max_rd_atomic);
                (path.timeout, path.retry_cnt) = (attr.timeout, attr.retry_cnt);
                path.rnr_retry = attr.rnr_retry;
                mask::IBV_QP_SQ_PSN
                    | mask::IBV_QP_TIMEOUT
                    | mask::IBV_QP_RETRY_CNT
                    | mask::IBV_QP_RNR_RETRY
                    | mask::IBV_QP_MAX_QP_RD_ATOMIC
            }
            (_, IBV_QPS_ERR) => mask(0),
            _ => return self.require(false, "a queue pair skipped or repeated a state"),
        };
        let expected = (required | mask::IBV_QP_STATE).0;
        self.require(fields == expected, "ibv_modify_qp got the wrong attributes")?;
        let pair = self.pair(number);
        (pair.state, pair.path) = (attr.qp_state, path);
        if attr.qp_state == IBV_QPS_ERR {
            self.stop(number);
        }
        self.run_for_sleepers();
        Ok(())
    }

    fn set_route(
        &mut self,
        device: usize,
        attr: &sys::ibv_qp_attr,
        path: &mut Path,
    ) -> Result<(), Errno> {
        let sys::ibv_ah_attr { grh, dlid, sl, is_global, port_num, .. } = attr.ah_attr;
        *path = Path {
            dlid,
            sl,
            // SAFETY: both views of the union are plain bytes.
            dgid: (is_global != 0).then(|| Gid(unsafe { grh.dgid.raw }.into())),
            sgid_index: grh.sgid_index,
            traffic_class: grh.traffic_class,
            mtu_bytes: 128 << attr.path_mtu,
            dest_qp_num: attr.dest_qp_num,
            rq_psn: attr.rq_psn,
            max_dest_rd_atomic: attr.max_dest_rd_atomic,
            ..*path
        };
        let port = self.port(device, path.port_num).ok_or(Errno::INVAL)?;
        let routable = match path.dgid {
            Some(_) => grh.hop_limit > 0 && port.gids.iter().any(|e| e.index == grh.sgid_index),
            None => port.link_layer == LinkLayer::InfiniBand && !port.grh_required,
        };
        let fits = path.mtu_bytes <= port.mtu_bytes && port_num == path.port_num;
        self.require(routable, "a path has no valid global route header, and needs one")?;
        self.require(fits, "a path does not fit its port")
    }
}
