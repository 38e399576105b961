//! `bench` with `--type`, `--op` and `--in-place`.

use super::*;

#[test]
fn every_operator_is_verified_on_every_type() {
    let types = "u8 u16 u32 u64 i8 i16 i32 i64 f16 bf16 f32 f64".split(' ');
    let mut ops =
        ["allreduce", "reduce", "reduce-scatter", "accumulate", "lagged"].into_iter().cycle();
    let mut buffers = ["registered", "registered", "plain"].into_iter().cycle();
    for number in types {
        let bitwise = if number.contains('f') { "" } else { "and or xor" };
        for operator in format!("sum product min max minloc maxloc {bitwise}").split_whitespace() {
            let (op, buffers) = (ops.next().unwrap(), buffers.next().unwrap());
            let args = format!("{op} --type {number} --op {operator} --members 3 -s 20016 -n 6");
            let row =
                &rows(&run(&format!("bench {args} --buffers {buffers} --format json"), 0).0)[0];
            assert!(
                row["op"] == op && row["type"] == number && row["operator"] == operator,
                "{row}"
            );
            assert!(row["verified"] == true && row["in_place"] == false, "{row}");
        }
    }
}

#[test]
fn every_collective_is_verified_in_place() {
    for op in ["reduce", "allreduce", "reduce-scatter", "allgather"] {
        for options in ["--touch", "--buffers plain", "--type bf16", "--type i8 --buffers plain"] {
            let args = format!("{op} --in-place --members 3 {options}");
            let row = &bench(&args, "shm", &[0, 4, 100_004])[0];
            assert!(row["in_place"] == true && row["schedule"] == "teams", "{row}");
            assert_eq!(row["operator"].is_null(), op == "allgather");
        }
    }
}

#[test]
fn the_default_sizes_suit_the_widest_element_and_a_barrier() {
    for (sizes, count) in [("", 5), ("--all", 20)] {
        let (table, _) = run(&format!("bench reduce --type F64 --op maxloc -n 1 {sizes}"), 0);
        assert!(table.starts_with("f64 maxloc\n") && table.contains(" 16 B "), "{table}");
        assert_eq!(table.matches("verified").count(), count);
    }
    let rows = rows(&run("bench barrier -n 1 --format json", 0).0);
    assert!(rows.len() == 1 && rows[0]["bytes"] == 0 && rows[0]["type"].is_null());
}
