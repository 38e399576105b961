//! `bench recover`.

use crate::{rows, run};

#[test]
fn survivors_of_rank_0_and_of_a_middle_rank_go_on_with_the_right_data() {
    for fabric in ["shm", "tcp"] {
        let args = format!("bench recover --members 4 --fabric {fabric} -n 2 -s 8,100k");
        let rows = rows(&run(&format!("{args} --format json"), 0).0);
        assert!(rows.iter().map(|row| &row["bytes"]).eq([8, 100 << 10].iter()), "{rows:?}");
        for row in rows {
            let [median, worst] = ["time_us", "max_us"].map(|it| row[it].as_f64().unwrap());
            assert!(0.0 < median && median <= worst && row["operations"] == 2, "{row}");
            assert!(row["verified"] == true && row["fabric"] == fabric && row["members"] == 4);
        }
    }
    assert!(run("bench recover --members 3 -n 1 -s 0", 0).0.contains("verified"));
}

#[test]
fn it_needs_three_local_members_and_has_no_bandwidth() {
    for (flags, remedy) in [
        ("", "--members 3"),
        ("--rank 0 --size 3 --rendezvous 127.0.0.1:1", "--members 3"),
        ("--members 3 --min-gbit-s 1", "drop"),
        ("--members 3 --plot recover.svg", "drop"),
    ] {
        let (_, stderr) = run(&format!("bench recover {flags}"), 2);
        assert!(stderr.contains(remedy), "{stderr}");
    }
}
