//! Logged groups: a solver whose members are killed at every step ends with the same bits.

mod job;
mod program;
mod store;

use job::{Cast, Job, Script};
use program::SWEEPS;
use verbcast_schedule::engine::Error;

use crate::seeds::{OnPanic, for_seeds, seeds};

/// What an undisturbed run of `script` ends with, and how many steps it takes.
fn undisturbed(seed: u64, script: Script) -> (Vec<u64>, usize) {
    let mut job = Job::start(seed, script);
    let steps = job.run_while(|_| true);
    (job.results(), steps)
}

fn scripts(seed: u64) -> Script {
    let cast = [Cast::Restarts, Cast::Spares(2)][seed as usize % 2];
    Script { cast, members: 2 + seed as usize / 2 % 3, ..Script::default() }
}

/// For each step of an undisturbed run, runs `script` that far, has `fault` strike, runs it to the
/// end and has `check` see it. `fault` gets a rank that changes with step and seed.
fn at_every_step(
    seed: u64,
    script: Script,
    mut fault: impl FnMut(&mut Job, usize),
    mut check: impl FnMut(&mut Job, &[u64]),
) {
    let (wanted, steps) = undisturbed(seed, script);
    for step in 0..steps {
        let _report = OnPanic(|| eprintln!("the fault was at step {step} of {steps}"));
        let mut job = Job::start(seed, script);
        job.steps(step);
        fault(&mut job, (step + seed as usize / 2) % script.members);
        job.run_while(|_| true);
        check(&mut job, &wanted);
    }
}

/// Each member is the root of a reduce in turn, and the last steps are within `close`.
#[test]
fn a_member_that_is_killed_at_any_step_is_the_only_one_to_redo_work() {
    for_seeds(6, |seed| {
        let mut replayed = 0;
        at_every_step(
            seed,
            Script { members: 3, ..scripts(seed) },
            Job::kill_rank,
            |job, wanted| {
                job.expect(wanted);
                replayed += job.replayed();
            },
        );
        assert!(replayed > 100, "only {replayed} calls were replayed");
    });
}

#[test]
fn a_death_at_any_step_changes_nothing_though_some_members_are_far_ahead() {
    for_seeds(6, |seed| {
        let (script, mut spread) = (Script { members: 3, skewed: true, ..scripts(seed) }, 0);
        let kill = |job: &mut Job, rank| {
            spread = spread.max(job.spread());
            job.kill_rank(rank);
        };
        at_every_step(seed, script, kill, Job::expect);
        assert!(spread >= 20, "members were only {spread} calls apart");
    });
}

#[test]
fn a_second_death_at_any_step_of_the_recovery_changes_nothing() {
    for_seeds(4, |seed| {
        let script = Script { members: 3, ..scripts(seed) };
        let (wanted, _) = undisturbed(seed, script);
        for step in 0.. {
            let mut job = Job::start(seed, script);
            job.run_while(|job| job.sweep_of(0) < 3);
            job.kill_rank(1);
            job.steps(step);
            let has_recovered = job.sweep_of(1) > 3;
            job.kill_rank((step + seed as usize / 2) % 3);
            job.run_while(|_| true);
            job.expect(&wanted);
            if has_recovered {
                break;
            }
        }
    });
}

#[test]
fn random_deaths_among_large_calls_change_nothing() {
    for_seeds(24, |seed| {
        // With the third spare, two deaths at once leave a majority even of a group of two.
        let cast = [Cast::Restarts, Cast::Spares(3)][seed as usize % 2];
        let script =
            Script { words: 2100, members: 2 + seed as usize / 2 % 5, cast, ..Script::default() };
        let (wanted, steps) = undisturbed(seed, script);
        let mut job = Job::start(seed, script);
        for _ in 0..if script.cast == Cast::Restarts { 5 } else { 2 } {
            let (pause, rank) = job.world(|it| (it.random.usize(..steps / 2), it.random.usize(..)));
            job.steps(pause);
            job.kill_rank(rank % script.members);
        }
        job.run_while(|_| true);
        job.expect(&wanted);
    });
}

/// Six members on three hosts fold around a ring, and the spare is on a fourth.
#[test]
fn a_spare_on_another_host_folds_in_the_same_order() {
    for_seeds(1, |seed| {
        let script =
            Script { members: 6, words: 50_000, cast: Cast::Spares(1), ..Script::default() };
        let (wanted, _) = undisturbed(seed, script);
        let mut job = Job::start(seed, script);
        job.run_while(|job| job.sweep_of(1) < 3);
        job.kill_rank(1);
        job.run_while(|_| true);
        job.expect(&wanted);
    });
}

#[test]
fn a_stalled_member_is_replaced_and_the_inputs_that_it_could_read_are_intact() {
    for_seeds(12, |seed| {
        let script = Script { words: 2100, cast: Cast::Spares(1), ..Script::default() };
        // With these seeds all links are shared memory.
        let (wanted, steps) = undisturbed(3 * seed + 1, script);
        let mut job = Job::start(3 * seed + 1, script);
        job.steps(steps / 4 + steps / 24 * (seed % 12) as usize);
        job.stall_rank(1);
        job.run_while(|_| true);
        job.expect(&wanted);
    });
}

#[test]
fn members_that_have_finished_wait_for_a_replacement() {
    for seed in seeds(4) {
        let script = Script { last_waits: true, ..scripts(seed) };
        let (wanted, _) = undisturbed(seed, Script { last_waits: false, ..script });
        let mut job = Job::start(seed, script);
        job.run_while(|job| (0..script.members).any(|rank| job.sweep_of(rank) < SWEEPS));
        job.steps(500);
        job.kill_rank(script.members - 1);
        job.run_while(|_| true);
        assert_eq!(job.results(), wanted);
        assert_ne!(job.replayed(), 0);
    }
}

#[test]
fn what_cannot_be_replayed_at_any_step_is_an_error_and_never_a_wrong_result() {
    let plain = Script { checkpoints: false, ..Script::default() };
    let cases = [
        (
            Script { strays: true, ..plain },
            1,
            &["differs from the log", "calls differ", "disagree"][..],
        ),
        (Script { log_bytes: 2500, ..plain }, 1, &["no longer reach back"]),
        (Script { bare: true, ..Script::default() }, 2, &["died with rank"]),
        (Script { cast: Cast::Spares(0), ..plain }, 1, &["has failed, and no spare"]),
    ];
    for_seeds(4, |seed| {
        let ((script, deaths, says), mut failures) = (cases[seed as usize % 4], 0);
        let kill = |job: &mut Job, rank| (rank..rank + deaths).for_each(|it| job.kill_rank(it % 3));
        at_every_step(seed, script, kill, |job, wanted| {
            let errors = Vec::from_iter(job.errors().iter().map(Error::to_string));
            assert!(job.is_never_wrong(wanted));
            assert!(
                errors.iter().all(|it| says.iter().any(|says| it.contains(says))),
                "{errors:?}"
            );
            failures += usize::from(errors.iter().any(|error| error.contains(says[0])));
            if errors.is_empty() {
                job.expect(wanted);
            }
        });
        assert!(failures >= 20, "only {failures} runs failed");
    });
}

#[test]
fn logs_in_checkpoints_outlive_two_members_at_once_or_all_at_any_step() {
    for_seeds(2, |seed| {
        let deaths = 2 + seed as usize % 2;
        let kill = |job: &mut Job, rank| (rank..rank + deaths).for_each(|it| job.kill_rank(it % 3));
        at_every_step(seed, Script::default(), kill, Job::expect);
    });
}
