//! The variables are those of Slurm 22.05, Open MPI 4.1 and 5.0, MPICH 4.0 and PyTorch 2.

use super::*;
use crate::Node;

const SBATCH: &str = "SLURM_PROCID=0 SLURM_JOB_ID=2 SLURM_JOB_NODELIST=node[1-3] SLURM_LOCALID=0 \
    SLURM_NTASKS=5 SLURM_NODEID=0";
const SRUN: &str = "SLURM_PROCID=4 SLURM_JOB_ID=2 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=5 \
    SLURM_NTASKS=9 SLURM_JOB_NODELIST=node[01-09] SLURM_STEP_NODELIST=node[07-09] SLURM_NODEID=2 \
    SLURM_STEP_TASKS_PER_NODE=2(x2),1 SLURM_LOCALID=0";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 \
    OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=prterun-gpu-a-13@1 PMIX_HOSTNAME=gpu-b";
const MPIEXEC: &str = "PMI_RANK=1 PMI_SIZE=6 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=3 PMI_FD=8";
const TORCHRUN: &str = "RANK=2 WORLD_SIZE=8 LOCAL_RANK=2 LOCAL_WORLD_SIZE=4 MASTER_ADDR=trainer0 \
    MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0";

/// Later variables go before earlier ones, and an empty one is unset.
fn lookup(lists: &[&str], name: &str) -> Option<String> {
    let mut pairs =
        lists.iter().flat_map(|list| list.split(' ')).filter_map(|it| it.split_once('='));
    pairs.rfind(|pair| pair.0 == name).map(|pair| pair.1.to_owned()).filter(|it| !it.is_empty())
}

fn found(lists: &[&str]) -> Result<Option<Job>, Error> {
    Job::find(&Node::builder(), &|name| lookup(lists, name))
}

fn placed(lists: &[&str]) -> (Launcher, u32, usize, Option<usize>, Option<usize>) {
    let it = found(lists).unwrap().unwrap().placement;
    (it.launcher, it.rank.0, it.size, it.local_rank, it.local_size)
}

fn rendezvous(lists: &[&str]) -> Result<Address, Error> {
    match found(lists)?.unwrap().site {
        Site::Known(place) => place,
        other => panic!("{other:?}"),
    }
}

fn host(lists: &[&str]) -> String {
    rendezvous(lists).unwrap().host().to_string()
}

#[test]
fn the_innermost_launcher_places_a_process() {
    assert_eq!(placed(&[SRUN]), (Launcher::Slurm, 4, 5, Some(0), Some(1)));
    assert_eq!(placed(&[SRUN, "PMI_RANK=4 PMI_SIZE=5 PMI_FD=13"]).0, Launcher::Slurm);
    assert_eq!(placed(&[SRUN, "WORLD_SIZE=40 MASTER_ADDR=node07"]).0, Launcher::Slurm);
    for outer in ["", SBATCH, SRUN] {
        assert_eq!(placed(&[outer, MPIRUN]), (Launcher::OpenMpi, 3, 4, Some(1), Some(2)));
        assert_eq!(placed(&[outer, MPIEXEC]), (Launcher::Mpich, 1, 6, Some(1), Some(3)));
    }
    for outer in ["", SBATCH, SRUN, MPIRUN, MPIEXEC] {
        assert_eq!(placed(&[outer, TORCHRUN]), (Launcher::Torchrun, 2, 8, Some(2), Some(4)));
    }
}

#[test]
fn settings_go_before_launchers() {
    let find = |settings| Job::find(&settings, &|name| lookup(&[SRUN], name)).unwrap().unwrap();
    let job = find(Node::builder().rank(1).size(2).rendezvous("localhost:7400"));
    assert_eq!(
        (job.placement.launcher, job.placement.rank, &*job.name),
        (Launcher::Settings, Rank(1), "")
    );
    let job = find(Node::builder().rendezvous("login:7400").job("mine"));
    assert_eq!((job.placement.launcher, &*job.name), (Launcher::Slurm, "mine"));
    assert!(matches!(job.site, Site::Set(place) if place.to_string() == "login:7400"));
}

#[test]
fn a_batch_script_or_the_shell_of_salloc_is_no_member() {
    for list in ["", "RANK=captain", SBATCH] {
        assert!(found(&[list]).unwrap().is_none(), "{list}");
    }
    assert!(found(&[SRUN, "SLURM_PROCID=0 SLURM_STEP_ID=4294967290"]).unwrap().is_none());
}

#[test]
fn half_a_placement_names_what_is_wrong() {
    for (lists, words) in [
        ([MPIRUN, "OMPI_COMM_WORLD_SIZE="], "OMPI_COMM_WORLD_SIZE is not"),
        ([TORCHRUN, "RANK="], "RANK is not"),
        ([TORCHRUN, "MASTER_ADDR="], "MASTER_ADDR is not"),
        ([TORCHRUN, "RANK=-1"], "RANK: \"-1\""),
        ([TORCHRUN, "RANK=8"], "rank 8 from torchrun is out of range"),
        ([SRUN, "SLURM_STEP_NUM_TASKS=65537"], "from 1 to 65536"),
        ([SRUN, "SLURM_STEP_NODELIST=node[1"], "not a list of hosts"),
    ] {
        let error = rendezvous(&lists).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn slurm_meets_on_the_first_host_of_the_step() {
    for (list, first) in [
        ("node[07-09]", "node07"),
        ("login,node[1-2]", "login"),
        ("n[3,5-7],m1", "n3"),
        ("rack[1-2]n[007,012]-ib,x", "rack1n007-ib"),
    ] {
        assert_eq!(host(&[SRUN, &format!("SLURM_STEP_NODELIST={list}")]), first);
    }
    assert_eq!(placed(&[SRUN, "SLURM_NODEID=1"]).4, Some(2));
    let port = |more| rendezvous(&[SRUN, more]).unwrap().port();
    assert_eq!(port("SLURM_STEP_RESV_PORTS=12003-12005"), 12003);
    assert_eq!(port(""), port("SLURM_PROCID=0 SLURM_NODEID=0"));
    assert!(port("") != port("SLURM_STEP_ID=1") && port("") != port("SLURM_JOB_ID=3"));
    assert_eq!(host(&[SRUN, "SLURM_NODEID=0 SLURM_STEP_TASKS_PER_NODE=5"]), "localhost");
}

#[test]
fn torchrun_never_meets_on_the_port_of_its_store() {
    assert_eq!(host(&[TORCHRUN]), "trainer0");
    for store in 20_000..29_600 {
        let place = rendezvous(&[TORCHRUN, &format!("MASTER_PORT={store}")]).unwrap();
        assert!(![store, 29_400, 29_500].contains(&place.port()), "{store}");
    }
}

#[test]
fn a_restart_is_another_job_where_all_members_count_it() {
    let name = |local, count| {
        let more = format!("LOCAL_WORLD_SIZE={local} TORCHELASTIC_RESTART_COUNT={count}");
        found(&[TORCHRUN, &more]).unwrap().unwrap().name
    };
    assert_ne!(name(8, 0), name(8, 1));
    assert_eq!(name(4, 0), name(4, 1));
}

#[test]
fn open_mpi_meets_on_the_host_of_mpirun_unless_rank_0_is_elsewhere() {
    let uri = "7.0;tcp://192.0.2.1,198.51.100.1:5000;tcp6://[2001:db8::1]:5001";
    let (four, first) = (format!("OMPI_MCA_orte_hnp_uri={uri}"), "OMPI_COMM_WORLD_RANK=0");
    assert_eq!(host(&[MPIRUN]), "gpu-a");
    assert_eq!(host(&[MPIRUN, first, "PMIX_HOSTNAME=gpu-a.example"]), "gpu-a");
    assert_eq!(host(&[MPIRUN, &four]), "192.0.2.1+198.51.100.1+[2001:db8::1]");
    let beside_mpirun = format!("OMPI_MCA_orte_local_daemon_uri={uri}");
    assert_eq!(rendezvous(&[MPIRUN, &four, first, &beside_mpirun]), rendezvous(&[MPIRUN, &four]));
    for version in ["", &four] {
        let error = rendezvous(&[MPIRUN, version, first]).unwrap_err().to_string();
        assert!(error.contains("`-x VERBCAST_RENDEZVOUS=HOST:PORT`"), "{error}");
    }
}
