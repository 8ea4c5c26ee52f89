//! `trigrams`: a head's QK and OV circuits together, as tokens.

use super::{prelude::*, shared::HeadChoice};
use crate::analysis::{
    bigram::Counts,
    heads::{self, Trigram},
};

method! {
    /// List a head's strongest skip-trigrams.
    ///
    /// It gives the `trigrams`, each with its `tokens` and its scores `qk` and `ov`.
    #[command("trigrams", Parts, takes(&[WEIGHTS, START]), each_needs(START, &["corpus"]), example("--head 9.9"))]
    pub struct TrigramsRequest {
        head: HeadChoice,
        /// Under rotary, how many positions back the source lies
        offset: usize = 1,
        /// Choose among the tokens of this text, which leaves out those that the model hardly knows
        #[flag(kind(ValueKind::Corpus))]
        corpus: Option<Records>,
        cutting: Cutting,
    }
}

fn run(
    workspace: &Workspace,
    TrigramsRequest { head: own, offset, corpus, cutting }: &TrigramsRequest,
) -> Result<Outcome> {
    let model = workspace.weights()?;
    let _room = workspace.room_for_top(2, own.top)?;
    let strongest = |among: Option<&[u32]>| {
        heads::trigrams(model, own.head.0, among, *offset, own.embedding(), own.top)
    };
    let found = match corpus {
        Some(corpus) => {
            // A search among one token refuses a wrong head or offset before the text is counted. What
            // that needs of memory is less than the real search does, so it is no budget to name.
            match strongest(Some(&[0])) {
                Ok(_) | Err(Error::Memory { .. }) => {}
                Err(error) => return Err(error),
            }
            let counts = Counts::new(&workspace.corpus(
                corpus,
                cutting,
                &workspace.progress("counting"),
            )?)?;
            strongest(Some(&counts.tokens()))?
        }
        None => strongest(None)?,
    };

    let tokenizer = workspace.tokenizer().ok();
    let ids = |own: &Trigram| [own.source, own.destination, own.output];
    let entry = |own: &Trigram| json!({"ids": ids(own), "tokens": texts_if_any(tokenizer, &ids(own)), "qk": own.qk, "ov": own.ov});
    let row = |own: &Trigram| {
        let [a, b, c] = ids(own).map(|id| quoted(tokenizer, id));
        [format!("{:.2}", own.qk), format!("{:.2}", own.ov), format!("{a} … {b} → {c}")]
    };
    let figures = (own.figures().axis("rank", 1..=found.len()))
        .tokens("source_", found.iter().map(|trigram| trigram.source), tokenizer)?
        .tokens("destination_", found.iter().map(|trigram| trigram.destination), tokenizer)?
        .tokens("output_", found.iter().map(|trigram| trigram.output), tokenizer)?
        .value("qk", found.iter().map(|trigram| trigram.qk))?
        .value("ov", found.iter().map(|trigram| trigram.ov))?;
    let mut outcome = Outcome::default();
    outcome.set("trigrams", found.iter().map(entry).collect::<Vec<_>>());
    outcome.view.table_of(
        &figures,
        format!("Head {}", own.head),
        ["QK", "OV", "skip-trigram"],
        found.iter().map(row),
    );
    outcome.view.add_figures(figures);
    Ok(outcome)
}
