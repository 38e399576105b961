//! Jobs under launchers, with no setup but a key across hosts. The MPI launchers are the real ones.

use std::net::TcpListener;

use crate::rig::{MARK, User, assert_job, assert_job_on};

fn two_jobs_at_once(launcher: &[&str]) {
    let user = User::new();
    let jobs = [1, 2].map(|mark| user.start(launcher, &format!("{MARK}={mark}")));
    jobs.into_iter().for_each(|job| assert_job([job], 3));
}

/// `variables` gives those of a job's member, as a launcher would.
fn two_jobs_from(variables: impl Fn(usize, usize) -> String) {
    let user = User::new();
    let start = |job, rank| user.start(&[], &format!("{} {MARK}={job}", variables(job, rank)));
    let jobs = [1, 2].map(|job| [2, 0, 1].map(|rank| start(job, rank)));
    jobs.into_iter().for_each(|job| assert_job(job, 3));
}

/// `launcher` is a shell command that starts three members on the hosts of `scripts/hosts`.
fn across_hosts(launcher: &str) {
    let (user, hosts) = (User::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/hosts"));
    let script = format!(r#"unset VERBCAST_RENDEZVOUS; exec {launcher} "$@""#);
    let launcher = [hosts, "--hosts", "3", "--once", "--", "sh", "-c", &script, "sh"];
    assert_job_on("the network", [user.start(&launcher, "")], 3);
}

#[test]
fn under_open_mpi_across_hosts() {
    across_hosts(
        "mpirun.openmpi --allow-run-as-root --mca plm_rsh_agent $HOSTS_AGENT --host $HOSTS",
    );
}

#[test]
fn under_mpich_across_hosts_with_rank_0_away_from_mpiexec() {
    across_hosts("mpiexec.mpich -launcher ssh -launcher-exec $HOSTS_AGENT -hosts host2,host1 -n 3");
}

#[test]
fn under_open_mpi() {
    // Each mpirun gets a folder of its own, because two that make the same one at once can fail.
    let own_folder = ["sh", "-c", r#"exec "$0" --mca orte_tmpdir_base "$(mktemp -d)" "$@""#];
    let mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", "3"];
    two_jobs_at_once(&[&own_folder[..], &mpirun].concat());
}

#[test]
fn under_mpich() {
    two_jobs_at_once(&["mpiexec.mpich", "-n", "3"]);
}

#[test]
fn under_mpich_with_a_shell_in_between() {
    two_jobs_at_once(&["mpiexec.mpich", "-n", "3", "sh", "-c", r#""$@" && true"#, "sh"]);
}

#[test]
fn under_srun() {
    let id = fastrand::u32(..1 << 26);
    two_jobs_from(|step, rank| {
        format!(
            "SLURM_JOB_ID={id} SLURM_STEP_ID={step} SLURM_PROCID={rank} SLURM_LOCALID={rank} \
             SLURM_STEP_NUM_TASKS=3 SLURM_STEP_TASKS_PER_NODE=3 SLURM_NODEID=0 \
             SLURM_STEP_NODELIST=node1.invalid"
        )
    });
}

#[test]
fn under_torchrun_whose_store_holds_its_port() {
    let stores = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    // The second job passes for one of several hosts, which goes by MASTER_ADDR.
    let master = User::new().rendezvous;
    let hosts = [("localhost", 3), (master.split_once(':').unwrap().0, 1)];
    two_jobs_from(|job, rank| {
        let (port, (host, local)) = (stores[job - 1].local_addr().unwrap().port(), hosts[job - 1]);
        format!(
            "RANK={rank} WORLD_SIZE=3 LOCAL_RANK={} LOCAL_WORLD_SIZE={local} MASTER_ADDR={host} \
             MASTER_PORT={port} TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0",
            rank % local
        )
    });
}
