//! The activations of a corpus or of some prompts, as a safetensors file.

use std::path::Path;

use super::{
    Progress,
    prompts::{covering, positions_in_each, runs, texts},
};
use crate::{At, Corpus, Example, Model, Result, Site, error::ensure, tensors::TensorWriter};

/// Streams some sites' activations into a file, and returns the number of tokens.
///
/// Each site is an `f32` tensor of `[tokens, width]` under its name. The `i32` tensors `tokens` and
/// `positions` give each row's token and its place in its sequence.
///
/// # Errors
/// As for [`Model::collect`], and if a site is a pattern or given twice, or the file cannot be written.
pub fn save_activations(
    model: &Model,
    corpus: &dyn Corpus,
    sites: &[Site],
    path: impl AsRef<Path>,
) -> Result<usize> {
    check_sites(model, sites)?;
    // The header states every size, so the tokens are counted first.
    let count = corpus.sequences().map(|sequence| Ok(sequence?.len())).sum::<Result<usize>>()?;
    writer(model, sites, count).write_streamed(path, |stream| {
        let mut written = 0;
        model.collect(corpus, sites, |tokens, tables| {
            written += tokens.len();
            ensure!(written <= count, "the corpus changed while it was read");
            for (index, table) in tables.iter().enumerate() {
                stream.append(index, table.as_slice())?;
            }
            let positions: Vec<i32> = (0..).take(tokens.len()).collect();
            stream.append_integers(sites.len(), bytemuck::cast_slice(tokens))?;
            stream.append_integers(sites.len() + 1, &positions)
        })?;
        ensure!(written == count, "the corpus changed while it was read");
        Ok(count)
    })
}

/// Like [`save_activations`], for the positions `at` of a task's prompts and answers. A further `i32`
/// tensor, `prompts`, gives the index in the task of each row's prompt.
///
/// # Errors
/// As for that, and if the task is empty or a prompt has none of those positions.
pub fn save_prompt_activations(
    model: &Model,
    task: &[Example],
    at: &At,
    sites: &[Site],
    path: impl AsRef<Path>,
    progress: Progress,
) -> Result<usize> {
    check_sites(model, sites)?;
    let texts = texts(model, task, &[at])?;
    let positions = positions_in_each(task, &texts, at)?;
    let count = positions.iter().map(Vec::len).sum();
    let runs = runs(task, &texts).zip(&positions).map(|(run, positions)| {
        sites.iter().fold(run, |run, &site| run.read_at(site, covering(positions)))
    });
    let file = writer(model, sites, count).streamed_integers("prompts", &[count]);
    file.write_streamed(path, |stream| {
        model.run_each(runs, |prompt, output| {
            let positions = &positions[prompt];
            for (index, table) in output.reads().iter().enumerate() {
                let rows = positions.iter().map(|position| &table[position - positions[0]]);
                stream.append(index, &rows.collect::<Vec<_>>().concat())?;
            }
            let tokens = positions.iter().map(|&at| texts[prompt][at].cast_signed());
            let places = positions.iter().map(|&at| at as i32);
            stream.append_integers(sites.len(), &tokens.collect::<Vec<_>>())?;
            stream.append_integers(sites.len() + 1, &places.collect::<Vec<_>>())?;
            stream.append_integers(sites.len() + 2, &vec![prompt as i32; positions.len()])?;
            progress(prompt as u64 + 1, task.len() as u64);
            Ok(())
        })?;
        Ok(count)
    })
}

fn check_sites(model: &Model, sites: &[Site]) -> Result<()> {
    for (index, &site) in sites.iter().enumerate() {
        model.check_site(site)?;
        ensure!(
            !site.kind().has_keys(),
            "{site} has no fixed width, so it cannot be saved as one table"
        );
        ensure!(!sites[..index].contains(&site), "{site} is given twice");
    }
    Ok(())
}

/// A file of `rows` rows with a tensor for each site, and then `tokens` and `positions`.
fn writer(model: &Model, sites: &[Site], rows: usize) -> TensorWriter<'static> {
    let mut file = TensorWriter::new().metadata("residuum-activations", "1");
    if !model.warnings().is_empty() {
        file = file.metadata("warnings", &serde_json::json!(model.warnings()).to_string());
    }
    for site in sites {
        file = file.streamed(&site.to_string(), &[rows, site.width(model.dims(), 0)]);
    }
    file.streamed_integers("tokens", &[rows]).streamed_integers("positions", &[rows])
}
