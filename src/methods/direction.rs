//! `direction`: a difference of means, to steer with.

use std::sync::Arc;

use super::prelude::*;
use crate::{
    SiteKind,
    analysis::{Direction, changes::SiteName},
};

method! {
    /// Take the difference of two sets of prompts' mean activations, to steer with.
    ///
    /// It gives the `direction` and its `error` by layer and dimension, and for each of the layers'
    /// `sites` its `norm` beside the `site_norm` of the values there. Its product is a `Direction`.
    #[command(
        "direction", Representations, takes(FOR_PROMPTS),
        example("--positive happy.txt --negative sad.txt --out mood.json"),
    )]
    pub struct DirectionRequest {
        /// The prompts that the direction points toward: a text file with one on each line, or any task
        positive: Records,
        /// The prompts that it points away from
        negative: Records,
        /// The site, in every layer: resid, attn, mlp, head, neuron or a hook's name
        site: SiteName = SiteKind::ResidPre.into(),
        /// The positions of each prompt that are averaged. The first counts only if it is named alone
        at: At = At::last(),
        /// Save it, for --do "add resid LAYER file=FILE". A name that ends in .gguf makes it a control vector for llama.cpp
        out: Option<OutputFile>,
    }
}

fn run(workspace: &Workspace, request: &DirectionRequest) -> Result<Outcome> {
    let DirectionRequest { site, at, .. } = request;
    let needs = || only_prompts().reads_reply(at.names_generated());
    let positive = workspace.examples_of(&request.positive, "positive", needs())?;
    let negative = workspace.examples_of(&request.negative, "negative", needs())?;
    let both = workspace.prepare([&positive[..], &negative].concat())?;
    let dims = both.model.dims();
    let _room = workspace.room_for_figures(2 * dims.layers * site.kind().width(dims, 0))?;
    let found = Direction::between(
        &both.model,
        &positive,
        &negative,
        site.kind(),
        at,
        &workspace.progress("running"),
    )?;

    let shape = vec![found.vectors().len(), found.vectors().first().map_or(0, Vec::len)];
    let table = |rows: &[Vec<f32>]| Field::Floats(shape.clone(), rows.concat());
    let sites: Vec<_> = (0..shape[0]).map(|layer| site.kind().at(layer).to_string()).collect();
    let (more, less) = (positive.len(), negative.len());
    let mut outcome = both.outcome();
    outcome.set_field("direction", table(found.vectors()));
    outcome.set_field("error", found.errors().map_or_else(|| Field::json(()), table));
    outcome.set_all(json!({
        "norm": found.norms(), "site_norm": found.site_norms(), "sites": sites, "positive": more, "negative": less,
    }));
    outcome.view.text(format!("{more} positive and {less} negative prompts: site {site}, at {at}"));
    show(&mut outcome.view, &found)?;

    let (found, model) = (Arc::new(found), workspace.name().display().to_string());
    outcome.keep(found.clone());
    outcome.saves("out", move |path| found.save(path, &model));
    Ok(outcome)
}

/// Its length in each layer, beside that of the values that it would be added to.
fn show(view: &mut View, found: &Direction) -> Result<()> {
    let (layers, width) = (found.vectors().len(), found.vectors().first().map_or(0, Vec::len));
    let errors = found.errors().map_or_else(|| vec![f32::NAN; layers * width], <[_]>::concat);
    view.add_figures(
        (Figures::new().axis("layer", 0..layers).axis("dimension", 0..width))
            .value("direction", found.vectors().concat())?
            .value("error", errors)?,
    );

    let norms = found.norms();
    let lengths = || norms.iter().zip(found.site_norms());
    let row = |(layer, (own, of_site)): (usize, (&f64, &f64))| {
        [
            layer.to_string(),
            format!("{own:.2}"),
            format!("{of_site:.2}"),
            format!("{:.3}", own / of_site),
        ]
    };
    let columns = ["layer", "length", "mean length of the site", "ratio"];
    view.table("The difference of the means", columns, lengths().enumerate().map(row));
    let ratios = Figures::new()
        .axis("layer", 0..layers)
        .value("ratio", lengths().map(|(own, of_site)| own / of_site))?;
    view.lines("Its length over the site's", &ratios, &["ratio"])
}
