//! The tokenizer.

use pyo3::prelude::*;

use residuum::{
    request::{Argument, PromptText, Records},
    workspace::{Manner, Start, Workspace, only_prompts},
};

use crate::{
    methods::Passed,
    model::{Handle, Job},
};

#[derive(FromPyObject)]
pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

fn starting(job: &Job, prepend_bos: Option<bool>, manner: Manner) -> residuum::Result<Workspace> {
    let bos = prepend_bos
        .map_or(Start::Usual, |is_asked| if is_asked { Start::Always } else { Start::Never });
    job.workspace.in_manner(&Manner { bos, ..manner })
}

#[pyfunction]
pub fn encode(
    py: Python<'_>,
    handle: &Handle,
    prompts: Vec<Prompt>,
    prepend_bos: Option<bool>,
) -> PyResult<Vec<Vec<u32>>> {
    handle.work(py, move |job| {
        let workspace = starting(job, prepend_bos, Manner::default())?;
        let tokens = |prompt| match prompt {
            Prompt::Text(text) => workspace.encode(&PromptText::Text(text)),
            Prompt::Ids(ids) => workspace.encode(&PromptText::List(ids.into())),
        };
        prompts.into_iter().map(tokens).collect()
    })
}

/// Tokenizes conversations as a task's prompts would be, however long they are. A text is a user's turn.
/// Each comes with the positions that its template wrote.
#[pyfunction]
pub fn encode_chats(
    py: Python<'_>,
    handle: &Handle,
    chats: Passed,
    prepend_bos: Option<bool>,
    system: Option<String>,
    prefill: Option<String>,
) -> PyResult<Vec<(Vec<u32>, Vec<usize>)>> {
    handle.work(py, move |job| {
        let manner = Manner { chat: true, system, prefill, ..Manner::default() };
        let workspace = starting(job, prepend_bos, manner)?;
        let file = workspace.task_file(
            &Records::read(chats.given(job.link)?)?,
            "prompts",
            &workspace.keys(),
        )?;
        let task =
            file.tokenize(Some(workspace.tokenizer()?), &workspace.task_options(only_prompts())?)?;
        workspace.warn(&task.warnings);
        Ok(task.examples.into_iter().map(|example| (example.clean, example.template)).collect())
    })
}

/// What looks like a slip in a text that is to be continued.
#[pyfunction]
pub fn prompt_warnings(text: &str) -> Vec<String> {
    residuum::text::prompt_warnings(text, None)
}

#[pyfunction]
pub fn encode_continuation(py: Python<'_>, handle: &Handle, text: String) -> PyResult<Vec<u32>> {
    handle.work(py, move |job| job.workspace.tokenizer()?.encode_continuation(&text))
}

#[pyfunction]
pub fn decode(py: Python<'_>, handle: &Handle, ids: Vec<u32>) -> PyResult<String> {
    handle.work(py, move |job| {
        job.model.check_ids(&ids)?;
        Ok(job.workspace.tokenizer()?.decode(&ids))
    })
}

#[pyfunction]
pub fn token_texts(py: Python<'_>, handle: &Handle, ids: Vec<u32>) -> PyResult<Vec<String>> {
    handle.work(py, move |job| {
        job.model.check_ids(&ids)?;
        let tokenizer = job.workspace.tokenizer()?;
        Ok(ids.iter().map(|&id| tokenizer.token(id)).collect())
    })
}
