//! A run that is told to stop removes its temporary files first.

use anyhow::Result;
use residuum::files::abandon_all_and_exit;

/// The exit status is 128 plus the signal's number, as a shell reports it.
#[cfg(unix)]
pub fn clean_up_when_stopped() -> Result<()> {
    use signal_hook::{
        consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ},
        iterator::Signals,
    };

    let mut signals = Signals::new([SIGINT, SIGTERM, SIGXFSZ])?;
    if !is_under_nohup() {
        signals.add_signal(SIGHUP)?;
    }
    std::thread::spawn(move || {
        // SIGXFSZ would kill a process that writes past `ulimit -f`. Once it is caught, the write
        // fails as it does on a full disk.
        if let Some(signal) = signals.forever().find(|&signal| signal != SIGXFSZ) {
            abandon_all_and_exit(128 + signal);
        }
    });
    Ok(())
}

/// Whether SIGHUP is being ignored. Catching it then would end the run when its terminal closes.
#[cfg(unix)]
fn is_under_nohup() -> bool {
    use std::io::{IsTerminal, stderr};

    let ignored_signals = || {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
        u128::from_str_radix(mask.trim(), 16).ok()
    };
    match ignored_signals() {
        Some(mask) => mask & (1 << (signal_hook::consts::SIGHUP - 1)) != 0,
        // Only Linux has that file. Elsewhere we go by `nohup` taking standard error off the terminal.
        None => !stderr().is_terminal(),
    }
}

#[cfg(not(unix))]
pub fn clean_up_when_stopped() -> Result<()> {
    Ok(ctrlc::set_handler(|| abandon_all_and_exit(130))?)
}
