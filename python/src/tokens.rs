//! The tokenizer.

use pyo3::prelude::*;

use residuum::text::TaskOptions;

use crate::{
    model::{Handle, Start},
    options::Options,
    task::{self, Prompting, Records},
};

#[pyfunction]
pub fn encode(
    py: Python<'_>,
    handle: &Handle,
    prompts: Vec<Prompt>,
    options: Options,
) -> PyResult<Vec<Vec<u32>>> {
    let start = Start::of(&options)?;
    handle.work(py, move |job| {
        let options = job.start(start, TaskOptions::default())?;
        let tokens = |prompt| match prompt {
            Prompt::Ids(ids) if options.ids_as_given => Ok(ids),
            Prompt::Ids(ids) => Ok(options.started(ids)),
            Prompt::Text(text) => Ok(options.started(job.tokenizer()?.encode(&text, false)?)),
        };
        prompts.into_iter().map(tokens).collect()
    })
}

#[derive(FromPyObject)]
pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

/// Tokenizes conversations, as a task's prompts would be.
#[pyfunction]
pub fn encode_chats(py: Python<'_>, handle: &Handle, options: Options) -> PyResult<Vec<Vec<u32>>> {
    let prompts = Records::of(&options, "prompts")?;
    let prompting = Prompting::of(&options)?;
    handle.work(py, move |job| {
        let mut options = prompting.options(job)?;
        options.context = None;
        let examples = task::tokenize(job, &prompting.file(job, &prompts)?, &options)?;
        Ok(examples.into_iter().map(|example| example.clean).collect())
    })
}

#[pyfunction]
pub fn encode_continuation(py: Python<'_>, handle: &Handle, text: String) -> PyResult<Vec<u32>> {
    handle.work(py, move |job| job.tokenizer()?.encode_continuation(&text))
}

#[pyfunction]
pub fn decode(py: Python<'_>, handle: &Handle, ids: Vec<u32>) -> PyResult<String> {
    handle.work(py, move |job| {
        job.model.check_ids(&ids)?;
        Ok(job.tokenizer()?.decode(&ids))
    })
}

#[pyfunction]
pub fn token_texts(py: Python<'_>, handle: &Handle, ids: Vec<u32>) -> PyResult<Vec<String>> {
    handle.work(py, move |job| {
        job.model.check_ids(&ids)?;
        let tokenizer = job.tokenizer()?;
        Ok(ids.iter().map(|&id| tokenizer.token(id)).collect())
    })
}
