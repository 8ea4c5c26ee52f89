//! `task`: a built-in task, as a file to keep or change.

use super::prelude::*;
use crate::{files, limits, text::BuiltIn};

method! {
    /// Print a built-in task as a task file.
    ///
    /// It gives the `pairs`, each with the keys of a task file's line.
    #[command("task", Tools, takes(&[FILES]), without_figures(), example("ioi --count 64 --seed 1"))]
    pub struct TaskRequest {
        /// The task
        #[flag(positional())]
        name: BuiltIn,
        /// How many pairs
        #[flag(within(..=limits::PROMPTS))]
        count: usize = 16,
        /// Chooses them
        seed: u64 = 0,
        /// Write them to this file, in place of printing them
        out: Option<OutputFile>,
    }
}

fn run(workspace: &Workspace, request: &TaskRequest) -> Result<Outcome> {
    let text = request.name.generate(workspace.tokenizer()?, request.count, request.seed)?;
    let mut outcome = Outcome::default();
    outcome.set("pairs", text.lines().flat_map(serde_json::from_str).collect::<Vec<Value>>());
    // If the file cannot be written, the task is printed.
    let written =
        request.out.as_ref().and_then(|path| outcome.attempt(files::write(path, text.as_bytes())));
    outcome.view.text(
        written
            .map_or_else(|| text.trim_end().into(), |()| format!("Wrote {} pairs", request.count)),
    );
    Ok(outcome)
}
