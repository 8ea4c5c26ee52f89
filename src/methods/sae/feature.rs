//! `sae feature`: what some features promote, and what triggers them.

use super::{SaeChoice, for_corpus};
use crate::{
    Model,
    methods::{prelude::*, shared::ranked},
};

method! {
    /// Show features' contexts, the tokens that they promote, and their histograms.
    ///
    /// It gives the `features`, each with what it `promotes` and its `triggers`.
    #[command(
        "sae feature", Representations, takes(FOR_CORPUS),
        example("7 --sae sae --corpus text.txt --html feature.html"),
    )]
    pub struct SaeFeatureRequest {
        /// The features
        #[flag(positional(), required(), commas())]
        features: Vec<usize>,
        sae: SaeChoice,
        /// A text in which to find them
        #[flag(kind(ValueKind::Corpus))]
        corpus: Records,
        cutting: Cutting,
        /// How many tokens and contexts to list
        #[flag(value("K"))]
        top: usize = 10,
    }
}

fn run(workspace: &Workspace, request: &SaeFeatureRequest) -> Result<Outcome> {
    let SaeFeatureRequest { features, top, .. } = request;
    let (sae, workspace, _room) = request.sae.on_model(workspace)?;
    let workspace = for_corpus(&workspace, sae.prepends_bos());
    let progress = workspace.progress("reading");
    let corpus = workspace.corpus(&request.corpus, &request.cutting, &progress)?;
    let _listed = (
        workspace.room_for_top(2 * features.len(), *top)?,
        workspace.room_for_contexts(features.len(), *top, &corpus)?,
    );
    let model = workspace.model_for_corpus(&corpus)?;
    let triggers = |model: &Model| sae.triggers(model, &corpus, features, *top);
    let (promoted, found) =
        workspace.in_stages(&model, &[&|model| triggers(model).map(drop)], || {
            let promoted =
                features.iter().map(|&feature| sae.promotes(&model.unchanged(), feature, *top));
            Ok((promoted.collect::<Result<Vec<_>>>()?, triggers(&model)?))
        })?;

    let tokenizer = workspace.tokenizer().ok();
    let mut outcome = Outcome::default();
    let mut entries = Vec::new();
    for (&feature, (promoted, found)) in features.iter().zip(promoted.iter().zip(&found)) {
        let (promotes, triggers) =
            (ranked::extremes_json(tokenizer, promoted), ranked::triggers_json(tokenizer, found));
        entries.push(json!({"feature": feature, "promotes": promotes, "triggers": triggers}));
        let (name, of) = (format!("feature {feature}"), Figures::new().axis("feature", [feature]));
        ranked::show_triggers(&mut outcome.view, &name, &of, found, tokenizer)?;
        ranked::show_extremes(
            &mut outcome.view,
            format!("What {name} promotes"),
            &of,
            promoted,
            tokenizer,
        )?;
    }
    outcome.set("features", entries);
    Ok(outcome)
}
