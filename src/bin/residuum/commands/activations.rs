//! `activations`: the activations of a corpus or of prompts, for other tools.

use std::path::PathBuf;

use anyhow::Result;
use residuum::{
    At, Site,
    analysis::{changes::Sites, save_activations, save_prompt_activations},
};
use serde_json::json;

use crate::{
    args::{ANY_PROMPTS, Answers, Cutting, Prompts, counted},
    context::{Context, only_prompts},
    output,
};

#[derive(clap::Args)]
#[command(mut_group(ANY_PROMPTS, |group| group.arg("corpus")))]
pub struct Args {
    /// A text, which is cut into sequences
    #[arg(long, value_name = "FILE")]
    corpus: Option<PathBuf>,
    #[command(flatten)]
    cutting: Cutting,
    #[command(flatten)]
    prompts: Prompts,
    /// The positions of each prompt that are saved
    #[arg(long, value_name = "POSITIONS", default_value = "all", conflicts_with = "corpus")]
    #[arg(allow_hyphen_values = true)]
    at: At,
    /// The sites, as `info` names them; `*` or a range may stand for the layer
    #[arg(long, required = true, value_delimiter = ',')]
    sites: Vec<Sites>,
    /// The safetensors file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    args.cutting.need(args.corpus.as_ref())?;
    let mut sites: Vec<Site> = Vec::new();
    for named in &args.sites {
        sites.extend(named.of(context.model()?)?);
    }
    let count = {
        let progress = output::progress("reading");
        if let Some(path) = &args.corpus {
            let corpus = args.cutting.open(context, path, &progress)?;
            save_activations(context.model()?, &corpus, &sites, &args.out)?
        } else {
            let task =
                context.answered_prompts(&args.prompts, &Answers::default(), only_prompts())?;
            save_prompt_activations(
                context.model()?,
                &task,
                &args.at,
                &sites,
                &args.out,
                &progress,
            )?
        }
    };
    let names: Vec<_> = sites.iter().map(Site::to_string).collect();
    output::report(context, json!({"tokens": count, "sites": names}), |view| {
        view.text(format!("Wrote {} at {}", counted(sites.len(), "site"), counted(count, "token")));
        Ok(())
    })
}
