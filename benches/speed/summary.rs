//! The table at the end of a run, and the same as JSON.

use std::{env, fs, path::Path, time::Duration};

use serde_json::{Value, json};

use crate::{group::Row, host, setup::timed};

/// A row's rates. A share is missing if the filter left out the `machine` group.
fn figures(row: &Row, rows: &[Row]) -> Value {
    let gflops = |row: &Row| Some(row.work.flop? / row.seconds / 1e9);
    let gbs = |row: &Row| Some(row.work.bytes? / row.seconds / 1e9);
    let named = |name| rows.iter().find(|row| row.name == name);
    let share = |rate: &dyn Fn(&Row) -> Option<f64>, of| Some(rate(row)? / rate(named(of)?)?);
    json!({
        "seconds": row.seconds,
        "per_second": row.work.items.map(|(count, _)| count as f64 / row.seconds),
        "unit": row.work.items.map(|(_, unit)| unit),
        "gflops": gflops(row),
        "of_peak": share(&gflops, "machine/peak"),
        "gbs": gbs(row),
        "of_bandwidth": share(&gbs, "machine/bandwidth"),
    })
}

fn line(name: &str, figures: &Value) -> [String; 7] {
    let show = |key, as_text: &dyn Fn(f64) -> String| figures[key].as_f64().map(as_text);
    let percent = |share: f64| format!("{:.0}%", 100.0 * share);
    let rate = |rate: f64| {
        let (scale, prefix) = [(1e9, "G"), (1e6, "M"), (1e3, "k")]
            .into_iter()
            .find(|&(scale, _)| rate >= scale)
            .unwrap_or((1.0, ""));
        format!("{:.1}{prefix} {}/s", rate / scale, figures["unit"].as_str().unwrap_or_default())
    };
    let cells = [
        Some(name.to_owned()),
        show("seconds", &|seconds| format!("{:.2?}", Duration::from_secs_f64(seconds))),
        show("per_second", &rate),
        show("gflops", &|rate| format!("{rate:.1}")),
        show("of_peak", &percent),
        show("gbs", &|rate| format!("{rate:.1}")),
        show("of_bandwidth", &percent),
    ];
    cells.map(Option::unwrap_or_default)
}

pub fn print_and_save(rows: &[Row]) {
    if rows.is_empty() {
        return;
    }
    let machine = host::description();
    println!();
    for (key, value) in machine.as_object().unwrap() {
        println!("{key:>15}  {}", value.as_str().map_or(value.to_string(), str::to_owned));
    }
    let all: Vec<_> = rows.iter().map(|row| (row.name.clone(), figures(row, rows))).collect();
    let header =
        ["", "time", "rate", "GFLOP/s", "of peak", "GB/s", "of bandwidth"].map(String::from);
    println!();
    for cells in [header].into_iter().chain(all.iter().map(|(name, own)| line(name, own))) {
        let [name, time, rate, gflops, peak, gbs, bandwidth] = cells;
        let text =
            format!("{name:30}{time:>9}{rate:>19}{gflops:>9}{peak:>9}{gbs:>7}{bandwidth:>14}");
        println!("{}", text.trim_end());
    }

    // Under `cargo test` the times mean nothing, and must not replace those of a real run.
    if timed() {
        let usual = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("criterion");
        let folder = env::var_os("CRITERION_HOME").map_or(usual, Into::into);
        let summary = json!({ "machine": machine, "benchmarks": Value::from_iter(all) });
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("summary.json"), format!("{summary:#}\n")).unwrap();
        println!("\nThis is saved as {}.", folder.join("summary.json").display());
    }
}
