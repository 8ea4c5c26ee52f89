//! `activations`: a corpus's activations, for other tools.

use std::path::PathBuf;

use anyhow::Result;
use residuum::{Site, analysis::save_activations};
use serde_json::json;

use crate::{
    args::{Cutting, trimmed},
    context::Context,
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// The text
    #[arg(long, value_name = "FILE")]
    corpus: PathBuf,
    #[command(flatten)]
    cutting: Cutting,
    /// The sites, as `info` names them
    #[arg(long, required = true, value_delimiter = ',', value_parser = trimmed::<Site>)]
    sites: Vec<Site>,
    /// The safetensors file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let count = {
        let progress = output::progress("reading");
        let corpus = args.cutting.open(context, &args.corpus, &progress)?;
        save_activations(context.model()?, &corpus, &args.sites, &args.out)?
    };
    output::report(context, json!({"tokens": count}), |view| {
        view.text(format!("Wrote {} site(s) at {count} tokens", args.sites.len()));
        Ok(())
    })
}
