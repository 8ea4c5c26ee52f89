//! `activations`: the activations of a corpus or of prompts, for other tools.

use super::prelude::*;
use crate::{
    Site,
    analysis::{changes::Sites, save_activations, save_prompt_activations},
};

method! {
    /// Write the activations of a corpus or of prompts as safetensors.
    ///
    /// It gives the number of `tokens`, and the `sites`.
    #[command(
        "activations", Computation, takes(FOR_PROMPTS), without_figures(),
        one_of(&["corpus", "prompt", "prompt_file", "tokens", "task"]),
        example("--corpus text.txt --sites blocks.8.hook_resid_pre --out rows.safetensors"),
    )]
    pub struct ActivationsRequest {
        /// A text, which is cut into sequences
        #[flag(kind(ValueKind::Corpus), excludes(CHAT))]
        corpus: Option<Records>,
        cutting: Cutting,
        one: OnePrompt,
        /// A file of prompts, or a built-in task
        task: Option<Records>,
        /// For one prompt: a prompt to patch from
        #[flag(needs(OnePrompt::NAMES))]
        corrupt: Option<String>,
        /// The positions of each prompt that are saved
        #[flag(excludes(&["corpus"]))]
        at: At = At::All,
        /// The sites, as `info` names them; `*` or a range may stand for the layer
        #[flag(required(), commas())]
        sites: Vec<Sites>,
        /// The safetensors file to write
        out: OutputFile,
    }
}

fn run(workspace: &Workspace, request: &ActivationsRequest) -> Result<Outcome> {
    let mut sites: Vec<Site> = Vec::new();
    for named in &request.sites {
        sites.extend(named.of(workspace.weights()?)?);
    }
    let progress = workspace.progress("reading");
    let (count, mut outcome) = if let Some(corpus) = &request.corpus {
        let corpus = workspace.corpus(corpus, &request.cutting, &progress)?;
        let model = workspace.model_for_corpus(&corpus)?;
        (save_activations(&model, &corpus, &sites, &request.out)?, Outcome::default())
    } else {
        let ActivationsRequest { one, task, corrupt, at, out, .. } = request.clone();
        let task = workspace.task(
            &Prompts { one, task, corrupt },
            &Answers::default(),
            only_prompts().reads_reply(at.names_generated()),
        )?;
        (
            save_prompt_activations(&task.model, &task.examples, &at, &sites, out, &progress)?,
            task.outcome(),
        )
    };
    outcome.set("tokens", count);
    outcome.set("sites", sites.iter().map(Site::to_string).collect::<Vec<_>>());
    outcome.view.text(format!(
        "Wrote {} at {}",
        counted(sites.len(), "site"),
        counted(count, "token")
    ));
    Ok(outcome)
}
