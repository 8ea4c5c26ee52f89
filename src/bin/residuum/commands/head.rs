//! `qk`, `ov` and `trigrams`: one head's circuits, as tokens.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use residuum::{
    analysis::{Embedding, bigram::Counts, heads},
    report::Figures,
};
use serde_json::json;

use super::ranked;
use crate::{
    args::{Cutting, Token, dotted, member},
    context::Context,
    output,
};

#[derive(clap::Args)]
struct Head {
    /// The head, as layer.head
    #[arg(long, value_name = "9.6", value_parser = member)]
    head: (usize, usize),
    /// Take a token to be its embedding alone, without what the first MLP adds
    #[arg(long)]
    bare: bool,
    /// How many to list
    #[arg(long, value_name = "K", default_value_t = 10)]
    top: usize,
}

impl Head {
    /// One cell, at this layer and head.
    fn figures(&self) -> Figures {
        let (layer, head) = self.head;
        Figures::new().axis("layer", [layer]).axis("head", [head])
    }

    fn embedding(&self) -> Embedding {
        if self.bare { Embedding::Bare } else { Embedding::AfterFirstMlp }
    }
}

#[derive(clap::Args)]
pub struct Qk {
    #[command(flatten)]
    own: Head,
    #[command(flatten)]
    token: Token,
    /// Under rotary, how many positions back the source lies
    #[arg(long, value_name = "N", default_value_t = 1)]
    offset: usize,
}

pub fn qk(context: &Context, Qk { own, token, offset }: &Qk) -> Result<()> {
    let token = context
        .one_token(token)?
        .ok_or_else(|| anyhow!("give the query's token, with --token or --id"))?;
    let _top = context.count_top(2, own.top)?;
    let found =
        heads::looks_for(context.model()?, own.head, token, *offset, own.embedding(), own.top)?;
    let mut json = ranked::extremes_json(context, &found);
    json["offset"] = json!(offset);
    output::report(context, json, |view| {
        let (head, token) = (dotted(own.head), context.label(token));
        let mut title = format!("Head {head}'s attention scores from {token}");
        if context.model()?.block(own.head.0)?.attention().is_rotary() {
            title += &format!(", at offset {offset}");
        }
        Ok(view.extremes(title, &own.figures(), &found, context.tokenizer().ok())?)
    })
}

#[derive(clap::Args)]
pub struct Ov {
    #[command(flatten)]
    own: Head,
    #[command(flatten)]
    token: Token,
    /// Without a token: how many singular directions to show
    #[arg(long, value_name = "N", default_value_t = 3, conflicts_with = "Token")]
    directions: usize,
}

pub fn ov(context: &Context, Ov { own, token, directions }: &Ov) -> Result<()> {
    let (model, head) = (context.model()?, dotted(own.head));
    if let Some(token) = context.one_token(token)? {
        let _top = context.count_top(2, own.top)?;
        let found = heads::writes(model, own.head, token, own.embedding(), own.top)?;
        return output::report(context, ranked::extremes_json(context, &found), |view| {
            let title = format!("What head {head} writes on attending to {}", context.label(token));
            Ok(view.extremes(title, &own.figures(), &found, context.tokenizer().ok())?)
        });
    }
    ensure!(
        !own.bare,
        "--bare goes with a token; directions are read in the bare embeddings anyway"
    );
    let _top = context.count_top(4 * model.dims().d_head.min(*directions), own.top)?;
    let found = heads::ov_directions(model, own.head, *directions, own.top)?;
    let json = found.iter().map(|own| {
        let [reads, writes] =
            [&own.reads, &own.writes].map(|ends| ranked::extremes_json(context, ends));
        json!({"value": own.value, "reads": reads, "writes": writes})
    });
    output::report(context, json!({"directions": json.collect::<Vec<_>>()}), |view| {
        let tokenizer = context.tokenizer().ok();
        for (index, direction) in found.iter().enumerate() {
            let value = direction.value;
            let of = own.figures().axis("direction", [index]).label("singular_value", [value])?;
            let side = |name: &str| of.clone().axis("side", [name]);
            let title =
                format!("Direction {index} of head {head}, with singular value {value:.3}, reads");
            view.extremes(title, &side("reads"), &direction.reads, tokenizer)?;
            view.extremes("and writes", &side("writes"), &direction.writes, tokenizer)?;
        }
        Ok(())
    })
}

#[derive(clap::Args)]
pub struct Trigrams {
    #[command(flatten)]
    own: Head,
    /// Under rotary, how many positions back the source lies
    #[arg(long, value_name = "N", default_value_t = 1)]
    offset: usize,
    /// Choose among the tokens of this text, which leaves out those that the model hardly knows
    #[arg(long, value_name = "FILE")]
    corpus: Option<PathBuf>,
    #[command(flatten)]
    cutting: Cutting,
}

pub fn trigrams(
    context: &Context,
    Trigrams { own, offset, corpus, cutting }: &Trigrams,
) -> Result<()> {
    cutting.need(corpus.as_ref())?;
    let model = context.model()?;
    let _top = context.count_top(2, own.top)?;
    let strongest = |among: Option<&[u32]>| {
        heads::trigrams(model, own.head, among, *offset, own.embedding(), own.top)
    };
    let found = match corpus {
        Some(path) => {
            // A search among one token refuses a wrong head or offset before the text is counted.
            strongest(Some(&[0]))?;
            let counts =
                Counts::new(&cutting.open(context, path, &output::progress("counting"))?)?;
            strongest(Some(&counts.tokens()))?
        }
        None => strongest(None)?,
    };
    let json = found.iter().map(|own| {
        let ids = [own.source, own.destination, own.output];
        json!({"ids": ids, "tokens": ids.map(|id| context.token(id)), "qk": own.qk, "ov": own.ov})
    });
    output::report(context, json!({"trigrams": json.collect::<Vec<_>>()}), |view| {
        let rows = found.iter().map(|own| {
            let [a, b, c] = [own.source, own.destination, own.output].map(|id| context.label(id));
            [format!("{:.2}", own.qk), format!("{:.2}", own.ov), format!("{a} … {b} → {c}")]
        });
        let trigrams = || found.iter();
        let add = |figures, prefix, ids: Vec<u32>| {
            ranked::add_tokens(context, figures, prefix, ids.into_iter())
        };
        let figures = own.figures().axis("rank", 1..=found.len());
        let figures = add(figures, "source_", trigrams().map(|trigram| trigram.source).collect())?;
        let figures =
            add(figures, "destination_", trigrams().map(|trigram| trigram.destination).collect())?;
        let figures = add(figures, "output_", trigrams().map(|trigram| trigram.output).collect())?
            .value("qk", trigrams().map(|trigram| trigram.qk))?
            .value("ov", trigrams().map(|trigram| trigram.ov))?;
        view.table_of(
            &figures,
            format!("Head {}", dotted(own.head)),
            ["QK", "OV", "skip-trigram"],
            rows,
        );
        view.add_figures(figures);
        Ok(())
    })
}
