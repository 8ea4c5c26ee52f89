//! `sae encode`: from vectors to features and back.

use serde::{Serialize, Serializer};

use super::SaeChoice;
use crate::{analysis::sae::Active, methods::prelude::*};

method! {
    /// Turn vectors into features and back.
    ///
    /// It gives the `features` and the `reconstruction` of each vector.
    #[command("sae encode", Representations, takes(&[MACHINE]), example("--sae sae --input vectors.json"))]
    pub struct SaeEncodeRequest {
        sae: SaeChoice,
        /// A JSON list of vectors
        input: Records,
        /// The model that they are from, for the result to state; it is not opened
        #[flag(value("ID|DIR"))]
        model: Option<String>,
    }
}

/// A row's active features, and the number of all. It is spread out only while it is written.
struct Dense(Active, usize);

impl Serialize for Dense {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut row = vec![0.0; self.1];
        self.0.iter().for_each(|&(feature, value)| row[feature] = value);
        row.serialize(serializer)
    }
}

fn run(workspace: &Workspace, request: &SaeEncodeRequest) -> Result<Outcome> {
    let rows = request.input.vectors()?;
    // The vectors are taken as given, whatever the config says of the model that they came from.
    let sae = request.sae.load(workspace)?.centred(request.sae.centre);
    let (active, rebuilt) = sae.reconstruct(&sae.join_heads(rows))?;

    let row = |(row, active): (usize, &Active)| {
        let mut sorted = active.clone();
        sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
        let largest =
            sorted.iter().take(8).map(|(feature, value)| format!("#{feature} {value:.3}"));
        [row.to_string(), active.len().to_string(), largest.collect::<Vec<_>>().join("  ")]
    };
    let mut outcome = Outcome::default();
    request.model.iter().for_each(|model| outcome.resolve("model", model));
    outcome.view.table(
        "",
        ["row", "active", "largest features"],
        active.iter().enumerate().map(row),
    );
    let pairs = || active.iter().flatten();
    outcome.view.add_figures(
        (Figures::new().axis("entry", 0..pairs().count()))
            .value(
                "row",
                active.iter().enumerate().flat_map(|(row, active)| vec![row; active.len()]),
            )?
            .value("feature", pairs().map(|&(feature, _)| feature))?
            .value("activation", pairs().map(|&(_, value)| value))?,
    );
    let features: Vec<_> = active.into_iter().map(|row| Dense(row, sae.features())).collect();
    outcome.set_field(
        "features",
        Field::Streamed(Box::new(move |out| serde_json::to_writer(out, &features))),
    );
    outcome.set_field(
        "reconstruction",
        Field::Floats(vec![rebuilt.positions(), rebuilt.width()], rebuilt.into_vec()),
    );
    Ok(outcome)
}
